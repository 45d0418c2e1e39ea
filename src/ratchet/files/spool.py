"""A list that lives on disk, for more rows than memory should hold."""

import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Spool(Generic[Item]):
    """Costs eight bytes of memory an item. Its file has no name, so nothing else can write what is unpickled here."""

    def __init__(self, items: Iterable[Item] = ()) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array("q", [0])
        for item in items:
            self.append(item)

    def append(self, item: Item) -> None:
        self._offsets.append(self._offsets[-1] + self._file.write(pickle.dumps(item)))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Item:
        self._file.flush()
        start, stop = self._offsets[index], self._offsets[index + 1]
        return pickle.loads(os.pread(self._file.fileno(), stop - start, start))

    def __iter__(self) -> Iterator[Item]:
        return (self[index] for index in range(len(self)))
