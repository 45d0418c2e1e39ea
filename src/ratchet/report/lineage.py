"""From a checkpoint back to the source rows, along the `inputs` of the journal's entries."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from ratchet.history.lag import was_rejected
from ratchet.history.state import State
from ratchet.report.ancestry import Ancestry
from ratchet.report.drop_counts import left_out
from ratchet.report.origin import branch, recipe_of
from ratchet.report.samples import read_columns
from ratchet.store.entries import Batched, Shard, Trained, Update
from ratchet.store.objects import Store

_SOURCE_ROWS = pa.schema(
    {
        "use": pa.string(),
        "source": pa.string(),
        "prompt_id": pa.string(),
        "examples": pa.int64(),
        "trained_in": pa.list_(pa.int32()),
        "direct": pa.bool_(),
        "digest": pa.string(),
    }
)


@dataclass
class _Use:
    """What one iteration's training took from one shard of examples."""

    shard: Shard
    rows: int
    draws: set[int] | None = None
    """None if it took them all."""
    sampled_by: int | None = None
    """None for fixed examples."""
    left_out: set[tuple[int, int]] = field(default_factory=set)
    """The draw and k of each answer that the trainer could not use. They are not among `rows`."""

    def took(self, draw: int, k: int) -> bool:
        return (self.draws is None or draw in self.draws) and (draw, k) not in self.left_out


class Lineage:
    def __init__(self, state: State, iteration: int) -> None:
        self._state = state
        self._iteration = iteration
        self._is_sampled = recipe_of(state).generate.by == "model"
        self._uses: dict[int, list[_Use]] = {}
        todo = {iteration} - {0}
        while todo:
            update = state.updates[todo.pop()]
            uses = self._uses[update.iteration] = self._examples(update)
            behind = {self._weights(update), *(use.sampled_by or 0 for use in uses)}
            todo |= {each for each in behind if each and each not in self._uses}
        # Under `train.restart`, earlier weights shape a model only through the answers that they sampled.
        self._direct: set[int] = set()
        while iteration:
            self._direct.add(iteration)
            iteration = self._weights(state.updates[iteration])

    def summary(self) -> dict[str, Any]:
        """Reads nothing but the journal. The newest training comes first."""
        assert self._state.opened
        model, checkpoint = self._state.opened.fingerprints["model"], self._state.trained.get(self._iteration)
        return {
            "iteration": self._iteration,
            "weights": checkpoint.weights if checkpoint else None,
            "pruned": self._iteration in self._state.pruned,
            "parent": branch(self._state),
            "training": [self._training(self._state.updates[each]) for each in sorted(self._uses, reverse=True)],
            "model": {"location": model.location, "digest": model.digest},
        }

    def sources(self, folder: Store) -> list[dict[str, Any]]:
        """Each source of training data, with how many of its rows are behind the checkpoint."""
        ancestry = Ancestry(self._state, folder)
        rows = self._source_rows(folder, ancestry)
        counts = Counter(zip(*(rows[column].to_pylist() for column in ("use", "source", "digest")), strict=True))
        found: dict[tuple[str, ...], dict[str, Any]] = {}
        for depth, known in enumerate(ancestry.sources):
            for each in known.values():
                key = each["use"], each["name"], each["digest"]
                if counts[key] or not depth:
                    found.setdefault(key, each | {"rows_used": counts[key], "inherited": depth > 0})
        return list(found.values())

    def source_rows(self, folder: Store) -> pa.Table:
        return self._source_rows(folder, Ancestry(self._state, folder))

    def _source_rows(self, folder: Store, ancestry: Ancestry) -> pa.Table:
        """Each shard is read once, however many iterations trained on it."""
        users: dict[int, list[tuple[int, _Use]]] = defaultdict(list)
        for iteration, uses in sorted(self._uses.items()):
            for use in uses:
                users[use.shard.number].append((iteration, use))
        examples, trained_in = Counter[tuple[str, ...]](), defaultdict[tuple[str, ...], set[int]](set)
        for pairs in users.values():
            shard = pairs[0][1].shard
            known = ancestry.sources_of(shard)
            for row in read_columns(folder, shard.file, ["draw", "k", "source", "prompt_id"]).to_pylist():
                if iterations := {each for each, use in pairs if use.took(row["draw"], row["k"])}:
                    source = "fixed" if shard.table == "fixed" else "train", row["source"]
                    key = *source, row["prompt_id"], known[source]["digest"]
                    examples[key] += 1
                    trained_in[key] |= iterations
        keys = sorted(examples, key=lambda key: (key[0] == "fixed", key[1], key[3], len(key[2]), key[2]))
        columns = [
            *([key[part] for key in keys] for part in range(3)),
            [examples[key] for key in keys],
            [sorted(trained_in[key]) for key in keys],
            [not self._direct.isdisjoint(trained_in[key]) for key in keys],
            [key[3] for key in keys],
        ]
        return pa.table(columns, schema=_SOURCE_ROWS)

    def _training(self, update: Update) -> dict[str, Any]:
        uses, base = self._uses[update.iteration], self._weights(update)
        sampled = [use for use in uses if use.sampled_by is not None]
        return {
            "iteration": update.iteration,
            "entry": update.number,
            "inherited": update.number < 0,
            "weights": update.weights if isinstance(update, Trained) else None,
            "pruned": update.iteration in self._state.pruned,
            "direct": update.iteration in self._direct,
            "trained_from": base,
            "steps": update.own_steps or update.steps - (self._state.updates[base].steps if base else 0),
            "examples": sum(use.rows for use in sampled),
            "fixed": sum(use.rows for use in uses if use.sampled_by is None),
            "sampled_in": sorted({use.shard.iteration for use in sampled}),
            "sampled_by": sorted({use.sampled_by or 0 for use in sampled if self._is_sampled}),
        }

    def _examples(self, update: Update) -> list[_Use]:
        """`inputs` name whole shards, of which the buffer may have served a part, and the gate undone others."""
        if update.iteration in self._state.skipped:
            return []
        inputs = [self._state.numbered[number] for number in update.inputs]
        batches = [each for each in inputs if isinstance(each, Batched)]
        served = {(group.iteration, group.draw) for batch in batches for group in batch.groups}
        uses, unfit = [], left_out(update)
        for shard in (each for each in inputs if isinstance(each, Shard) and each.rows):
            home = shard.table == "fixed", shard.iteration
            own = {(at.draw, at.k) for at in unfit if (at.is_fixed, at.iteration) == home and at.draw in shard.draws}
            if shard.table == "fixed":
                uses.append(_Use(shard, shard.rows - len(own), left_out=own))
            elif not was_rejected(self._state, sampler := self._sampler(shard), update.iteration):
                sizes = {each.draw: each.rows for each in shard.groups if (each.iteration, each.draw) in served}
                rows, draws = (sum(sizes.values()), set(sizes)) if shard.groups else (shard.rows, None)
                uses.append(_Use(shard, rows - len(own), draws, sampler, own))
        return uses

    def _sampler(self, shard: Shard) -> int:
        """From examples to their scores, their samples, and the weights that made those."""
        while isinstance(source := self._state.numbered[shard.inputs[0]], Shard):
            shard = source
        return self._weights(shard)

    def _weights(self, entry: Update | Shard) -> int:
        """The iteration whose weights an entry was made with, which are always its first input."""
        source = self._state.numbered[entry.inputs[0]]
        return source.iteration if isinstance(source, Update) else 0
