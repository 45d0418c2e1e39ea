"""python -m benchmarks.busy {shared|own} [--set KEY=VALUE ...]: the share of eight GPUs' time that is model work.

A simulation. Real are the flow with Prefect, the journal and tables on SeaweedFS, the sampler's worker with its pool of
servers, turns, weight sync, the math reward and the planner of micro-batches. vLLM and the trainer only wait, for the
times in assumptions.py. A GPU does model work while it decodes any answer, or trains and waits for no other rank.

Of six steps, two warm up, two are plain, and two follow a checkpoint with its evaluation. The figure for a whole cycle
weights the last four.
"""

import asyncio
import os
import subprocess
import sys
from collections import Counter
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from tokenizers import Tokenizer

from benchmarks.busy.clock import Loop
from benchmarks.busy.gpus import MODEL_WORK, Answers
from benchmarks.busy.job import write_job
from benchmarks.busy.machine import Machine
from ratchet.workers.lifetime import OwnedProcess, scratch_folder
from tests.support import s3

Gpus = StrEnum("Gpus", ["shared", "own"])
WARM_UP, CHECKPOINT, DISTURBED = 2, 4, 2


async def simulate(folder, store_url, sampler_gpus, overrides, checkpoint_every):
    recipe, ranks = write_job(folder, sampler_gpus, CHECKPOINT)
    machine = Machine(Answers(Tokenizer.from_file(str(folder / "model/tokenizer.json"))), store_url, ranks)
    environment = os.environ | {
        "AWS_ENDPOINT_URL": await machine.start(socket := str(folder / "machine.sock")),
        "AWS_ACCESS_KEY_ID": s3.KEY,
        "AWS_SECRET_ACCESS_KEY": s3.SECRET,
        "AWS_EC2_METADATA_DISABLED": "true",
        "SIMULATED_MACHINE": socket,
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", "benchmarks.busy.flow", str(recipe), f"s3://{s3.BUCKET}/busy", *overrides]
    flow, marks = OwnedProcess(command, env=environment, stderr=subprocess.PIPE), []
    loop = asyncio.get_running_loop()
    loop.clock.flow = flow.process.pid
    await loop.connect_read_pipe(partial(_Log, machine), flow.process.stderr)
    try:
        while len(marks) < CHECKPOINT + DISTURBED:
            if (ended := await machine.steps.get()) is None:
                raise SystemExit("The run has failed.")
            marks.append({"seconds": ended, "requests": machine.requests, "computed": loop.clock.computed})
            if marks[1:]:
                print(profile(f"Step {len(marks)}", mean_step(machine.ledger, marks[-2:])), file=sys.stderr)
    finally:
        flow.stop()
        await machine.stop()
    plain, disturbed = marks[WARM_UP - 1 : CHECKPOINT], marks[CHECKPOINT - 1 :]
    plain, disturbed = (mean_step(machine.ledger, each) for each in (plain, disturbed))
    share = DISTURBED / checkpoint_every
    cycle = {name: share * disturbed[name] + (1 - share) * plain[name] for name in plain | disturbed}
    print(profile("Between checkpoints", plain))
    print(profile(f"With a checkpoint every {checkpoint_every} steps", cycle))


def mean_step(ledger, marks):
    steps, first, last = len(marks) - 1, marks[0], marks[-1]
    totals = ledger.between(first["seconds"], last["seconds"]) | Counter({key: last[key] - first[key] for key in last})
    return Counter({name: total / steps for name, total in totals.items()})


def profile(title, step):
    spent = Counter(step)
    seconds, requests, computed = (spent.pop(name, 0) for name in ("seconds", "requests", "computed"))
    spent["waiting for the driver or another role"] = seconds - spent.total()
    lines = [
        f"{title}: {sum(spent[what] for what in MODEL_WORK) / seconds:.1%} of GPU time is model work",
        f"  A step takes {seconds:.1f} s, {computed:.1f} s of CPU and {requests:.0f} requests to the store",
        *(f"  {each:5.1f} s {each / seconds:6.1%}  {what}" for what, each in spent.most_common()),
    ]
    return "\n".join(lines)


class _Log(asyncio.Protocol):
    """Shows the run's lines with the simulated time."""

    def __init__(self, machine):
        self._machine, self._started = machine, asyncio.get_running_loop().time()

    def data_received(self, data):
        for line in data.decode(errors="replace").splitlines():
            print(f"{asyncio.get_running_loop().time() - self._started:7.1f} s  {line}", file=sys.stderr)

    def connection_lost(self, error):
        self._machine.steps.put_nowait(None)


def main(
    gpus: Annotated[Gpus, typer.Argument(help="Whether sampler and trainer take turns on all, or have their own.")],
    overrides: Annotated[list[str] | None, typer.Option("--set", help="Changes to the recipe.")] = None,
    checkpoint_every: Annotated[int, typer.Option(min=CHECKPOINT)] = 10,
    sampler_gpus: Annotated[int, typer.Option(min=1, max=7, help="Of the eight, under `own`.")] = 4,
):
    with scratch_folder() as folder, s3.seaweedfs() as store_url, asyncio.Runner(loop_factory=Loop) as runner:
        runner.run(
            simulate(folder, store_url, sampler_gpus if gpus == "own" else None, overrides or [], checkpoint_every)
        )


if __name__ == "__main__":
    typer.run(main)
