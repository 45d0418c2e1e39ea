"""python -m benchmarks.peers DATA FOLDER [ROW ...] [--cpu-time] [--bfloat16]"""

from enum import StrEnum
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.peers.bench import Bench

Name = StrEnum(
    "Name", ["sampling", "vllm", "training", "conversations", "race", "adaptive", "overhead", "tables", "status"]
)
HAVE_A_PRECISION = ["sampling", "vllm", "training", "conversations"]


def main(
    data: Annotated[Path, typer.Argument(exists=True, help="Holds gsm8k/ and word-sums/.")],
    folder: Annotated[Path, typer.Argument(help="Keeps each contender's figures. Empty it to measure again.")],
    rows: Annotated[list[Name] | None, typer.Argument(help="By default all.")] = None,
    cpu_time: Annotated[bool, typer.Option(help="For a busy machine: one thread each, and CPU seconds.")] = False,
    bfloat16: Annotated[bool, typer.Option(help=f"For the rows {', '.join(HAVE_A_PRECISION)}.")] = False,
):
    """Run Ratchet beside its peers, and print a table of ratios."""
    if bfloat16 and not set(rows := rows or HAVE_A_PRECISION) <= set(HAVE_A_PRECISION):
        raise typer.BadParameter(f"--bfloat16 is only for {', '.join(HAVE_A_PRECISION)}.")
    folder.mkdir(parents=True, exist_ok=True)
    bench = Bench(data.absolute(), folder.absolute(), cpu_time, "bfloat16" if bfloat16 else "float32")
    print("| Work | Ratchet | Peer | Ratio |\n|---|---|---|---|")
    for name in rows or Name:
        for row in import_module(f"benchmarks.peers.{name}").rows(bench):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
