"""A stored run, opened for reading."""

import os
import shutil
from pathlib import Path

import pyarrow as pa

from ratchet.errors import InputError, suggest
from ratchet.files.write import new_folder
from ratchet.models.locate import locate_model
from ratchet.report.status import Status, run_status
from ratchet.run.state import State
from ratchet.store import heartbeat
from ratchet.store.entries import File
from ratchet.store.journal import Journal, run_folder
from ratchet.store.objects import Store, open_store
from ratchet.store.tables import LAYOUTS, from_parquet


class Run:
    """A run as it was when `open_run` opened it."""

    def __init__(self, name: str, journal: Journal) -> None:
        self.name = name
        self._folder = journal.folder
        self._state = State().apply(journal.entries)
        assert self._state.opened
        self._opened = self._state.opened

    def status(self) -> Status:
        """What `ratchet status RUN --json` prints."""
        alive = not self._state.closed and heartbeat.is_alive(self._folder, self._opened)
        return run_status(self.name, self._state, alive)

    def table(self, name: str, iteration: int | None = None) -> pa.Table:
        """The committed rows of a table, such as `scores`, for one iteration or all. docs/store.md lists them."""
        if name not in (*LAYOUTS, "steps"):
            raise InputError(f"A run has no table '{name}'. {suggest(name, [*LAYOUTS, 'steps'])}")
        iterations = range(self._state.started + 1) if iteration is None else [iteration]
        if name in LAYOUTS:
            shards = [shard for each in iterations for shard in self._state.shards(each, name)]
            parts = [pa.schema(LAYOUTS[name].columns).empty_table(), *(self._read(shard.file) for shard in shards)]
        else:
            parts = [pa.schema({"iteration": pa.int64()}).empty_table()]
            for update in (self._state.updates[each] for each in iterations if each in self._state.updates):
                if steps := self._read(update.steps_file):
                    parts.append(steps.append_column("iteration", pa.repeat(update.iteration, len(steps))))
        return pa.concat_tables(parts, promote_options="default")

    def export(self, to: str | os.PathLike[str], iteration: int | None = None) -> int:
        """Write the best model, or an iteration's, as a Hugging Face folder. Returns the iteration."""
        iteration = self._state.best if iteration is None else iteration
        if iteration and iteration not in self._state.trained:
            choices = ", ".join(map(str, [0, *self._state.trained]))
            raise InputError(f"The run '{self.name}' has no checkpoint at iteration {iteration}. It has: {choices}.")
        with new_folder(Path(to)) as draft:
            if iteration:
                self._folder.download_folder(self._state.trained[iteration].model, draft)
            else:
                self._copy_starting_model(draft)
        return iteration

    def _read(self, file: File) -> pa.Table:
        return from_parquet(self._folder.read_checked(file))

    def _copy_starting_model(self, folder: Path) -> None:
        known = self._opened.fingerprints["model"]
        model = locate_model(known.location, known.digest)
        if model.digest() != known.digest:
            raise InputError(f"{known.location} is no longer the model that the run '{self.name}' started from.")
        for path in model.files:
            shutil.copyfile(path, folder / path.name)


def open_run(name: str, store: str | os.PathLike[str] | None = None) -> Run:
    """Open a run in a store: the one given, else RATCHET_STORE, else ./runs."""
    root = open_store(store)
    journal = Journal(run_folder(root, name))
    if not journal.entries:
        names = run_names(root)
        hint = suggest(name, names) if names else "It holds no runs; is --store right?"
        raise InputError(f"There is no run '{name}' in {root.url}. {hint}")
    return Run(name, journal)


def run_names(store: Store) -> list[str]:
    names = store.names()
    firsts = store.read([f"{name}/journal/000001.json" for name in names])
    return [name for name, first in zip(names, firsts, strict=True) if first]
