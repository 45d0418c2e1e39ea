"""The files that a journal names, and which of them it says are deleted."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ratchet.store.entries import Entry, File, Opened, Pruned, Released, Repaired, StateStored
from ratchet.store.objects import Store


class Named(NamedTuple):
    entry: Entry
    field: str
    file: File
    is_deleted: bool
    """Or given up, so that it may be."""


def with_inherited(entries: Sequence[Entry]) -> Iterator[Entry]:
    """Each comes after those that it was made from."""
    for entry in entries:
        yield entry
        yield from entry.inherited if isinstance(entry, Opened) else ()


def named_files(entries: Sequence[Entry]) -> Iterator[Named]:
    """Also works on a journal with gaps, which a fold into the run's state does not."""
    repairs = [entry for entry in entries if isinstance(entry, Repaired)]
    set_aside = {number for repair in repairs for number in repair.set_aside}
    released = {entry.entry for entry in entries if isinstance(entry, Released)}
    released |= {number for repair in repairs for number in repair.released}
    pruned = {each for entry in entries if isinstance(entry, Opened | Pruned | Repaired) for each in entry.pruned}
    numbered = {entry.number: entry for entry in entries}
    for entry in with_inherited(entries):
        fields = vars(entry)
        if isinstance(entry, StateStored):  # its files are the checkpoint's
            entry = numbered.get(entry.entry, entry)
        deleted = {"resume_state": entry.number in released, "model": getattr(entry, "iteration", None) in pruned}
        for field, value in fields.items():
            for file in value if isinstance(value, list) else [value]:
                if isinstance(file, File):
                    yield Named(entry, field, file, deleted.get(field) or entry.number in set_aside)


def replace_files(entries: Sequence[Entry], remade: Mapping[str, File]) -> None:
    """In place, so that every reader of these entries finds the new files and need not know of repairs."""
    for named in named_files(entries) if remade else ():
        for field, value in remade.get(named.file.key, ()):
            setattr(named.file, field, value)


def locate(folder: Store, file: File) -> str:
    """Where a file that a run's journal names is."""
    return folder.parent.locate(f"{file.run or folder.name}/{file.key}")
