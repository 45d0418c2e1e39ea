"""How a run's sampled answers looked early and late, gathered in one pass and without holding them."""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from ratchet import progress
from ratchet.history.state import State
from ratchet.history.sums import rows, total
from ratchet.report.samples import Samples
from ratchet.select.selector import AFTER_SELECTION
from ratchet.store.entries import Table

_COLUMNS = ["reward", "num_tokens", "finish_reason", "unscored", "outcome", "reason"]
# A period is a tenth of the run, but no fewer prompts than this, unless that is over a third of it.
_ENOUGH_PROMPTS = 32


@dataclass
class Period:
    """The answers of some consecutive iterations."""

    iterations: list[int]
    step: float
    """Rewards are counted to the nearest multiple of this."""
    rewards: Counter[float] = field(default_factory=Counter)
    lengths: Counter[float] = field(default_factory=Counter)
    cut_off: int = 0
    unscored: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    groups: int = 0
    """Those that the selector has seen."""
    useful: int = 0
    """Those of which it kept something."""
    uniform: int = 0
    """Those of several answers that all have one text."""
    _products: list[float] = field(default_factory=lambda: [0.0, 0.0, 0.0])

    @property
    def name(self) -> str:
        first, last = self.iterations[0], self.iterations[-1]
        return f"iteration {first}" if first == last else f"iterations {first} to {last}"

    @property
    def correlation(self) -> float | None:
        """Of length and reward among the answers to one prompt, so that it owes nothing to a prompt's difficulty."""
        both, length, reward = self._products
        return both / math.sqrt(length * reward) if min(length, reward) > 1e-12 else None

    def add(self, table: pa.Table) -> None:
        groups, useful = _groups(table)
        self.groups += groups
        self.useful += useful
        texts = table.group_by("draw").aggregate([("response", "count"), ("response", "count_distinct")]).to_pylist()
        self.uniform += sum(each["response_count"] > each["response_count_distinct"] == 1 for each in texts if groups)
        self.dropped.update(each for each in table["reason"].drop_null().to_pylist() if each not in AFTER_SELECTION)
        self.unscored.update(each.partition(": ")[0] for each in table["unscored"].drop_null().to_pylist())
        self.cut_off += table["finish_reason"].to_pylist().count("length")
        self.lengths.update(table["num_tokens"].drop_null().to_pylist())
        scored = table.filter(table["reward"].is_valid())
        rewards, lengths = (scored[name].to_numpy().astype(float) for name in ("reward", "num_tokens"))
        self.rewards.update((np.round(rewards / self.step) * self.step).tolist())
        group = np.unique(scored["draw"].to_numpy(), return_inverse=True)[1]
        x, y = (each - (np.bincount(group, each) / np.bincount(group))[group] for each in (lengths, rewards))
        self._products = [old + new for old, new in zip(self._products, (x @ y, x @ x, y @ y), strict=True)]


@dataclass
class Periods:
    early: Period | None
    """None if only one iteration has sampled."""
    late: Period | None
    """None if none has."""
    useful: dict[int, float]
    """The share of useful groups, by iteration."""


def read_periods(state: State, samples: Samples) -> Periods:
    # An iteration that is still sampling has no rewards, and must not stand for the end of the run.
    sizes = _prompts(state, "examples") or _prompts(state, "samples")
    wanted = max(sum(sizes.values()) / 10, min(_ENOUGH_PROMPTS, sum(sizes.values()) / 3))
    last = _until(list(sizes)[:0:-1] or list(sizes), sizes, wanted)[::-1]
    first = _until([each for each in sizes if each < last[0]], sizes, wanted) if last else []
    step = _reward_step(state)
    found = Periods(Period(first, step) if first else None, Period(last, step) if last else None, {})
    period_of = dict.fromkeys(first, found.early) | dict.fromkeys(last, found.late)
    for iteration in sizes:
        groups = useful = 0
        period = period_of.get(iteration)
        for table in samples.read("train", iteration, [*_COLUMNS, "response"] if period else _COLUMNS):
            seen, kept = _groups(table)
            groups, useful = groups + seen, useful + kept
            if period:
                period.add(table)
            progress.advance(len(table) - table["num_tokens"].null_count)
        if groups:
            found.useful[iteration] = useful / groups
    return found


def mean(counts: Counter[float]) -> float | None:
    return sum(value * count for value, count in counts.items()) / counts.total() if counts else None


def _prompts(state: State, table: Table) -> dict[int, int]:
    return {each: size for each in range(1, state.started + 1) if (size := state.covered(each, table))}


def _until(iterations: list[int], sizes: dict[int, int], wanted: float) -> list[int]:
    for count, iteration in enumerate(iterations, 1):
        if (wanted := wanted - sizes[iteration]) <= 0:
            return iterations[:count]
    return iterations


def _groups(table: pa.Table) -> tuple[int, int]:
    """How many groups the selector has seen, and of how many it kept something."""
    draws, outcomes, reasons = (table[name].to_pylist() for name in ("draw", "outcome", "reason"))
    if "pending" in outcomes:
        return 0, 0
    kept = {draw for draw, reason in zip(draws, reasons, strict=True) if reason in (None, *AFTER_SELECTION)}
    return len(set(draws)), len(kept)


def _reward_step(state: State) -> float:
    """A power of ten well under the rewards' deviation, which keeps 0 and 1 exact and other values few."""
    scores = [shard for each in range(1, state.started + 1) for shard in state.shards(each, "scores")]
    count = max(rows(scores) - total(scores, "unscored"), 1)
    variance = total(scores, "reward_squared") / count - (total(scores, "reward") / count) ** 2
    return 10.0 ** math.floor(math.log10(max(math.sqrt(max(variance, 0)) / 50, 1e-6)))
