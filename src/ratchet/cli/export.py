"""`ratchet export`, and what it prints."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ratchet.cli.options import RunName, StoreAsGiven
from ratchet.errors import InputError

app = typer.Typer()


@app.command()
def export(
    name: RunName,
    to: Annotated[
        Path, Option(metavar="PATH", help="A new or empty folder. For --examples, also a .jsonl or .parquet file.")
    ],
    iteration: Annotated[
        int | None, Option(metavar="N", help="Default: the best, or with --examples all. 0 is the start.")
    ] = None,
    adapter: Annotated[bool, Option("--adapter", help="Write the LoRA adapter alone, for PEFT.")] = False,
    examples: Annotated[bool, Option("--examples", help="Write the kept examples as a dataset, for TRL.")] = False,
    store: StoreAsGiven = None,
) -> None:
    """Write a run's best model as a plain Hugging Face folder, or its adapter, or its examples."""
    from ratchet.cli import show
    from ratchet.flows.stores import store_from
    from ratchet.progress import tally
    from ratchet.report.run import open_run
    from ratchet.report.text import counted

    if adapter and examples:
        raise InputError("Give one of --adapter and --examples.")
    opened = open_run(name, store_from(store))
    if examples:
        written = opened.export_examples(to, iteration)
        show.line(f"Wrote {counted(written.rows, 'pair' if written.are_pairs else 'example')} to {written.path}")
        if written.left_out:
            show.line(f"Kept responses that are left out, as nothing to imitate: {tally(written.left_out)}.")
        return
    exported = opened.export(to, iteration, adapter=adapter)
    status, of = opened.status(), ""
    if "phases" in status:
        status = next(each for each in status["phases"] if each["run"] == status["best"]["run"])
        of = f" of {status['run']}"
    what = f"the {'adapter' if adapter else 'model'} of iteration {exported}" if exported else "the starting model"
    show.line(f"Wrote {what}{of} to {to}")
    if adapter:
        show.line(_base(to))
    if exported and (condition := status["condition"]):
        print(f"It was trained with rewards in its prompts. Write each as {condition!r}.")
    if iteration is None:
        show.leader(status, store)


def _base(folder: Path) -> str:
    from ratchet.models.locate import ADAPTER_CONFIG
    from ratchet.report.adapter import BASE_FOLDER

    base = json.loads((folder / ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"]
    if not (folder / BASE_FOLDER).is_dir():
        return f"Its base model is {base}."
    return f"Its base model exists nowhere else, so that is in {base}. If you move it, correct {ADAPTER_CONFIG}."
