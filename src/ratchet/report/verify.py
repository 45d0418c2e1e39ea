"""Checks every byte of a stored run against its journal, and says what rests on whatever fails."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from ratchet.errors import DamagedError, RatchetError, TransientError, first_line
from ratchet.history.damage import failing
from ratchet.history.pins import lost_in_starting, pins
from ratchet.history.references import files_of
from ratchet.report.text import iterations, spans
from ratchet.store.contents import Named, locate, named_files, with_inherited
from ratchet.store.entries import Broken, Entry, Evaluated, Opened, Shard, Trained
from ratchet.store.journal import (
    LENGTH_KEY,
    NewerFormat,
    NoSuchRun,
    entry_contents,
    entry_key,
    known_length,
    no_such_run,
    parse_entries,
    run_folder,
)
from ratchet.store.objects import Store
from ratchet.store.packs import read_packs
from ratchet.store.seal import is_intact

_NOTHING = ["nothing. A repair writes it again"]
_CONTENTS = {"model": "model", "resume_state": "resume state", "steps_file": "training steps", "files": "image"}


@dataclass
class Fault:
    path: str
    problem: str
    holds: str
    needed_by: list[str]
    checkpoints: list[int] = field(default_factory=list)
    """The iterations whose checkpoints were made from it, or that it is part of."""
    reruns: list[str] = field(default_factory=list)
    """The other runs that inherit it."""
    named_run: str | None = None
    """The run that holds it, if this one only names that with `run:`."""


@dataclass
class Verification:
    run: str
    entries: int = 0
    entries_without_checksum: int = 0
    files: int = 0
    bytes: int = 0
    faults: list[Fault] = field(default_factory=list)


def verify(store: Store, name: str) -> Verification:
    folder, result = run_folder(store, name), Verification(name)
    entries = _check_journal(folder, result)
    if not (entries or result.faults):
        raise no_such_run(store, name)
    kept = [named for named in named_files(entries) if not named.is_deleted]
    if failed := _check_files(folder, kept, result):
        _add_faults(folder, failed, result)
    _check_references(folder, entries, result)
    return result


def _add_faults(folder: Store, failed: Sequence[tuple[Named, str]], result: Verification) -> None:
    # A writer or a prune may have deleted a file meanwhile, and will have said so first.
    entries = _check_journal(folder, Verification(result.run))
    deleted = {(named.file.run, named.file.key) for named in named_files(entries) if named.is_deleted}
    lost, pinned, descendants = list[int](), dict[str, list[str]](), _Descendants(entries)
    with suppress(RatchetError):  # damage can hide these too
        lost = [] if result.faults else lost_in_starting(folder, entries)
        pinned = pins(folder)
    for named, problem in failed:
        is_lost = named.field == "model" and isinstance(named.entry, Trained) and named.entry.iteration in lost
        if not (is_lost or (named.file.run, named.file.key) in deleted):
            reruns = [] if named.file.run else pinned.get(named.file.key, [])
            result.faults.append(
                Fault(locate(folder, named.file), problem, _holds(named), *descendants.of(named), reruns)
            )


def _check_references(folder: Store, entries: Sequence[Entry], result: Verification) -> None:
    if not (opened := next((entry for entry in reversed(entries) if isinstance(entry, Opened)), None)):
        return
    needed_by = ["resumes and reruns"]
    for reference in opened.references:
        holds = f"the {reference.use} that {reference.location} stands for"
        try:
            files = [Named(opened, "references", file, False) for file in files_of(reference, folder.parent)]
        except RatchetError as error:
            path = folder.parent.locate(reference.run)
            problem = str(error) if isinstance(error, NoSuchRun) else _problem(path, error)
            result.faults.append(Fault(path, problem, holds, needed_by, named_run=reference.run))
            continue
        for named, problem in _check_files(folder, files, result):
            result.faults.append(Fault(locate(folder, named.file), problem, holds, needed_by, named_run=named.file.run))


def _check_journal(folder: Store, result: Verification) -> list[Entry]:
    """The entries that can be read, each from its own object."""
    length = 0
    try:
        length = known_length(folder)
    except RatchetError as error:
        path = folder.locate(LENGTH_KEY)
        result.faults.append(Fault(path, _problem(path, error), "the journal's length", _NOTHING))
    try:
        packs = read_packs(folder)
    except RatchetError as error:
        packs, path = {}, folder.locate("packs")
        result.faults.append(Fault(path, _problem(path, error), "copies of journal entries", _NOTHING))
    for key, pack in packs.items():
        length = max([length, *(pack or ())])
        if pack is None:
            path = folder.locate(key)
            result.faults.append(Fault(path, f"{path} is damaged.", "copies of journal entries", _NOTHING))

    contents = _read_entries(folder)
    result.entries, entries = max([length, *contents]), []
    readable = {number: content for number, content in contents.items() if isinstance(content, bytes)}
    found = dict(sorted((contents | parse_entries(folder, readable)).items()))
    for number, entry in found.items():
        if isinstance(entry, NewerFormat) and not entry.may_be_damage:
            raise entry
        if isinstance(entry, RatchetError):
            path = folder.locate(entry_key(number))
            problem = str(entry) if isinstance(entry, NewerFormat) else _problem(path, entry)
            result.faults.append(_in_journal(folder, [number], problem))
        elif not isinstance(entry, bytes):
            entries.append(entry)
            result.entries_without_checksum += not (isinstance(entry, Broken) or is_intact(readable[number]))
    if missing := [number for number in range(1, result.entries + 1) if number not in found]:
        more = f", as {'are' if missing[2:] else 'is'} {_entries(missing[1:])}" if missing[1:] else ""
        result.faults.append(_in_journal(folder, missing, f"{folder.locate(entry_key(missing[0]))} is missing{more}."))
    return entries


def _read_entries(folder: Store) -> dict[int, bytes | RatchetError]:
    """All at once, which is quick on S3. If that fails, one by one, to tell which cannot be read."""
    found: dict[int, bytes | RatchetError | None] = {}
    try:
        found |= entry_contents(folder, {})
    except TransientError:
        raise
    except RatchetError:
        listed = (re.fullmatch(r"(\d+)\.json", name) for name in folder.names("journal"))
        for number in sorted(int(match[1]) for match in listed if match):
            try:
                [found[number]] = folder.read([entry_key(number)])
            except RatchetError as error:
                found[number] = error
    return {number: content for number, content in found.items() if content is not None}


def _problem(path: str, error: RatchetError) -> str:
    if isinstance(error, TransientError):  # the store is away, and every other file would be waited for as long
        raise error
    if isinstance(error, DamagedError):
        return error.fault
    reason = getattr(error.__cause__, "strerror", None) or first_line(error)
    return f"{path} cannot be read: {reason}."


def _in_journal(folder: Store, numbers: Sequence[int], problem: str) -> Fault:
    needed_by = ["the whole run. Files that are named only there could not be checked"]
    return Fault(folder.locate(entry_key(numbers[0])), problem, f"journal {_entries(numbers)}", needed_by)


def _entries(numbers: Sequence[int]) -> str:
    return f"{'entries' if numbers[1:] else 'entry'} {spans(numbers)}"


def _check_files(folder: Store, files: Sequence[Named], result: Verification) -> list[tuple[Named, str]]:
    result.files += len(files)
    result.bytes += sum(named.file.size for named in files)
    return [(named, _problem(locate(folder, named.file), error)) for named, error in failing(folder, files)]


def _holds(named: Named) -> str:
    entry = named.entry
    table = entry.table if isinstance(entry, Shard) else "log-probs"
    what = _CONTENTS.get(named.field, f"rows dropped from {table}" if named.field == "dropped_file" else table)
    return f"{what} of iteration {getattr(entry, 'iteration', 0)}"


class _Descendants:
    """What was made from each entry, along `inputs`. Sets of iterations are bit masks, as a long run has many."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._checkpoints, self._figures = defaultdict[int, int](int), defaultdict[int, int](int)
        for entry in reversed(list(with_inherited(entries))):
            for masks, kind in ((self._checkpoints, Trained), (self._figures, Evaluated)):
                masks[entry.number] |= 1 << entry.iteration if isinstance(entry, kind) else 0
                for source in getattr(entry, "inputs", ()):
                    masks[source] |= masks[entry.number]

    def of(self, named: Named) -> tuple[list[str], list[int]]:
        """What needs a file, in words, and the checkpoints behind which it is."""
        entry = named.entry
        own = [entry.iteration] if isinstance(entry, Trained) else []
        if named.field == "model":
            return [f"exporting, testing or going on from the checkpoint of {iterations(own)}"], own
        if named.field == "resume_state":
            instead = "A rerun from the next iteration does without it" if own else "Without it, training goes back"
            return [f"resuming. {instead}"], own
        if named.field == "files":
            return ["sampling, training on and showing every prompt with this image"], []
        if named.field != "file":
            return ["the report, and tables that are read from the run"], []
        checkpoints, figures = (_members(masks[entry.number]) for masks in (self._checkpoints, self._figures))
        uses = [f"the lineage of the checkpoints of {iterations(checkpoints)}"] if checkpoints else []
        uses += [f"the held-out figures of {iterations(figures)}"] if figures else []
        return [*uses, "resumes, reruns and reports that read this table"], checkpoints


def _members(mask: int) -> list[int]:
    return [index for index, bit in enumerate(reversed(f"{mask:b}")) if bit == "1"]
