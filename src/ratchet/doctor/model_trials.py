"""Trials of the engines, the backends, turns on a GPU and weight sync. Each checks its numbers, and times itself."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import TYPE_CHECKING, TypeVar

from rich.filesize import decimal

from ratchet.doctor.bench import PROMPT_TOKENS, Bench, Passed
from ratchet.errors import RatchetError
from ratchet.recipe.weight_sync import sends_adapters
from ratchet.records import Sample, Step
from ratchet.runtime.sampler_client import SamplingJob
from ratchet.runtime.weights import Weights
from ratchet.store.location import open_store
from ratchet.workers.lifetime import scratch_folder

if TYPE_CHECKING:
    from ratchet.roles.trainer import Trainer

Result = TypeVar("Result")

_MOST_GAP = {"float32": 0.005, "bfloat16": 0.1}
"""The mean difference in a token's log-prob that rounding explains. Wrong weights or attention give about 1."""
_MOVED = 1.0
_LOW_SHARE = 0.5
_BYTES_TO_TRAIN_A_LAYER = 20 * 218e6


def sampling(bench: Bench) -> Passed:
    _, start = timed(lambda: _sample(bench, Weights(), prompts=2))
    samples, seconds = timed(lambda: _sample(bench, Weights(), prompts=16))
    gap = _gap_to_start(bench, samples)
    _require_close(bench, gap, "the engine's and a plain forward pass's")
    rate = sum(len(each.token_ids or ()) for each in samples) / seconds
    return Passed(
        f"{rate:,.0f} tokens/s, ready in {start:.0f} s; log-probs within {gap:.1g} of float32",
        {"tokens_per_second": rate, "start_seconds": start, "logprob_gap": gap},
    )


def training(bench: Bench) -> Passed:
    examples, settings = bench.examples, bench.recipe.train
    trainer, start = timed(lambda: bench.workers.weights.load_trainer(Weights(), to_change=True))
    first, _ = _step(trainer, examples, 0)
    _require_close(bench, gap := first.figures["sampler_gap"], "the trainer's and a plain forward pass's")
    if not settings.lora and abs(first.grad_norm / bench.gradient_norm - 1) > _MOST_GAP[bench.machine.precision]:
        raise RatchetError(f"The gradient's norm is {first.grad_norm:.4g}, and should be {bench.gradient_norm:.4g}.")
    later = [_step(trainer, examples, number) for number in (1, 2, 3)]
    if not later[0][0].figures["sampler_gap"] > gap:
        raise RatchetError("A step did not change the model.")
    rate, ranks = first.tokens / min(seconds for _, seconds in later), bench.workers.weights.launcher.gpus.ranks
    return Passed(
        f"{rate:,.0f} tokens/s{f' on {ranks} ranks' if ranks > 1 else ''}; log-probs within {gap:.1g} of float32",
        {"ranks": ranks, "tokens_per_second": rate, "start_seconds": start, "logprob_gap": gap},
    )


def arithmetic(bench: Bench) -> Passed:
    """On as many of an 8B model's layers as half a GPU holds, since a narrow model mostly waits for Python."""
    layers = min(max(int(bench.machine.gpu_bytes / 2 / _BYTES_TO_TRAIN_A_LAYER), 1), 8)
    model = bench.make_model(4096 if bench.machine.gpu_bytes > 12e9 else bench.model.width, layers)
    weights = bench.start_workers(model).weights
    trainer, ranks = weights.load_trainer(Weights(), to_change=True), weights.launcher.gpus.ranks
    examples, length = bench.random_responses(64 * ranks), PROMPT_TOKENS + bench.response_tokens
    seconds = min(_step(trainer, examples, number)[1] for number in range(3))
    # Six operations for each weight that a token meets. Causal attention counts as a weight for each place and width.
    table = 4 * model.width**2
    in_layers = model.parameters - 2 * table + layers * model.width * length
    flops = 6 * len(examples) * (length * in_layers + bench.response_tokens * table) / seconds / ranks
    share, rate = flops / bench.machine.peak_flops, len(examples) * length / seconds
    return Passed(
        f"{share:.0%} of peak: {flops / 1e12:.3g} TFLOP/s a GPU, {rate:,.0f} tokens/s at {model.parameters / 1e9:.1f}B",
        {"share_of_peak": share, "tokens_per_second": rate, "parameters": model.parameters},
        ["Raise train.micro_batch_tokens as far as memory allows."] if share < _LOW_SHARE else [],
    )


def resuming(bench: Bench) -> Passed:
    trainer, examples = bench.workers.weights.load_trainer(Weights(), to_change=True), bench.examples[:8]
    _step(trainer, examples, 0)
    with scratch_folder() as folder:
        files, saving = timed(lambda: trainer.save_state(open_store(folder), "state"))
        straight = [_step(trainer, examples, number)[0].figures["sampler_gap"] for number in (1, 2)]
        _, loading = timed(lambda: trainer.restore(open_store(folder), files, 1))
    resumed = [_step(trainer, examples, number)[0].figures["sampler_gap"] for number in (1, 2)]
    if any(abs(one - other) > 0.02 * one for one, other in zip(straight, resumed, strict=True)):
        raise RatchetError(f"Two steps moved the log-probs by {straight}, and after a resume by {resumed}.")
    size = sum(file.size for file in files)
    return Passed(
        f"{decimal(size)} of state saved in {saving:.1f} s and restored in {loading:.1f} s",
        {"bytes": size, "save_seconds": saving, "restore_seconds": loading},
    )


def trainer_turns(bench: Bench) -> Passed:
    trainer = bench.workers.weights.load_trainer(Weights(), to_change=True)
    _step(trainer, bench.examples[:8], 0)
    passed = _turn(bench, trainer.park, trainer.unpark)
    _step(trainer, bench.examples[:8], 1)
    return passed


def sampler_turns(bench: Bench) -> Passed:
    sampler = bench.workers.weights.load_sampler(Weights()).remote

    def come_back() -> None:
        sampler.unpark()
        sampler.load(bench.model.folder)  # a server that expects new weights keeps no copy of the old ones

    passed = _turn(bench, sampler.park, come_back)
    gap = _gap_to_start(bench, _sample(bench, Weights(), prompts=2))
    _require_close(bench, gap, "the engine's after its turn and a plain forward pass's")
    return passed


def weight_sync(bench: Bench) -> Passed:
    """Trains until old weights could not pass for new ones, hands those over as a run does, and compares."""
    weights, new, steps = bench.workers.weights, Weights(iteration=2), 1
    weights.prove(bench.recipe)
    if sends_adapters(bench.recipe) and not weights.sends_adapters:
        raise RatchetError("vLLM does not take the adapter alone, so a run sends it the merged model.")
    bench.workers.sampler.load(Weights())
    weights.load_trainer(Weights(), to_change=True)
    weights.trained(1)
    bench.workers.sampler.load(Weights(iteration=1))  # the first time has imports and proofs of its own
    trainer = weights.load_trainer(Weights(iteration=1), to_change=True)
    while _step(trainer, bench.examples[:8], steps - 1)[0].figures["sampler_gap"] < _MOVED and steps < 40:
        steps += 1
    weights.trained(2)
    _, seconds = timed(lambda: bench.workers.sampler.load(new))
    samples = _sample(bench, new, prompts=4)
    trainer = weights.load_trainer(new, to_change=True)
    gap = _step(trainer, [replace(each, advantage=1.0) for each in samples], steps)[0].figures["sampler_gap"]
    if (moved := _gap_to_start(bench, samples)) < 2 * gap:
        raise RatchetError(
            f"The sampler's log-probs are {gap:.2g} from the new weights', and {moved:.2g} from the old."
        )
    _require_close(bench, gap, "the sampler's and the trainer's")
    return Passed(
        f"{seconds:.1f} s; the sampler's {bench.machine.precision} log-probs are within {gap:.1g} of the trainer's",
        {"sync_seconds": seconds, "logprob_gap": gap, "logprob_change": moved},
    )


def timed(work: Callable[[], Result]) -> tuple[Result, float]:
    started = time.perf_counter()
    return work(), time.perf_counter() - started


def _turn(bench: Bench, leave: Callable[[], None], come_back: Callable[[], None]) -> Passed:
    before = bench.probe.free_bytes()
    _, leaving = timed(leave)
    freed = bench.probe.free_bytes() - before
    _, returning = timed(come_back)
    if freed < 0.9 * (least := 2 * bench.model.parameters // bench.workers.weights.launcher.gpus.ranks):
        raise RatchetError(f"It freed {decimal(max(freed, 0))} of the GPU, and its weights take {decimal(least)}.")
    return Passed(
        f"frees {decimal(freed)} in {leaving:.1f} s, and is back in {returning:.1f} s",
        {"freed_bytes": freed, "leave_seconds": leaving, "return_seconds": returning},
    )


def _sample(bench: Bench, weights: Weights, prompts: int) -> list[Sample]:
    workers = bench.workers
    [outcome] = workers.sampler.sample(SamplingJob([bench.draws(prompts)], bench.recipe.generate, prompts, weights))
    if outcome.dropped:
        raise RatchetError(f"Responses were dropped: {dict(outcome.drop_counts)}.")
    if not all(each.logprobs for each in outcome.kept):
        raise RatchetError("The engine gave no log-probs.")
    return outcome.kept


def _step(trainer: "Trainer", samples: Sequence[Sample], steps_before: int) -> tuple[Step, float]:
    trainer.begin(samples, 0, steps_before)
    return timed(lambda: trainer.step(0))


def _gap_to_start(bench: Bench, samples: Sequence[Sample]) -> float:
    true = bench.probe.logprobs(bench.model.folder, samples)
    pairs = (zip(sample.logprobs or (), each, strict=True) for sample, each in zip(samples, true, strict=True))
    return fmean(abs(one - other) for pair in pairs for one, other in pair)


def _require_close(bench: Bench, gap: float, whose: str) -> None:
    if not gap <= (most := _MOST_GAP[bench.machine.precision]):
        raise RatchetError(f"Log-probs differ by {gap:.2g} a token between {whose}. Rounding explains {most:g}.")
