"""Which sources a rerun's inherited examples came from. Its ancestors may have given one name to other files."""

from typing import Any

from ratchet.history.invalidation import STAGES
from ratchet.history.state import State
from ratchet.report.origin import sources
from ratchet.store.entries import Parent, Shard
from ratchet.store.journal import existing_journal
from ratchet.store.objects import Store

Sources = dict[tuple[str, str], dict[str, Any]]
"""By use and name."""


class Ancestry:
    def __init__(self, state: State, folder: Store) -> None:
        self._store = folder.parent
        self._states = [state]
        self.sources = [_training_sources(state)]
        """The run's own, then its parent's and so on, as far back as `sources_of` has had to go."""

    def sources_of(self, examples: Shard) -> Sources:
        """Those of the run that drew the rows."""
        drawn = examples.iteration, STAGES.index("train" if examples.table == "fixed" else "blend")
        depth = 0
        while (parent := self._parent(depth)) and drawn < (parent.iteration, STAGES.index(parent.stage)):
            depth += 1
            if depth == len(self._states):
                self._read(parent)
        return self.sources[depth]

    def _parent(self, depth: int) -> Parent | None:
        opened = self._states[depth].opened
        return opened.parent if opened else None

    def _read(self, parent: Parent) -> None:
        state = State().apply(existing_journal(self._store, parent.run, up_to_damage=True).entries)
        found = _training_sources(state)
        # A growing source's digest changes with each file that joins, and its earlier rows stay what they were.
        for key, later in self.sources[-1].items():
            if (
                key in found
                and later["name"] in self._states[-1].joined
                and later["location"] == found[key]["location"]
            ):
                found[key] = later
        self._states.append(state)
        self.sources.append(found)


def _training_sources(state: State) -> Sources:
    return {(each["use"], each["name"]): each for each in sources(state) if each["use"] in ("train", "fixed")}
