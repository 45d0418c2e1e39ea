"""Arguments and options that several commands share."""

from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option


def _complete_recipe(incomplete: str) -> list[str]:
    """Offering nothing lets the shell offer files. Beside shipped names, those must be offered from here."""
    shipped = [path.stem for path in Path(str(files("ratchet") / "recipes")).glob("*.yaml")]
    matching = [name for name in shipped if name.startswith(incomplete)]
    return sorted([*matching, *map(str, Path().glob(f"{incomplete or '[!.]'}*"))]) if matching else []


RecipeName = Annotated[
    str,
    Argument(
        metavar="RECIPE",
        help="A recipe's path or URL, a shipped recipe's name, or block:NAME.",
        autocompletion=_complete_recipe,
    ),
]
RunName = Annotated[str, Argument(metavar="RUN", help="A run's name.")]
_STORE = "A folder, an s3:// URL or block:NAME. Default: RATCHET_STORE, else ./runs."


def _resolve_store(context: Context, given: str | None) -> str | None:
    if context.resilient_parsing:  # the shell is completing a word
        return given
    from ratchet.flows.stores import store_from

    return store_from(given)


StoreAsGiven = Annotated[str | None, Option("--store", metavar="URL", help=_STORE)]
Store = Annotated[str | None, Option("--store", metavar="URL", help=_STORE, callback=_resolve_store)]
StoreOfRuns = Annotated[str | None, Option("--store", metavar="URL", help=f"Where run:NAME is found. {_STORE}")]
Overrides = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a recipe key. May be repeated.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]

InputFile = Annotated[
    str, Argument(metavar="FILE", help="JSON Lines, JSON, Parquet or CSV, a hub dataset's name, or run:NAME.")
]
OutputFile = Annotated[Path, Option("--output", "-o", metavar="OUT", help="A .jsonl or .parquet file to write.")]
Model = Annotated[str, Option("--model", metavar="M", help="A Hugging Face hub name, a folder, or run:NAME.")]
Rewards = Annotated[
    list[str] | None,
    Option(
        "--reward",
        metavar="REWARD",
        help="math, match, choice, json, json:SCHEMA, code, regex:PATTERN, python:FILE.py:NAME, model:NAME, "
        "judge:NAME or length:LIMIT. May be repeated, for their sum. Default: math.",
    ),
]
_REWARD_ARGUMENTS = {
    "code": "tests",
    "json": "schema",
    "regex": "pattern",
    "python": "function",
    "model": "model",
    "judge": "model",
    "length": "limit",
}


def rewards_from(flags: Sequence[str]) -> list[dict[str, str]]:
    """The settings that each `--reward` stands for."""
    parts = (flag.partition(":") for flag in flags)
    return [
        {"kind": kind} | ({_REWARD_ARGUMENTS.get(kind, "name"): value} if value else {}) for kind, _, value in parts
    ]
