"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

RecipeName = Annotated[str, Argument(metavar="RECIPE", help="A recipe's path or URL, or a shipped recipe's name.")]
Store = Annotated[
    str | None, Option("--store", metavar="URL", help="A folder or s3:// URL. Default: RATCHET_STORE, else ./runs.")
]
Overrides = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a recipe key. May be repeated.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]

InputFile = Annotated[str, Argument(metavar="FILE", help="JSON Lines, JSON, Parquet or CSV, or a hub dataset's name.")]
OutputFile = Annotated[Path, Option("--output", "-o", metavar="OUT", help="A .jsonl or .parquet file to write.")]
Model = Annotated[str, Option("--model", metavar="M", help="A Hugging Face hub name, or a folder.")]
Rewards = Annotated[
    list[str] | None,
    Option(
        "--reward",
        metavar="REWARD",
        help="math, regex:PATTERN, python:FILE.py:NAME, model:NAME, judge:NAME or length:LIMIT. May be repeated, for "
        "their sum. Default: math.",
    ),
]
