"""The run itself, with Prefect. Only the trainer's class and the count of GPUs are replaced."""

import sys
from contextlib import nullcontext

from benchmarks.busy.assumptions import GPUS
from benchmarks.busy.trainer import Trainer
from ratchet import run_recipe
from ratchet.roles import build
from ratchet.runtime import workers

if __name__ == "__main__":
    build.trainer, workers.visible_gpus = Trainer, lambda: [str(gpu) for gpu in range(GPUS)]
    workers.importing_early = lambda *_: nullcontext()  # these ranks need no torch
    recipe, store, *overrides = sys.argv[1:]
    run_recipe(recipe, name="simulated", store=store, overrides=overrides)
