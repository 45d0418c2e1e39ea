"""Finished shards, kept beside a stage's output until that is written, so that a stopped command resumes."""

import gzip
import hashlib
import json
import logging
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ratchet.errors import RatchetError
from ratchet.files.write import drafting
from ratchet.history.fingerprints import episode_fingerprints
from ratchet.models.locate import ModelFolder
from ratchet.recipe import Recipe
from ratchet.recipe.base import file_of
from ratchet.recipe.changes import shaping_settings
from ratchet.recipe.rewards import PythonReward
from ratchet.records import Prompt, Row
from ratchet.store.objects import digest

log = logging.getLogger(__name__)


def job_key(recipe: Recipe, models: Mapping[str, ModelFolder], records: Iterable[Prompt], fields: Sequence[str]) -> str:
    """Differs whenever anything does that shapes these fields of the records' results."""
    functions = [reward.function for reward in recipe.score.rewards if isinstance(reward, PythonReward)]
    code = [(name, digest(file)) for name in functions if (file := Path(file_of(name))).is_file()]
    code += [(key, each.digest) for key, each in episode_fingerprints(recipe).items()]
    weights = [model.digest() for model in models.values()]
    # By name too, since two rewards may swap their models.
    names = [reward.local_model for reward in recipe.score.rewards]
    key = hashlib.sha256(repr((fields, shaping_settings(recipe), weights, names, code)).encode())
    for record in records:
        key.update(repr(record).encode())
    return key.hexdigest()[:32]


class ShardCache:
    """One entry for each of a job's records. A shard is a file of JSON, under gzip's checksum."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._spans: dict[int, range] = {}
        for file in folder.glob("[0-9]*-[0-9]*.json.gz"):
            span = range(*map(int, file.name.partition(".")[0].split("-")))
            try:
                self.read(span)
                self._spans[span.start] = span
            except RatchetError as error:
                log.warning("%s Its rows are done again.", error)
                file.unlink(missing_ok=True)

    @property
    def finished(self) -> list[range]:
        spans: list[range] = []
        for start, span in sorted(self._spans.items()):
            if not spans or start >= spans[-1].stop:  # shards overlap only if two commands ran at once
                spans.append(span)
        return spans

    def commit(self, shard: tuple[range, Sequence[Any]]) -> None:
        span, entries = shard
        with drafting(self._file(span)) as draft:
            draft.write_bytes(gzip.compress(json.dumps(entries).encode(), compresslevel=1))
        self._spans[span.start] = span

    def discard(self, is_bad: Callable[[Row], bool]) -> None:
        """Forget every shard that holds such an entry."""
        for span in [span for span in self._spans.values() if any(map(is_bad, self.read(span)))]:
            self._file(self._spans.pop(span.start)).unlink()

    def __iter__(self) -> Iterator[Any]:
        return (entry for span in self.finished for entry in self.read(span))

    def _file(self, span: range) -> Path:
        return self._folder / f"{span.start:09d}-{span.stop:09d}.json.gz"

    def read(self, span: range) -> list[Any]:
        try:
            return json.loads(gzip.decompress(self._file(span).read_bytes()))
        except (OSError, EOFError, ValueError, zlib.error) as error:
            raise RatchetError(f"The shard {self._file(span)} cannot be read: {error}.") from None


@contextmanager
def cache_beside(output: Path, key: str, size: int) -> Iterator[ShardCache]:
    """When the block ends well, the shards go, and so do those of attempts with another key."""
    root = output.with_name(f".{output.name}.shards")
    cache = ShardCache(root / key)
    if done := sum(map(len, cache.finished)):
        log.info("Resuming: %s of %s rows of the input are done, and kept in %s.", f"{done:,}", f"{size:,}", root)
    elif any(root.glob("*/*")):
        log.info("The shards in %s were made from other rows, settings or models, so this starts afresh.", root)
    yield cache
    shutil.rmtree(root, ignore_errors=True)
