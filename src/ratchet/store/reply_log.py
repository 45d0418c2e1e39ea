"""A teacher's replies, by the hash of what it was asked.

They lie beside the journal and not in it. A reply counts as work only once it is in a shard, but it was paid for when
it arrived, and it answers the same request in any attempt or rerun. A damaged file costs only the asking again.
"""

import gzip
import json
import uuid
import zlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from ratchet.records import Row
from ratchet.store.objects import Store


class ReplyLog:
    def __init__(self, folder: Store, iteration: int, relatives: Sequence[Store] = ()) -> None:
        """It also reads the logs of these runs."""
        self._folder, self._prefix = folder, f"replies/{iteration:04d}"
        self._loose: deque[tuple[str, str]] = deque()
        self.replies: dict[str, Row] = {}
        for content in (content for run in (*relatives, folder) for content in self._files(run)):
            with suppress(OSError, EOFError, ValueError, zlib.error):
                self.replies |= json.loads(gzip.decompress(content))

    def add(self, key: str, reply: Row) -> None:
        """In a file of its own. Any thread may call this."""
        self._loose.append((key, self.add_all({key: reply})))

    def add_all(self, replies: Mapping[str, Row]) -> str:
        name = f"{self._prefix}/{uuid.uuid4().hex}.json.gz"
        self._folder.write(name, gzip.compress(json.dumps(replies).encode()))
        self.replies.update(replies)
        return name

    def pack(self) -> None:
        """Join the files that `add` has written."""
        if len(self._loose) > 1:
            loose = dict(self._loose.popleft() for _ in range(len(self._loose)))
            self.add_all({key: self.replies[key] for key in loose})
            self._folder.remove(list(loose.values()))

    def _files(self, run: Store) -> Iterator[bytes]:
        """A file that is gone has been packed by that run's writer, so the folder is listed again."""
        seen, is_whole = set[str](), False
        while not is_whole:
            contents = run.read(names := [name for name in run.sizes(self._prefix) if name not in seen])
            seen.update(names)
            is_whole = None not in contents
            yield from filter(None, contents)
