"""A run's append-only journal. Creating the next entry is the one act that commits anything."""

import json
import re

from pydantic import TypeAdapter

from ratchet.errors import InputError, RatchetError, first_line, suggest
from ratchet.store.entries import FORMAT, RUN_NAME, Entry
from ratchet.store.objects import Store

_ENTRY: TypeAdapter[Entry] = TypeAdapter(Entry)


class TakenOver(RatchetError):
    """Another writer has appended to the journal, so this one never can again."""


def run_folder(store: Store, name: str) -> Store:
    require_run_name(name)
    return store / name


def require_run_name(name: str) -> None:
    if not re.fullmatch(RUN_NAME, name):
        raise InputError(f"'{name}' cannot name a run. Give a --name of up to 128 letters, digits, '.', '_' and '-'.")


class Journal:
    def __init__(self, folder: Store) -> None:
        self.folder = folder
        numbers = [int(name[:-5]) for name in folder.names("journal") if re.fullmatch(r"\d+\.json", name)]
        keys = [_key(number) for number in range(1, max(numbers, default=0) + 1)]
        self.entries = [self._parse(key, content) for key, content in zip(keys, folder.read(keys), strict=True)]

    def append(self, entry: Entry, writer_id: str) -> None:
        """Commit an entry. `entries` may gain more than one, if an earlier append went through unconfirmed."""
        while True:
            entry.number, entry.writer_id = len(self.entries) + 1, writer_id
            key = _key(entry.number)
            if self.folder.create(key, entry.model_dump_json(indent=1).encode()):
                self.entries.append(entry)
                return
            self._adopt(key, writer_id)

    def catch_up(self, writer_id: str) -> None:
        """Learn whether an append that raised an error was committed all the same."""
        key = _key(len(self.entries) + 1)
        if self.folder.read([key]) != [None]:
            self._adopt(key, writer_id)

    def _adopt(self, key: str, writer_id: str) -> None:
        entry = self._parse(key, *self.folder.read([key]))
        if entry.writer_id != writer_id:
            raise TakenOver(f"Another process has taken over {self.folder.url}, so this one stops. Nothing is lost.")
        self.entries.append(entry)

    def _parse(self, key: str, content: bytes | None) -> Entry:
        if content is None:
            raise RatchetError(f"The journal entry {self.folder.locate(key)} is missing. Restore it from a copy.")
        try:
            fields = json.loads(content)
            if isinstance(fields, dict) and fields.get("format", FORMAT) > FORMAT:
                raise InputError(
                    f"{self.folder.url} is in format {fields['format']}, and this Ratchet reads up to {FORMAT}. "
                    "Upgrade Ratchet."
                )
            return _ENTRY.validate_python(fields)
        except (ValueError, TypeError) as error:
            raise RatchetError(
                f"The journal entry {self.folder.locate(key)} is damaged ({first_line(error)}). Restore it from a copy."
            ) from error


def existing_journal(store: Store, name: str) -> Journal:
    journal = Journal(run_folder(store, name))
    if not journal.entries:
        names = run_names(store)
        hint = suggest(name, names) if names else "It holds no runs; is --store right?"
        raise InputError(f"There is no run '{name}' in {store.url}. {hint}")
    return journal


def run_names(store: Store) -> list[str]:
    names = store.names()
    firsts = store.read([f"{name}/{_key(1)}" for name in names])
    return [name for name, first in zip(names, firsts, strict=True) if first]


def _key(number: int) -> str:
    return f"journal/{number:06d}.json"
