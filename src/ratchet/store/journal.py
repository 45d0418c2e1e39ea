"""A run's append-only journal. Creating the next entry is the one act that commits anything."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import count

from pydantic import BaseModel, TypeAdapter, ValidationError

from ratchet.errors import DamagedError, InputError, RatchetError, suggest
from ratchet.store import packs
from ratchet.store.contents import replace_files
from ratchet.store.entries import (
    FORMAT,
    PRUNER,
    RUN_NAME,
    Broken,
    Closed,
    Entry,
    Evaluated,
    Opened,
    Pruned,
    Repaired,
    Trained,
    Updated,
)
from ratchet.store.jobs import JOB_KEY, read_job
from ratchet.store.objects import Store
from ratchet.store.seal import is_intact, sealed

LENGTH_KEY = "length.json"
_ENTRY: TypeAdapter[Entry] = TypeAdapter(Entry)


class _Versioned(BaseModel):
    format: int = FORMAT


class TakenOver(RatchetError):
    """Another writer has appended to the journal, so this one never can again."""


class NoSuchRun(InputError):
    pass


class NewerFormat(InputError):
    """A later version of Ratchet has written to the run."""

    def __init__(self, message: str, may_be_damage: bool = False) -> None:
        super().__init__(message)
        self.may_be_damage = may_be_damage


def run_folder(store: Store, name: str) -> Store:
    require_run_name(name)
    return store / name


def require_run_name(name: str) -> None:
    if not re.fullmatch(RUN_NAME, name):
        raise InputError(f"'{name}' cannot name a run. Give a --name of up to 128 letters, digits, '.', '_' and '-'.")


class Journal:
    def __init__(self, folder: Store, up_to_damage: bool = False) -> None:
        """With `up_to_damage`, an entry that cannot be read is no error, and `entries` end before it."""
        self.folder = folder
        self.entries: list[Entry] = []
        self._contents: list[bytes] = []
        self._unconfirmed: Entry | None = None
        known = self._from_packs() if folder.is_remote else {}
        self._packed = next(number for number in count() if number + 1 not in known)
        contents = entry_contents(folder, known)
        self.stored = len(contents)
        """How many entries there were when it was read, damaged ones included."""
        self.damage: dict[int, DamagedError] = {}
        for number, entry in parse_entries(folder, contents).items():
            if isinstance(entry, DamagedError) and up_to_damage:
                self.damage[number] = entry
            elif isinstance(entry, RatchetError):
                raise entry
            elif not self.damage:
                self._keep(entry, b"" if isinstance(entry, Broken) else contents[number] or b"")

    def pass_over_broken_end(self) -> bool:
        """For a repair, whose entry must come next. Not if a sound entry follows a damaged one."""
        if len(self.entries) + len(self.damage) < self.stored:
            return False
        for number in self.damage:
            self._keep(Broken(number=number), b"")
        return True

    def differing_from_packs(self) -> dict[int, tuple[bytes | None, bytes]]:
        """The entries whose own objects are damaged, though a pack stands in for them: as stored, and as packed."""
        packed = [each.number for each in self.entries[: self._packed] if not isinstance(each, Broken)]
        found = zip(packed, self.folder.read(list(map(entry_key, packed))), strict=True)
        return {number: (own, copy) for number, own in found if own != (copy := self._contents[number - 1])}

    def append(self, entry: Entry, writer_id: str) -> None:
        """Commit an entry. `entries` may also gain an earlier append that went through unconfirmed, or a prune's."""
        while not self.append_next(entry, writer_id):
            self._adopt(writer_id)

    def append_next(self, entry: Entry, writer_id: str) -> bool:
        """Commit an entry only if the journal has gained none since it was read."""
        entry.number, entry.writer_id = len(self.entries) + 1, writer_id
        content = sealed(entry.model_dump_json(indent=1).encode())
        self._unconfirmed = entry
        is_committed = self.folder.create(entry_key(entry.number), content)
        self._unconfirmed = None
        if is_committed:
            self._add(entry, content)
            with suppress(RatchetError):  # the entry stands without them
                self._write_length_and_packs()
        return is_committed

    def catch_up(self, writer_id: str) -> None:
        """Settle an append that raised an error. It is sent again, because its first request may still arrive."""
        if self._unconfirmed:
            self.append(self._unconfirmed, writer_id)
        while self._adopt(writer_id):
            pass

    def has_grown(self) -> bool:
        return self.folder.read([entry_key(len(self.entries) + 1)]) != [None]

    def refresh(self) -> None:
        """Read the entries that others have appended."""
        while following := self._following():
            self._add(*following)

    def _adopt(self, writer_id: str) -> bool:
        if not (following := self._following()):
            return False
        entry, content = following
        is_bystander = isinstance(entry, Pruned) and entry.writer_id == PRUNER and entry.stops != writer_id
        if entry.writer_id != writer_id and not is_bystander:
            raise TakenOver(f"Another process has taken over {self.folder.url}, so this one stops. Nothing is lost.")
        self._add(entry, content)
        return True

    def _following(self) -> tuple[Entry, bytes] | None:
        number = len(self.entries) + 1
        [content] = self.folder.read([entry_key(number)])
        return None if content is None else (parse_entry(self.folder, number, content), content)

    def _add(self, entry: Entry, content: bytes) -> None:
        if isinstance(entry, Repaired):
            replace_files(self.entries, entry.remade)
        self._keep(entry, content)

    def _keep(self, entry: Entry, content: bytes) -> None:
        if not self.entries:
            self.folder.anchor(entry_key(1), content)
        self.entries.append(entry)
        self._contents.append(content)

    def _from_packs(self) -> dict[int, bytes]:
        """A pack counts only if its last entry is the journal's, which one left by an earlier history fails."""
        whole = [pack for pack in packs.read_packs(self.folder).values() if pack]
        lasts = self.folder.read([entry_key(max(pack)) for pack in whole])
        current = [pack for pack, last in zip(whole, lasts, strict=True) if pack[max(pack)] == last]
        return {number: content for pack in current for number, content in pack.items()}

    def _write_length_and_packs(self) -> None:
        length = len(self.entries)
        if is_repair := isinstance(self.entries[-1], Repaired):
            self._packed = 0  # packs may be damaged too
        if isinstance(self.entries[-1], Updated | Trained | Evaluated | Pruned | Repaired | Closed):
            self.folder.write(LENGTH_KEY, sealed(json.dumps({"entries": length}).encode()))
        if self.folder.is_remote and (is_repair or length - self._packed >= packs.ENTRIES_BETWEEN_PACKINGS):
            packs.write_packs(self.folder, self._contents, self._packed)
            self._packed = length


def entry_key(number: int) -> str:
    return f"journal/{number:06d}.json"


def entry_contents(folder: Store, known: Mapping[int, bytes]) -> dict[int, bytes | None]:
    """By number, from the first to the last that is stored. Those `known` are neither listed nor read."""
    keys = folder.sizes("journal", after=entry_key(max(known)) if known else "")
    listed = [int(match[1]) for key in keys if (match := re.fullmatch(r"journal/(\d+)\.json", key))]
    numbers = range(1, max([0, *known, *listed]) + 1)
    wanted = [number for number in numbers if number not in known]
    read = dict(zip(wanted, folder.read([entry_key(number) for number in wanted]), strict=True))
    return {number: read[number] if number in read else known[number] for number in numbers}


def parse_entries(folder: Store, contents: Mapping[int, bytes | None]) -> dict[int, Entry | RatchetError]:
    """By number, each entry as the repairs after it have left it, or why it cannot be read."""
    found: dict[int, Entry | RatchetError] = {}
    for number, content in contents.items():
        try:
            entry = found[number] = parse_entry(folder, number, content)
        except (DamagedError, NewerFormat) as error:
            found[number] = error
            continue
        if isinstance(entry, Repaired):
            found |= {each: Broken(number=each, time=entry.time) for each in entry.broken}
            replace_files([each for each in found.values() if not isinstance(each, RatchetError)], entry.remade)
    return found


def parse_entry(folder: Store, number: int, content: bytes | None) -> Entry:
    where = f"The journal entry {folder.locate(entry_key(number))}"
    if content is None:
        raise DamagedError(f"{where} is missing.", folder.name)
    # In format 1 an entry has no checksum, and begins with its number.
    is_sound = is_intact(content) or content.removeprefix(b"{").lstrip().startswith(b'"number"')
    if b'"format"' in content and (stated := _stated_format(content)) > FORMAT:
        doubt = "" if is_sound else f" If no newer one has written there, {entry_key(number)} is damaged."
        raise NewerFormat(
            f"{folder.url} is in format {stated}, and this Ratchet reads up to {FORMAT}. Upgrade Ratchet.{doubt}",
            may_be_damage=not is_sound,
        )
    if not is_sound:
        raise DamagedError(f"{where} is damaged: its checksum is wrong.", folder.name)
    try:
        entry = _ENTRY.validate_json(content)
    except ValidationError as error:
        [problem, *_] = error.errors()
        if problem["type"] == "union_tag_invalid" and is_intact(content):
            raise NewerFormat(f"{where} is of a kind that this Ratchet does not know. Upgrade Ratchet.") from None
        raise DamagedError(f"{where} is damaged: {problem['msg']}.", folder.name) from error
    if entry.number != number:
        raise DamagedError(f"{where} is damaged: it holds entry {entry.number}.", folder.name)
    return entry


def _stated_format(content: bytes) -> int:
    """Asked before all else, since a later format may change all else."""
    with suppress(ValidationError):
        return _Versioned.model_validate_json(content).format
    return FORMAT


def known_length(folder: Store) -> int:
    """How many entries the journal has at least had. Ask before reading them, since a writer may add more."""
    [content] = folder.read([LENGTH_KEY])
    if content is not None and not is_intact(content):
        raise DamagedError(f"{folder.locate(LENGTH_KEY)} is damaged: its checksum is wrong.", folder.name)
    return json.loads(content)["entries"] if content else 0


def existing_journal(store: Store, name: str, up_to_damage: bool = False) -> Journal:
    journal = Journal(run_folder(store, name), up_to_damage)
    if not any(isinstance(entry, Opened) for entry in journal.entries):
        if not journal.stored and known_length(journal.folder):
            raise DamagedError(f"The journal of {journal.folder.url} is missing.", name)
        raise next(iter(journal.damage.values()), None) or no_such_run(store, name)
    return journal


def no_such_run(store: Store, name: str) -> InputError:
    if job := read_job(store / name):
        return InputError(f"'{name}' is a job with phases. Name one of its runs: {', '.join(job.runs.values())}.")
    names = [each for each in (*run_names(store), *job_names(store)) if each != name]
    hint = suggest(name, names) if names else "It holds no runs; is --store right?"
    return NoSuchRun(f"There is no run '{name}' in {store.url}. {hint}")


def require_no_job(folder: Store) -> None:
    if read_job(folder):
        raise InputError(f"'{folder.name}' is a job with phases, and this is a run without any. Give another --name.")


def job_names(store: Store) -> list[str]:
    names = [name for name in store.names() if re.fullmatch(RUN_NAME, name)]
    return [name for name, job in zip(names, store.read([f"{name}/{JOB_KEY}" for name in names]), strict=True) if job]


def run_names(store: Store) -> list[str]:
    """With those that have lost their first entry."""
    firsts = first_entries(store)
    return [name for name, first in firsts.items() if first is not None or store.read([f"{name}/{LENGTH_KEY}"])[0]]


def first_entries(store: Store) -> dict[str, bytes | None]:
    """By name, for everything in the store that could be a run."""
    names = [name for name in store.names() if re.fullmatch(RUN_NAME, name)]
    return dict(zip(names, store.read([f"{name}/{entry_key(1)}" for name in names]), strict=True))
