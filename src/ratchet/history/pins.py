"""A rerun pins the checkpoints that it inherits, by naming their files in its first entry, until it prunes them itself.
So does a run that names another's checkpoint with `run:`, for as long as it is in the store.

A rerun may start while its parent is pruned. So each first commits its own entry, and then reads the other's: one of
the two is sure to see the other, and either the files stay or the rerun learns that they are gone.
"""

from collections.abc import Iterator, Sequence

from ratchet.errors import DamagedError, InputError
from ratchet.history import plan
from ratchet.history.state import State
from ratchet.store.contents import named_files
from ratchet.store.entries import Broken, Closed, Entry, Evaluated, File, Opened, Pruned, Reference, Repaired
from ratchet.store.journal import Journal, entry_contents, first_entries, parse_entry
from ratchet.store.objects import Store


def pins(folder: Store) -> dict[str, list[str]]:
    """By key, the runs that need a file of this run: its own reruns, theirs, and those that name it."""
    found: dict[str, list[str]] = {}
    try:
        for rerun in _reruns(folder):
            for key in {file.key for file in _pinned_by(Journal(rerun).entries) if file.run == folder.name}:
                found.setdefault(key, []).append(rerun.name)
    except DamagedError as error:
        raise DamagedError(
            f"Another run may need files of '{folder.name}', but cannot be read. {error.fault}", error.run
        ) from None
    return found


def described(store: Store, run: str) -> str:
    """One of the runs that `pins` gives."""
    opened = State().apply(Journal(store / run, up_to_damage=True).entries).opened
    return f"the rerun {run}" if not opened or opened.parent else f"the run {run}"


def _pinned_by(entries: Sequence[Entry]) -> Iterator[File]:
    yield from (named.file for named in named_files(entries) if not named.is_deleted)
    yield from (file for reference in _references(entries) for file in reference.files)


def _references(entries: Sequence[Entry]) -> list[Reference]:
    return [reference for entry in entries if isinstance(entry, Opened) for reference in entry.references]


def require_pinned(journal: Journal, opening: Opened) -> None:
    """A prune finds the runs that it must ask by their first entries."""
    if not (first := next((entry for entry in journal.entries if isinstance(entry, Opened)), None)):
        return
    homes = {file.run for file in _pinned_by([first])}
    for reference in opening.references:
        if {file.run for file in reference.files} - homes:
            raise InputError(
                f"The run '{journal.folder.name}' began without {reference.location}, and cannot take it up now. Give "
                "another --name, or in a job give the phase a new name."
            )


def require_unpruned(folder: Store, entries: Sequence[Entry]) -> None:
    """After a run's first entry. A prune that has not seen that entry has committed its own by now."""
    for reference in _references(entries) if len(entries) == 1 else ():
        for home in {file.run for file in reference.files if file.run}:
            named = named_files(Journal(folder.parent / home, up_to_damage=True).entries)
            if {each.file.key for each in named if each.is_deleted} & {file.key for file in reference.files}:
                raise InputError(
                    f"The checkpoint of {reference.location} was pruned while this run was starting. Start it again "
                    "under another --name."
                )


def _reruns(folder: Store) -> Iterator[Store]:
    for name, first in first_entries(folder.parent).items():
        other = folder.parent / name
        if first is None:
            yield from [other] if entry_contents(other, {}) else []  # it has begun just now, or has lost that entry
        elif name != folder.name and _may_inherit(other, first, folder.name):
            yield other


def _may_inherit(folder: Store, first: bytes, parent: str) -> bool:
    try:
        entries = [parse_entry(folder, 1, first)]
        files = (*(named.file for named in named_files(entries)), *_pinned_by(entries))
        return any(file.run == parent for file in files)
    except DamagedError:
        return True  # its whole journal tells, if it has been repaired


def lost_in_starting(folder: Store, entries: Sequence[Entry]) -> list[int]:
    """Of a rerun that has done no work yet, the inherited checkpoints that their own run has pruned meanwhile."""
    if not all(isinstance(entry, Opened | Pruned | Repaired | Broken | Closed) for entry in entries):
        return []
    state = State().apply(entries)
    homes = {each: entry.model[0].run for each, entry in state.trained.items() if each not in state.pruned}
    journals = {run: Journal(folder.parent / run, up_to_damage=True) for run in set(homes.values()) if run}
    pruned = {run: State().apply(journal.entries).pruned for run, journal in journals.items()}
    return [iteration for iteration, run in homes.items() if run and iteration in pruned[run]]


def require_checkpoints(rerun: State, parent: State | None) -> None:
    """Refuse a rerun that would go on from a pruned checkpoint, or have one as its best."""
    if gone := sorted(plan.needed_checkpoints(rerun) & rerun.pruned):
        assert rerun.opened
        assert rerun.opened.parent
        run, iteration = rerun.opened.parent.run, rerun.opened.parent.iteration
        starts = sorted(_starts(parent, rerun.pruned), key=lambda each: abs(each - iteration)) if parent else []
        where = f"from iteration {' or '.join(map(str, sorted(starts[:2])))}" if starts else "from elsewhere"
        name = ", under another --name" if rerun.opened.number else ""
        raise InputError(
            f"This rerun needs the checkpoint of iteration {gone[-1]} of '{run}', which has been pruned. "
            f"Start {where}{name}."
        )


def _starts(parent: State, pruned: set[int]) -> Iterator[int]:
    """The iterations before which best and head were checkpoints that are still there."""
    then = State()
    for entry in parent.numbered.values():
        if isinstance(entry, Evaluated) and entry.split == "eval":
            then.apply([entry])
            if then.finished + 1 >= parent.first_own and not {then.best, then.head} & (pruned | parent.pruned):
                yield from [] if entry.again else [then.finished + 1]
