"""The figures of one run that its report shows."""

import json
import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean

from ratchet import progress
from ratchet.errors import DamagedError
from ratchet.history.state import State
from ratchet.history.sums import drops, rows, total
from ratchet.records import Row, scores_by_name
from ratchet.report import prompts, words
from ratchet.report.chain import earlier_runs
from ratchet.report.origin import recipe_of, without_folders
from ratchet.report.periods import Periods, read_periods
from ratchet.report.samples import Samples
from ratchet.report.status import Status, held_out, is_comparable
from ratchet.store.entries import Shard, Split, Table
from ratchet.store.objects import Store
from ratchet.store.tables import SPLITS, TABLE_SPECS, from_parquet

_STAGES = ("blend", "generate", "score", "select", "train", "evaluate", "test")
_SPLITS: tuple[Split, ...] = ("eval", "test")
_SAMPLED: tuple[Table, ...] = ("samples", "eval_samples", "test_samples")


@dataclass
class Cost:
    seconds: float = 0
    tokens: int = 0
    """Sampled, or in training those of prompts and answers."""


@dataclass(eq=False)
class Results:
    """What the journal alone says of a run's checkpoints."""

    status: Status
    state: State

    @property
    def best(self) -> Status | None:
        return self.held_out(self.state.best)

    @property
    def checkpoints(self) -> list[Status]:
        """The iterations that the gate has judged."""
        return [each for each in self.status["iterations"] if each["gate"]]

    def held_out(self, iteration: int) -> Status | None:
        return held_out(self.status, iteration)


class MeasuredRun(Results):
    """With the prompts behind its figures, which is all that comparing it with other runs takes."""

    def __init__(self, status: Status, state: State, folder: Store) -> None:
        super().__init__(status, state)
        self.name: str = status["run"]
        self.folder, self.recipe = folder, recipe_of(state)
        self.is_damaged = bool(status["gain"] and status["gain"]["damaged"])
        """Such tables are left out, because no repair can make all of them again."""
        self.prompts: dict[Split, dict[int, prompts.Digests]] = {split: {} for split in _SPLITS}
        for split in _SPLITS:
            with self._noting_damage():
                self.prompts[split] = prompts.digests(state, folder, split)

    @contextmanager
    def _noting_damage(self) -> Iterator[None]:
        try:
            yield
        except DamagedError:
            self.is_damaged = True


class Overview(MeasuredRun):
    def __init__(self, status: Status, state: State, folder: Store) -> None:
        super().__init__(status, state, folder)
        assert state.opened
        locations = [folder.url, *(each.location for each in state.opened.fingerprints.values())]
        self.message = without_folders(status["message"] or "", locations)
        self.earlier_runs = earlier_runs(state, folder.parent)
        self.samples = Samples(state, folder, self._noting_damage)
        self.tally = self.samples.drop_counts.tally()
        self.sampled = [0]
        """How many answers had been sampled by the end of each iteration."""
        for iteration in status["iterations"]:
            self.sampled.append(self.sampled[-1] + iteration["stages"]["generate"]["rows"])
        with progress.track(f"reading {self.name}", self.sampled[-1]):
            is_sampled = self.recipe.generate.by != "data"
            self.periods = read_periods(state, self.samples) if is_sampled else Periods(None, None, {})
        self.curves = self._read_curves(folder)
        """For each recorded figure, its values and the steps that they are of, counted over the whole run."""
        self.named = {split: self._named_means(split) for split in ("train", "eval")}
        """Of sampled and of held-out answers: the mean of each named score, by iteration."""
        self.costs = self._costs()
        self.gains = {split: (status["gain"] or {}).get(split) for split in _SPLITS}
        """Over the starting model."""
        self.overlap = None
        with self._noting_damage():
            self.overlap = prompts.overlap(state, folder)

    @property
    def shown(self) -> int:
        """The checkpoint to compare with the starting model: best, or the leader, or the last whole one. Else 0."""
        choices = (
            [first] if (first := self.state.best or self.state.leader) else [each["index"] for each in self.checkpoints]
        )
        return max((each for each in choices if is_comparable(self.status, each)), default=0)

    @property
    def score_names(self) -> list[str]:
        means = (each for split in self.named.values() for each in split.values())
        return list(words.worth_showing({name: mean for each in means for name, mean in each.items()}))

    @property
    def awaiting_scores(self) -> int:
        """Answers that are sampled, and that scoring has not got through."""
        return sum(rows(self._shards(sampled)) - rows(self._shards(scored)) for sampled, scored in SPLITS.values())

    @property
    def left_out(self) -> Counter[str]:
        """By the trainer, of fixed examples too, and as often as it was given each."""
        return sum((Counter(update.dropped) for update in self.state.updates.values()), Counter())

    @property
    def never_answered(self) -> Counter[str]:
        """The held-out answers that the starting model could not be asked for, by reason."""
        return drops(self.state.shards(0, "eval_samples"))

    @property
    def fixed_only(self) -> dict[int, str]:
        """Why an iteration trained on none of its own answers."""
        return {index: update.fixed_only for index, update in self.state.updates.items() if update.fixed_only}

    @property
    def fixed(self) -> int:
        return rows(self._shards("fixed"))

    def _shards(self, table: Table) -> list[Shard]:
        return [shard for each in range(self.state.started + 1) for shard in self.state.shards(each, table)]

    def _named_means(self, split: str) -> dict[int, dict[str, float]]:
        if split == "train":
            found = {each["index"]: each["stages"]["score"]["rewards"] for each in self.status["iterations"]}
        else:
            measured = {each: self.held_out(each) for each in range(self.state.started + 1)}
            found = {at: each["rewards"] for at, each in measured.items() if each and not words.mark(self.status, at)}
        # Before format 3 only the tables have them.
        rewards = self.recipe.score.rewards if split == "train" else self.recipe.evaluation_rewards
        for iteration in [each for each in found if not found[each] and len(rewards) > 1]:
            tables = self.samples.read(split, iteration, ["rewards"])
            cells = (json.loads(each) for table in tables for each in table["rewards"].drop_null().to_pylist())
            found[iteration] = {name: fmean(values) for name, values in scores_by_name(cells).items()}
        return {iteration: means for iteration, means in found.items() if means}

    def _read_curves(self, folder: Store) -> dict[str, tuple["array[float]", "array[float]"]]:
        curves = defaultdict[str, tuple["array[float]", "array[float]"]](lambda: (array("d"), array("d")))
        # A run that died in training has its steps in a snapshot, and they are the ones worth seeing.
        current = self.state.finished + 1
        unfinished = self.state.snapshots(current) if current not in self.state.updates else []
        files = [each.steps_file for each in (*self.state.updates.values(), *unfinished[:1])]

        def steps() -> Iterator[Row]:
            for file in files:
                with self._noting_damage():
                    yield from from_parquet(folder.read_checked(file)).to_pylist()

        for number, step in enumerate(steps(), 1):
            for name, value in step.items():
                if value is not None and math.isfinite(value):
                    curves[name][0].append(value)
                    curves[name][1].append(number)
        return dict(curves)

    def _costs(self) -> dict[str, Cost]:
        costs = {stage: Cost() for stage in _STAGES}
        for table, layout in TABLE_SPECS.items():
            shards = self._shards(table)
            costs[layout.stage].seconds += sum(shard.seconds for shard in shards)
            costs[layout.stage].tokens += int(total(shards, "tokens")) if table in _SAMPLED else 0
        costs["train"].seconds += sum(update.seconds for update in self.state.updates.values())
        costs["train"].tokens = int(sum(self.curves["tokens"][0])) if "tokens" in self.curves else 0
        return costs
