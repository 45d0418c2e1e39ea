"""Deleting what nothing needs: by `ratchet prune`, or by a run's writer under `keep_checkpoints`."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from ratchet.errors import DamagedError, InputError
from ratchet.history import plan
from ratchet.history.pins import described, pins
from ratchet.history.state import State
from ratchet.store import heartbeat
from ratchet.store.contents import named_files
from ratchet.store.entries import FORMAT, PRUNER, Opened, Pruned
from ratchet.store.jobs import read_job
from ratchet.store.journal import Journal, existing_journal, known_length, run_folder
from ratchet.store.objects import Store
from ratchet.urls import RUN


@dataclass
class Pruning:
    """What a prune removes, and what it keeps."""

    checkpoints: dict[int, int] = field(default_factory=dict)
    """The bytes that each frees, by iteration. An inherited one frees none here."""
    leftovers: dict[str, int] = field(default_factory=dict)
    """The sizes of the files that were never committed, or that an earlier deletion did not get to."""
    kept: dict[int, list[str]] = field(default_factory=dict)
    """Why each other checkpoint stays."""
    beside_a_writer: bool = False

    @property
    def bytes(self) -> int:
        return sum([*self.checkpoints.values(), *self.leftovers.values()])


def prune(store: Store, name: str, keep: int | None, dry_run: bool) -> Pruning:
    """From outside the run. Its writer, if it has one, goes on undisturbed, and then no uncommitted file is touched."""
    folder, length = run_folder(store, name), 0
    # Listed before the journal is read: whoever opens the run later uploads under other keys.
    stored = _stored(folder)
    with suppress(DamagedError):
        length = known_length(folder)
    journal = existing_journal(store, name)
    if len(journal.entries) < length:
        raise DamagedError(
            f"The journal of '{name}' has {len(journal.entries)} entries, and has had {length}, so their files would "
            f"pass for leftovers. A repair gives the lost entries up.",
            name,
        )
    state, pinned = State().apply(journal.entries), pins(folder)
    while True:
        assert state.opened
        is_alive = not state.closed and heartbeat.is_alive(folder, state.opened)
        if is_alive and state.opened.format < FORMAT:
            raise InputError(f"An older Ratchet is writing the run '{name}'. Prune it when that has ended.")
        # A newcomer hands models to its cluster before it opens the run.
        gone = tuple(f"handover/{each.writer.id}/" for each in journal.entries if isinstance(each, Opened))
        listed = {key: size for key, size in stored.items() if key.startswith(("iterations/", *gone))}
        latest = state.opened.recipe.get("keep_checkpoints") or 0 if keep is None else keep
        pruning = _choose(journal, state, latest, listed, pinned, beside_a_writer=is_alive)
        if dry_run or not (pruning.checkpoints or pruning.leftovers):
            return pruning
        # A writer that only seems dead must never commit a file that is deleted here.
        stops = state.opened.writer.id if pruning.leftovers and not (is_alive or state.closed) else None
        if journal.append_next(_entry(pruning, stops), PRUNER):
            _delete(journal, state, pruning)
            return pruning
        journal.refresh()
        state.apply(journal.entries[state.entries :])


def prune_as_writer(journal: Journal, state: State, writer_id: str, keep: int, sweep: bool) -> Pruning:
    """Between stages, when none of its own uploads is in flight. To `sweep` is to look for leftovers too."""
    stored = _stored(journal.folder) if sweep else {}
    listed = {key: size for key, size in stored.items() if not key.startswith(f"handover/{writer_id}/")}
    if not (listed or plan.unneeded_checkpoints(state, keep)):
        return Pruning()
    pruning = _choose(journal, state, keep, listed, pins(journal.folder), beside_a_writer=False)
    if pruning.checkpoints or pruning.leftovers:
        journal.append(_entry(pruning), writer_id)
        _delete(journal, state, pruning)
    return pruning


def _stored(folder: Store) -> dict[str, int]:
    """Only where no key is ever used twice. An image's is its hash, so the next attempt may commit that very file."""
    return folder.sizes("iterations") | folder.sizes("handover")


def _choose(
    journal: Journal,
    state: State,
    keep: int,
    stored: Mapping[str, int],
    pinned: Mapping[str, list[str]],
    beside_a_writer: bool,
) -> Pruning:
    pruning, unneeded = Pruning(beside_a_writer=beside_a_writer), plan.unneeded_checkpoints(state, keep)
    job = read_job(journal.folder.parent / state.own_phase.job) if state.own_phase else None
    for iteration in sorted(state.trained.keys() - state.pruned):
        own = [file for file in state.trained[iteration].model if not file.run]
        reruns = sorted({name for file in own for name in pinned.get(file.key, ())})
        location = f"{RUN}{journal.folder.name}@{iteration}"
        later = [each.name for each in (job.phases if job else ()) if location in each.names and each.run not in reruns]
        if iteration in unneeded and not (reruns or later):
            pruning.checkpoints[iteration] = sum(file.size for file in own)
            continue
        roles = {"best": iteration == state.best, "head": iteration == state.head}
        roles["the highest held-out reward"] = iteration == state.leader != state.best
        roles["rebuilds head's resume state"] = iteration in plan.needed_checkpoints(state) and (
            iteration in plan.back_to_a_resume_state(state)[1:]
        )
        roles["awaits its verdict"] = iteration > state.finished
        reasons = [role for role, holds in roles.items() if holds] + [
            described(journal.folder.parent, name) for name in reruns
        ]
        reasons += [f"the phase {name}" for name in later]
        pruning.kept[iteration] = reasons or [f"among the latest {keep}"]
    is_deleted = {each.file.key: each.is_deleted for each in named_files(journal.entries) if not each.file.run}
    awaited = tuple(f"{state.trained[each].state_follows}/" for each in state.awaited)  # a writer may yet commit them
    pruning.leftovers = {
        key: size
        for key, size in stored.items()
        if is_deleted.get(key, not (beside_a_writer or key.startswith(awaited))) and key not in pinned
    }
    return pruning


def _entry(pruning: Pruning, stops: str | None = None) -> Pruned:
    return Pruned(pruned=list(pruning.checkpoints), leftovers=list(pruning.leftovers), stops=stops)


def _delete(journal: Journal, state: State, pruning: Pruning) -> None:
    """Once the entry is committed. Until then a rerun could start, and an unconfirmed append could arrive."""
    needed = {each.file.key for each in named_files(journal.entries) if not (each.is_deleted or each.file.run)}
    needed |= pins(journal.folder).keys()
    models = [file.key for each in pruning.checkpoints for file in state.trained[each].model if not file.run]
    journal.folder.remove([key for key in (*models, *pruning.leftovers) if key not in needed])
