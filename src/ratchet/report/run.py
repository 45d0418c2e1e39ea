"""A stored run, opened for reading."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from ratchet.errors import DamagedError, InputError, suggest
from ratchet.files.write import drafting, new_folder, require_writable
from ratchet.history.references import start_of
from ratchet.history.state import State
from ratchet.models.locate import locate_model
from ratchet.recipe import Recipe
from ratchet.report.adapter import require_adapter, write_adapter
from ratchet.report.card import model_card
from ratchet.report.chain import Link, earlier_runs
from ratchet.report.dataset import Exported, export_examples
from ratchet.report.job import begun_phases, job_status, result_of, setbacks
from ratchet.report.lineage import Lineage
from ratchet.report.overview import MeasuredRun, Overview
from ratchet.report.prompts import overlap
from ratchet.report.query import Query
from ratchet.report.samples import SCHEMA, Samples
from ratchet.report.status import Status, current_status, with_gain
from ratchet.report.winner import Ranking, rank
from ratchet.runtime.adapters import copy_whole
from ratchet.store.entries import File
from ratchet.store.jobs import JobRecord, read_job
from ratchet.store.journal import Journal, existing_journal, no_such_run, run_folder
from ratchet.store.location import open_store
from ratchet.store.objects import Store
from ratchet.store.tables import TABLE_SPECS, from_parquet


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
        return self._status(self._state.best)

    def table(self, name: str, iteration: int | None = None) -> pa.Table:
        """The committed rows of a table, such as `scores`, for one iteration or all. docs/store.md lists them."""
        if name not in (*TABLE_SPECS, "steps"):
            raise InputError(f"A run has no table '{name}'. {suggest(name, [*TABLE_SPECS, 'steps'])}")
        iterations = range(self._state.started + 1) if iteration is None else [iteration]
        if name in TABLE_SPECS:
            shards = [shard for each in iterations for shard in self._state.shards(each, name)]
            parts = [pa.schema(TABLE_SPECS[name].columns).empty_table(), *(self._read(shard.file) for shard in shards)]
        else:
            parts = [pa.schema({"iteration": pa.int64()}).empty_table()]
            for update in (self._state.updates[each] for each in iterations if each in self._state.updates):
                if steps := self._read(update.steps_file):
                    parts.append(steps.append_column("iteration", pa.repeat(update.iteration, len(steps))))
        return pa.concat_tables(parts, promote_options="default")

    def samples(
        self,
        *,
        split: str = "train",
        iteration: int | None = None,
        source: str | None = None,
        prompt_id: str | None = None,
        min_reward: float | None = None,
        max_reward: float | None = None,
        kept: bool | None = None,
        reason: str | None = None,
    ) -> pa.RecordBatchReader:
        """What `ratchet samples` prints, a shard at a time. Its `read_all()` gives one table."""
        query = Query(split, iteration, source, prompt_id, min_reward, max_reward, kept, reason)
        tables = Samples(self._state, self._folder).find(query)
        return pa.RecordBatchReader.from_batches(SCHEMA, (batch for table in tables for batch in table.to_batches()))

    def lineage(self, iteration: int | None = None) -> dict[str, Any]:
        """What `ratchet lineage RUN --json` prints, for the best checkpoint or an iteration's."""
        own = _lineage(self._folder, self._state, self._checkpoint(iteration))
        earlier = [
            link.reference.model_dump(include={"run", "use", "iteration"})
            | {"what": link.what, "used_as": link.uses}
            | {"lineage": link.state and _lineage(self._folder.parent / link.reference.run, link.state, _behind(link))}
            for link in self._earlier_runs()
        ]
        return own | {"earlier_runs": earlier}

    def source_rows(self, iteration: int | None = None) -> pa.Table:
        """What `ratchet lineage RUN --rows` prints: the rows behind a checkpoint, those of earlier runs too."""
        parts = {(self.name, self._checkpoint(iteration)): self._state}
        parts |= {(link.reference.run, _behind(link)): link.state for link in self._earlier_runs() if link.state}
        tables = []
        for (run, checkpoint), state in parts.items():
            rows = Lineage(state, checkpoint).source_rows(self._folder.parent / run)
            tables.append(rows.append_column("run", pa.repeat(pa.scalar(run), len(rows))))
        return pa.concat_tables(tables)

    def report(self, to: str | os.PathLike[str], *others: "Run") -> None:
        """Write one self-contained HTML page about this run, with any others beside it."""
        from ratchet.report import page  # matplotlib takes long to import

        if jobs := [each for each in others if isinstance(each, Job)]:
            raise jobs[0].not_one_run()
        runs, path = [self, *others], Path(to)
        names = [run.name for run in runs]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise InputError(f"The run '{repeated}' is given twice. A report tells its runs apart by name.")
        if len(runs) > page.MOST_RUNS:
            raise InputError(f"A report has room for {page.MOST_RUNS} runs, not {len(runs)}. Write several.")
        _write_page(path, lambda: page.render([run._overview() for run in runs]))

    def export(self, to: str | os.PathLike[str], iteration: int | None = None, *, adapter: bool = False) -> int:
        """Write the best model, or an iteration's, as a Hugging Face folder with a card. Returns the iteration.

        With `adapter`, the folder holds its LoRA adapter, for PEFT.
        """
        return self._export(Path(to), iteration, adapter)

    def export_examples(self, to: str | os.PathLike[str], iteration: int | None = None) -> Exported:
        """Write the kept examples, of all iterations or of one, to a .jsonl or .parquet file or a new folder."""
        return export_examples(self._state, self._folder, Path(to), iteration)

    def _export(self, to: Path, iteration: int | None, adapter: bool, job: Status | None = None) -> int:
        iteration = self._checkpoint(iteration)
        if adapter:
            require_adapter(self._state, self.name, iteration)
        if iteration in self._state.pruned:
            left = ", ".join(map(str, [0, *sorted(self._state.trained.keys() - self._state.pruned)]))
            raise InputError(
                f"The checkpoint of iteration {iteration} has been pruned. '{self.name}' still has: {left}."
            )
        with new_folder(to) as draft:
            if adapter:
                write_adapter(self._state, self._folder, iteration, draft, to, self._copy_starting_model)
            elif iteration:
                self._folder.download_folder(self._state.trained[iteration].model, draft)
            else:
                self._copy_starting_model(draft)
            shared = None
            with suppress(DamagedError):  # a sound model is worth having, whatever has become of the tables
                shared = overlap(self._state, self._folder)
            card = model_card(
                self._status(iteration), self._state, iteration, shared, self._earlier_runs(), job, adapter
            )
            (draft / "README.md").write_text(card, encoding="utf-8")
        return iteration

    def _earlier_runs(self) -> list[Link]:
        return earlier_runs(self._state, self._folder.parent)

    def _measured(self) -> MeasuredRun:
        return MeasuredRun(current_status(self._folder, self._state), self._state, self._folder)

    def _overview(self) -> Overview:
        return Overview(self._status(self._state.best), self._state, self._folder)

    def _status(self, iteration: int) -> Status:
        return with_gain(current_status(self._folder, self._state), self._folder, self._state, iteration)

    def _checkpoint(self, iteration: int | None) -> int:
        iteration = self._state.best if iteration is None else iteration
        if iteration and iteration not in self._state.trained:
            choices = ", ".join(map(str, [0, *self._state.trained]))
            raise InputError(f"The run '{self.name}' has no checkpoint at iteration {iteration}. It has: {choices}.")
        return iteration

    def _read(self, file: File) -> pa.Table:
        return from_parquet(self._folder.read_checked(file))

    def _copy_starting_model(self, folder: Path) -> None:
        known = self._opened.fingerprints["model"]
        if (start := start_of(self._state)) and start.files:
            self._folder.download_folder(start.files, folder)
            return
        known = start.root if start and start.root else known
        model = locate_model(known.location, known.digest)
        if model.digest() != known.digest:
            raise InputError(f"{known.location} is no longer the model that the run '{self.name}' started from.")
        copy_whole(model, Recipe.model_validate(self._opened.recipe), folder)


class Job(Run):
    """A job with phases. `status`, `report` and `export` cover them all, and the rest is for each of `phases`."""

    def __init__(self, folder: Store, record: JobRecord) -> None:
        self.name, self._folder, self._record = folder.name, folder, record
        self._begun = begun_phases(record, folder.parent)
        self.phases = {name: Run(journal.folder.name, journal) for name, (journal, _) in self._begun.items()}
        """The runs that have begun, by their phases' names."""

    def status(self) -> Status:
        """What `ratchet status JOB --json` prints."""
        return job_status(self._folder, self._record, self._begun, gain=True)

    def report(self, to: str | os.PathLike[str], *others: Run) -> None:
        """Write one self-contained HTML page about all the phases."""
        from ratchet.report import job_page

        if others:
            raise self.not_one_run()
        _write_page(Path(to), lambda: job_page.render(self.status(), [run._overview() for run in self.phases.values()]))

    def export(self, to: str | os.PathLike[str], iteration: int | None = None, *, adapter: bool = False) -> int:
        """Write the job's best model, or an iteration of the phase that made it. Returns the iteration."""
        if not (last := result_of(self._record, self._begun)):
            raise InputError(f"No phase of the job '{self.name}' that trains the policy has begun.")
        if iteration is None and (found := setbacks(self._record, self._begun, self._folder.parent)):
            best = self._begun[last][1].best
            raise InputError(f"{' '.join(found)} To export it all the same, give --iteration {best}.")
        return self.phases[last]._export(Path(to), iteration, adapter, self.status())

    def _measured(self) -> MeasuredRun:
        """Its last phase, whose best model is the job's."""
        return self.phases[self._record.final.name]._measured()

    def not_one_run(self) -> InputError:
        return no_such_run(self._folder.parent, self.name)

    @property
    def _state(self) -> State:  # type: ignore[override]
        raise self.not_one_run()


def open_run(name: str, store: str | os.PathLike[str] | None = None) -> Run:
    """Open a run, or a `Job` with phases, in a store: the one given, else RATCHET_STORE, else ./runs."""
    folder = run_folder(root := open_store(store), name)
    return Job(folder, record) if (record := read_job(folder)) else Run(name, existing_journal(root, name))


def rank_runs(runs: Mapping[str, Run]) -> Ranking:
    """By label. A job must have begun its last phase."""
    return rank({label: run._measured() for label, run in runs.items()})


def _lineage(folder: Store, state: State, iteration: int) -> dict[str, Any]:
    lineage = Lineage(state, iteration)
    return {"run": folder.name, **lineage.summary(), "sources": lineage.sources(folder)}


def _behind(link: Link) -> int:
    """The weights whose training is behind what was taken. For examples, the last that were trained on them."""
    assert link.state
    return max((each for each in link.state.updates if each <= link.reference.iteration), default=0)


def _write_page(path: Path, render: Callable[[], str]) -> None:
    if path.is_dir() or path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The output {path} should be a file that ends in .html.")
    require_writable(path)
    with drafting(path) as draft:
        draft.write_text(render(), encoding="utf-8")
