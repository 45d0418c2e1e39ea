"""`ratchet init`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from ratchet.cli.options import Overrides, Store, rewards_from

app = typer.Typer()


@app.command()
def init(
    data: Annotated[
        str, typer.Argument(metavar="DATA", help="A file, folder or URL of rows, or a hub dataset's name.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The recipe to write.")] = Path(
        "job.yaml"
    ),
    model: Annotated[
        str | None,
        typer.Option(metavar="M", help="A Hugging Face hub name, or a folder. Default: one that suits this machine."),
    ] = None,
    rewards: Annotated[
        list[str] | None,
        typer.Option("--reward", metavar="REWARD", help="As for `ratchet score`. Default: one that suits the rows."),
    ] = None,
    overrides: Overrides = None,
    store: Store = None,
) -> None:
    """Write a commented recipe that suits a file's rows and this machine."""
    from ratchet.cli.show import line, program
    from ratchet.cli.show_check import needs
    from ratchet.init.write import write_recipe

    written = write_recipe(data, output, model, rewards_from(rewards or ()), overrides or (), store)
    for each in written.text.split("\n"):
        line(each)
    if written.estimate:
        line(needs(written.estimate, "it"))
    for warning in written.warnings:
        line(f"Warning: {warning}")
    name = shlex.quote(str(output))
    line(f"Wrote {output}. Try it on a few prompts, and then run it:")
    line(f"  {program()} check {name} --try 8\n  {program()} run {name}")
