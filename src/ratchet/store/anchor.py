"""Keeps a writer from making a folder anew that was moved, deleted or unmounted under it."""

from dataclasses import dataclass

from ratchet.errors import DamagedError

BYTES_COMPARED = 256
"""Of a journal entry, enough for its checksum or its writer's id."""


@dataclass
class Anchor:
    """What must still be there for anything to be written. A run's folder shares it with all that lies below."""

    folder: str = ""
    key: str = ""
    """Of an object in that folder that never changes, and that begins with `start`."""
    start: bytes = b""


class FolderGone(DamagedError):
    """Its argument is the folder."""

    @property
    def fault(self) -> str:
        return f"{self.args[0]} was moved, deleted or unmounted while it was in use."

    def __str__(self) -> str:
        return f"{self.fault} Put it back, or give its new place with --store, and run the same command again."
