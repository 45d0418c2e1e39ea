"""Uploads a rank's share of the resume state from host memory, on a thread, while the run goes on."""

import tempfile
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import save_file

from ratchet import progress
from ratchet.store.entries import File
from ratchet.store.objects import Store
from ratchet.store.receipts import write_receipt
from ratchet.train.ranks import Ranks


class StateUpload:
    """Scratch holds one part at a time. Parts wait in memory, up to `room` bytes of them."""

    def __init__(self, store: Store, prefix: str, scratch: Path, room: int) -> None:
        self._store, self._prefix, self._scratch, self._room = store, prefix, scratch, room
        self._thread = ThreadPoolExecutor(1, "upload")
        self._waiting: deque[tuple[Future[None], int]] = deque()
        self._files: list[File] = []
        self._has_failed = False

    def add(self, name: str, tensors: dict[str, torch.Tensor]) -> None:
        """Takes the tensors over. Blocks while those that wait are more than there is room for."""
        self._submit(lambda: self._upload(name, tensors), sum(each.nbytes for each in tensors.values()))
        while self._waiting and sum(size for _, size in self._waiting) > self._room:
            self._wait_for_oldest()

    def add_receipt(self, ranks: Ranks) -> None:
        self._submit(lambda: write_receipt(self._store, self._prefix, ranks.rank, ranks.size, self._files), 0)

    def finish(self) -> list[File]:
        """This rank's files. Raises the error of any part."""
        while self._waiting:
            self._wait_for_oldest()
        self._thread.shutdown()
        return self._files

    def _submit(self, work: Callable[[], None], size: int) -> None:
        def unless_failed() -> None:
            if not self._has_failed:  # a receipt must never leave a part out
                self._has_failed = True
                work()
                self._has_failed = False

        self._waiting.append((self._thread.submit(unless_failed), size))

    def _wait_for_oldest(self) -> None:
        future, _ = self._waiting.popleft()
        future.result()
        progress.pulse()

    def _upload(self, name: str, tensors: dict[str, torch.Tensor]) -> None:
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            save_file(tensors, Path(folder, name))
            tensors.clear()
            self._files += self._store.upload_folder(Path(folder), self._prefix)
