"""Runs the checks one after another, so that none that fails or hangs can stop the rest."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, TypeVar

from rich.filesize import decimal

from ratchet.doctor.bench import Bench, Options, Passed
from ratchet.doctor.checks import MACHINE, Check, host_checks, model_checks
from ratchet.errors import InputError, RatchetError
from ratchet.models.machine import Machine
from ratchet.recipe import Recipe, load_settings
from ratchet.recipe.text import key_steps
from ratchet.runtime.gpus import visible_gpus
from ratchet.workers.lifetime import scratch_folder
from ratchet.workers.worker import Worker

log = logging.getLogger(__name__)

Result = TypeVar("Result")

SETTINGS = (
    *("device", "precision", "sandbox", "generate.batch_size", "train.micro_batch_tokens"),
    *(f"generate.vllm.{key}" for key in ("command", "args", "gpu_memory_utilization")),
)
"""Those that describe the machine. The checks choose all others."""
_SECONDS_TO_CLEAN_UP = 30


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "failed", "skipped"]
    summary: str
    seconds: float = 0.0
    figures: dict[str, float] = field(default_factory=dict)
    advice: list[str] = field(default_factory=list)
    error: str | None = None
    """In full."""


def examine(overrides: Sequence[str], store: str | None, only: Sequence[str], seconds: float) -> Iterator[Finding]:
    """`only` are words, of which a check's name must hold one."""
    recipe = _settings(overrides)
    on_host, names = list(host_checks(recipe)), [MACHINE, *(each.name for each in model_checks(_ANY_MACHINE))]

    def is_chosen(name: str) -> bool:
        return not only or any(word.lower() in name.lower() for word in only)

    for word in only:
        if not any(word.lower() in name.lower() for name in (*names, *(each.name for each in on_host))):
            raise InputError(f"No check's name holds '{word}'. Try engine, backend, turns, sync, sandbox or store.")
    with scratch_folder() as scratch, closing(Examiner(Options(overrides, store, scratch, seconds))) as examiner:
        if any(map(is_chosen, names)):
            yield examiner.measure_machine(recipe)
            if examiner.machine:
                yield from examiner.run(each for each in model_checks(examiner.machine) if is_chosen(each.name))
            else:
                yield from (Finding(name, "skipped", "torch does not work") for name in filter(is_chosen, names[1:]))
        yield from examiner.run(each for each in on_host if is_chosen(each.name))


class Examiner:
    """After a failure its bench is killed, with all that it started, and the next check gets a new one."""

    def __init__(self, options: Options) -> None:
        self.machine: Machine | None = None
        self._options = options
        self._bench: Worker[Bench] | None = None
        self._broken: set[str | None] = set()

    def measure_machine(self, recipe: Recipe) -> Finding:
        def trial() -> Passed:
            self.machine = self._call(lambda bench: bench.measure_machine(), self._options.seconds)
            return _described(self.machine, recipe)

        return _finding(MACHINE, trial, "", "")

    def run(self, checks: Iterable[Check]) -> Iterator[Finding]:
        for check in checks:
            if check.lacks or check.after in self._broken:
                yield Finding(check.name, "skipped", check.lacks or f"needs '{check.after}', which failed")
                continue
            finding = _finding(check.name, partial(self._try, check), check.if_broken, check.if_working)
            if finding.status == "failed":
                self._broken.add(check.name)
            yield finding

    def close(self) -> None:
        if self._bench:
            self._bench.stop()
        self._bench = None

    def _try(self, check: Check) -> Passed:
        try:
            return self._call(lambda bench: bench.run(check.trial, check.settings, self.machine), self._options.seconds)
        except BaseException:
            if clean_up := check.clean_up:
                try:
                    self._call(lambda bench: bench.run(clean_up, check.settings, None), _SECONDS_TO_CLEAN_UP)
                except (RatchetError, RuntimeError) as error:
                    log.debug("Nothing was cleaned up after %s: %s", check.name, error)
            raise

    def _call(self, calls: Callable[[Bench], Result], seconds: float) -> Result:
        self._bench = self._bench or Worker("trial", partial(Bench, self._options))
        try:
            return self._bench.submit(calls).result(seconds)
        except BaseException as error:
            self.close()
            if isinstance(error, TimeoutError):
                raise RatchetError(f"It did not end in {seconds:g} s. If it is only slow, raise --timeout.") from None
            raise


def _finding(name: str, trial: Callable[[], Passed], if_broken: str, if_working: str) -> Finding:
    started = time.monotonic()
    try:
        passed = trial()
    except (RatchetError, RuntimeError) as error:  # any other error in a worker arrives as the latter, with its stack
        text = str(error).strip()
        summary = text if isinstance(error, RatchetError) else _exception_in(text)
        advice = [if_broken] if if_broken else []
        return Finding(name, "failed", summary, time.monotonic() - started, advice=advice, error=text)
    advice = [*passed.advice, if_working] if if_working else passed.advice
    return Finding(name, "ok", passed.summary, time.monotonic() - started, passed.figures, advice)


def _exception_in(stack: str) -> str:
    """What follows the last frame."""
    lines = stack.rpartition('\n  File "')[2].splitlines()
    return "\n".join([line for line in lines[1:] if not line.startswith("  ")][:3]) or stack


def _described(machine: Machine, recipe: Recipe) -> Passed:
    listed = visible_gpus()
    if listed and not machine.gpus and recipe.device == "auto":
        raise RatchetError(f"This machine has GPUs, and torch {machine.torch} cannot use them. Install a CUDA build.")
    advice = []
    if machine.gpus and not listed:
        advice.append("Put nvidia-smi on PATH. Without it the roles get no GPUs of their own, and do not take turns.")
    if machine.gpus and not machine.vllm:
        advice.append("Install vLLM, which samples large models much faster than the transformers engine.")
    hardware = f"{len(machine.gpus)} x {machine.gpus[0]} ({decimal(machine.gpu_bytes)})" if machine.gpus else ""
    return Passed(
        f"{hardware or machine.device}, {machine.cores} cores, torch {machine.torch}; "
        f"{machine.peak_flops / 1e12:,.3g} TFLOP/s in {machine.precision}",
        {"gpus": len(machine.gpus), "gpu_bytes": machine.gpu_bytes, "peak_flops": machine.peak_flops},
        advice,
    )


def _settings(overrides: Sequence[str]) -> Recipe:
    recipe = load_settings({}, overrides)
    for key in (".".join(key_steps(override)) for override in overrides):
        if not f"{key}.".startswith(tuple(f"{each}." for each in SETTINGS)):
            raise InputError(f"The checks choose {key} themselves. These can be set: {', '.join(SETTINGS)}.")
    return recipe


_ANY_MACHINE = Machine("", "cpu", "float32", [], 0, 1, 0.0, None)
"""Every machine has checks of the same names."""
