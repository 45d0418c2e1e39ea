"""What `ratchet train` keeps beside its output until that is written, so that a stopped command resumes."""

import logging
import shutil
import signal
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel, ValidationError

from ratchet import progress
from ratchet.errors import DamagedError
from ratchet.files.write import drafting
from ratchet.offline.shard_cache import ShardCache
from ratchet.records import Row
from ratchet.store.entries import File
from ratchet.store.location import open_store

if TYPE_CHECKING:
    from ratchet.roles.trainer import Trainer

log = logging.getLogger(__name__)


class _Record(BaseModel):
    clock: datetime
    """What the chat template takes for the present, so that a resume on another day trains on the same tokens."""
    steps: list[Row] = []
    state: list[File] = []


class Snapshots:
    """The log-probs that were measured, and the latest state of the trainer, of the job with this key."""

    def __init__(self, output: Path, key: str) -> None:
        output = output.resolve()
        self._root = output.with_name(f".{output.name}.snapshots")
        self._folder, self._file = self._root / key, self._root / key / "record.json"
        self._store = open_store(str(self._folder))
        try:
            self._record = _Record.model_validate_json(self._file.read_bytes())
        except (OSError, ValidationError):
            shutil.rmtree(self._folder, ignore_errors=True)
            self._record = _Record(clock=datetime.now().astimezone())
            if any(self._root.glob("*/*")):
                log.info("%s was made from other rows, settings or models, so this starts afresh.", self._root)
        self.clock = self._record.clock
        self._measured = ShardCache(self._folder / "logprobs")

    def measure(self, trainer: "Trainer", spans: list[range]) -> None:
        """Give the trainer each span's log-probs. Call it before `restore`, while that has the starting weights."""
        for span in spans:
            if span in self._measured.finished and trainer.recall(span.start, self._measured.read(span)):
                progress.advance(len(span))
                continue
            trainer.recall(span.start, measured := trainer.measure(span, at_start=True))
            self._commit(self._record)
            self._measured.commit((span, measured))

    def restore(self, trainer: "Trainer") -> list[Row]:
        """The steps that the trainer then has behind it."""
        steps, state = self._record.steps, self._record.state
        try:
            for file in state:
                self._store.check(file)
        except DamagedError as error:
            log.warning("The snapshot at step %d cannot be used, so training starts over: %s", len(steps), error.fault)
            return []
        if state:
            trainer.restore(self._store, state, len(steps))
            log.info("Training resumes from the snapshot at step %d, in %s.", len(steps), self._root)
        return list(steps)

    def save(self, trainer: "Trainer", steps: list[Row]) -> None:
        """The last one stays whole until this one is."""
        prefix = f"state-{uuid.uuid4().hex[:8]}"
        self._commit(_Record(clock=self.clock, steps=steps, state=trainer.save_state(self._store, prefix)))
        for folder in set(self._folder.glob("state-*")) - {self._folder / prefix}:
            shutil.rmtree(folder, ignore_errors=True)

    def remove(self) -> None:
        """With those of attempts that had another key."""
        shutil.rmtree(self._root, ignore_errors=True)

    def _commit(self, record: _Record) -> None:
        with drafting(self._file) as draft:
            draft.write_text(record.model_dump_json())
        self._record = record


@contextmanager
def sigterm_noted() -> Iterator[threading.Event]:
    """Within the block SIGTERM only sets the event, so that the step in progress can be finished and saved."""
    noted = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield noted
        return
    before = signal.signal(signal.SIGTERM, lambda *_: noted.set())
    try:
        yield noted
    finally:
        signal.signal(signal.SIGTERM, before)
