"""A checkpoint against the starting model, prompt by prompt."""

from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

import pyarrow as pa

from ratchet.evaluate.intervals import normal_interval, within_noise
from ratchet.history.state import State
from ratchet.records import Row
from ratchet.report.samples import Samples
from ratchet.store.entries import Split


class Result(NamedTuple):
    """Of one model on one prompt."""

    reward: float
    cut_off: bool


class Gain(NamedTuple):
    mean: float
    interval: tuple[float, float]
    within_noise: bool


def gain_of_best(state: State, samples: Samples, split: Split) -> Gain | None:
    """None unless both models have been measured, and in the same way."""
    both = {(split, 0), (split, state.best)}
    if not state.best or both - state.evaluated.keys() or state.outdated & {0, state.best}:
        return None
    entry = state.evaluated[split, state.best]
    if entry.verdict and entry.verdict.against == 0:  # the gate has made this very comparison
        mean, interval, prompts = entry.verdict.gain, entry.verdict.interval, entry.evaluation.prompts
    elif values := list(gains(results(samples, split, 0), results(samples, split, state.best)).values()):
        mean, interval, prompts = fmean(values), normal_interval(values), len(values)
    else:
        return None
    return Gain(mean, interval, within_noise(mean, interval, prompts))


def gains(before: dict[int, Result], after: dict[int, Result]) -> dict[int, float]:
    """By draw, where both models have a score."""
    return {draw: after[draw].reward - before[draw].reward for draw in before if draw in after}


def results(samples: Samples, split: Split, iteration: int) -> dict[int, Result]:
    found = {}
    for table in samples.read(split, iteration, ["reward", "finish_reason"]):
        for draw, rows in by_draw(table.filter(table["reward"].is_valid())).items():
            cut_off = fmean(row["finish_reason"] == "length" for row in rows) >= 0.5
            found[draw] = Result(fmean(row["reward"] for row in rows), cut_off)
    return found


def by_draw(table: pa.Table) -> dict[int, list[Row]]:
    groups = defaultdict(list)
    for row in table.to_pylist():
        groups[row["draw"]].append(row)
    return groups
