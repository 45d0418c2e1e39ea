"""What every row shares: the model, the data, a clock, and a fresh process for each contender."""

import json
import os
import re
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# What Ratchet sets for itself on a CPU, so its peers get it too.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
NO_TELEMETRY = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


class Row(NamedTuple):
    work: str
    ratchet: str
    peer: str
    ratio: str


@dataclass
class Stopwatch:
    seconds: float = 0.0


@dataclass(frozen=True)
class Bench:
    data: Path
    folder: Path
    cpu_time: bool
    precision: str

    @property
    def kernels(self):
        """With `blas`, Ratchet's matrix products come from the same library as its peers'. Often they always do."""
        from ratchet.models.products import USES_ONEDNN

        return ["best", "blas"] if USES_ONEDNN and self.precision == "float32" else ["best"]

    def rows(self, file, count=None):
        with (self.data / file).open() as lines:
            return [json.loads(line) for line in islice(lines, count)]

    def now(self):
        if not self.cpu_time:
            return time.perf_counter()
        seconds = 0.0
        for process in (me := psutil.Process(), *me.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                seconds += sum(process.cpu_times()[:4])
        return seconds

    @contextmanager
    def timed(self, watch=None):
        watch, started = watch or Stopwatch(), self.now()
        yield watch
        watch.seconds += self.now() - started

    def apart(self, contender, *arguments):
        """The figures that `contender(self, *arguments)` gives in a process of its own, and its peak memory.

        They are kept in the folder, so a command that was stopped goes on where it was.
        """
        words = [contender.__module__.rpartition(".")[2], contender.__name__, *map(str, arguments)]
        name = re.sub(r"[^\w.]+", "-", " ".join([*words, self.precision, "cpu" if self.cpu_time else "wall"]))
        if not (kept := self.folder / f"{name}.json").exists():
            print(f"Running {name}", file=sys.stderr)
            os.environ.update(ALLOCATOR | NO_TELEMETRY | ({"OMP_NUM_THREADS": "1"} if self.cpu_time else {}))
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                kept.write_text(json.dumps(process.submit(_run, self, contender, *arguments).result()))
        return json.loads(kept.read_text())


def _run(bench, contender, *arguments):
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the table has standard output to itself
    figures = contender(bench, *arguments)
    return {"gigabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9} | figures


def rate(figures):
    return figures["tokens"] / figures["seconds"]
