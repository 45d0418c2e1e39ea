"""Which of a run's answers a user asks for."""

import math
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from ratchet.errors import InputError, suggest
from ratchet.history.state import State
from ratchet.report.drop_counts import REASONS, DropCounts
from ratchet.report.origin import recipe_of
from ratchet.store.tables import SPLITS


@dataclass(frozen=True)
class Query:
    split: str = "train"
    iteration: int | None = None
    source: str | None = None
    prompt_id: str | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    kept: bool | None = None
    reason: str | None = None

    def check(self, state: State, drop_counts: DropCounts) -> None:
        """A filter that can match nothing is more likely a slip than a question."""
        if self.split not in SPLITS:
            raise InputError(f"There is no split '{self.split}'. {suggest(self.split, SPLITS)}")
        self._check_source(state)
        self._check_iteration(state)
        low, high = self._rewards
        if not low <= high:
            raise InputError(f"No reward lies from {low:g} to {high:g}. Correct --min-reward or --max-reward.")
        if self.reason is not None and self.reason not in (reasons := [*(REASONS | drop_counts.tally().dropped)]):
            raise InputError(f"No response is dropped as '{self.reason}'. {suggest(self.reason, reasons)}")
        if self.kept and self.reason:
            raise InputError("Only a dropped response has a reason. Give --kept or --reason, not both.")
        if self.kept is not None and self.split in ("eval", "test"):
            raise InputError("Held-out responses are neither kept nor dropped. Filter them by reward instead.")

    def apply(self, table: pa.Table) -> pa.Table:
        outcome = None if self.kept is None else "kept" if self.kept else "dropped"
        equal = {"source": self.source, "prompt_id": self.prompt_id, "outcome": outcome, "reason": self.reason}
        for column, value in equal.items():
            if value is not None:
                table = table.filter(pc.equal(table[column], value))
        if (self.min_reward, self.max_reward) != (None, None):
            low, high = self._rewards
            table = table.filter(pc.and_(pc.greater_equal(table["reward"], low), pc.less_equal(table["reward"], high)))
        return table

    @property
    def _rewards(self) -> tuple[float, float]:
        low, high = self.min_reward, self.max_reward
        return -math.inf if low is None else low, math.inf if high is None else high

    def _check_source(self, state: State) -> None:
        recipe = recipe_of(state)
        key, sources = {
            "train": ("data.sources", recipe.data.sources),
            "eval": ("evaluate.sources", recipe.evaluate.sources or recipe.data.sources),
            "test": ("evaluate.test", recipe.evaluate.test),
            "fixed": ("select.fixed", recipe.select.fixed),
        }[self.split]
        if state.opened and state.opened.parent:  # which may have had other sources
            return
        if not sources:
            raise InputError(f"The split '{self.split}' is empty: the recipe has no {key}. Choose another --split.")
        if self.source is not None and self.source not in (names := [source.name for source in sources]):
            raise InputError(f"The split '{self.split}' has no source '{self.source}'. {suggest(self.source, names)}")

    def _check_iteration(self, state: State) -> None:
        if self.iteration is None:
            return
        if self.split in ("eval", "test"):
            known = [each for each in range(state.started + 1) if state.shards(each, SPLITS[self.split][0])]
            if self.iteration not in known:
                hint = f"These have: {', '.join(map(str, known))}" if known else "None has yet"
                raise InputError(f"Iteration {self.iteration} has no '{self.split}' responses. {hint}.")
        elif self.iteration == 0:
            raise InputError("Iteration 0 only evaluates the starting model. Add --split eval to see its responses.")
        elif not 0 < self.iteration <= state.started:
            hint = f"Choose from 1 to {state.started}" if state.started else "It has not begun its first"
            raise InputError(f"The run has no iteration {self.iteration}. {hint}.")
