"""Whose turn it is on a GPU that several roles share."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from ratchet.recipe.hardware import Role
from ratchet.runtime.gpus import GpuAssignment
from ratchet.runtime.reward_worker import RewardWorker
from ratchet.workers.handle import Handle


class GpuTurns:
    def __init__(self, gpus: GpuAssignment) -> None:
        self._gpus = gpus
        self._on_gpu: dict[Role, Handle[Any]] = {}
        self._scorers: set[RewardWorker] = set()
        self._changing: Future[None] | None = None

    def take(self, role: Role, worker: Handle[Any]) -> None:
        """Clear the role's GPUs of the others, then bring the worker back onto them."""
        self._finish_changing()
        self._take(role, worker)

    def take_soon(self, role: Role, worker: Handle[Any]) -> None:
        """In the background. The next call here waits for that, and raises its error."""
        self._finish_changing()
        self._changing = worker.submit(lambda _: self._take(role, worker))

    def is_on_gpu(self, role: Role, worker: Handle[Any]) -> bool:
        self._finish_changing()
        return self._on_gpu.get(role) is worker

    def take_for_scorers(self, scorers: Sequence[RewardWorker]) -> None:
        """They come back by themselves, when they are next asked."""
        self._finish_changing()
        self._clear("scorer")
        self._scorers.update(scorers)

    def _finish_changing(self) -> None:
        if changing := self._changing:
            try:
                changing.result()
            finally:
                self._changing = None if changing.done() else changing  # SIGTERM may have ended the wait

    def _take(self, role: Role, worker: Handle[Any]) -> None:
        self._clear(role)
        if self._on_gpu.get(role) is not worker:
            worker.remote.unpark()
            self._on_gpu[role] = worker

    def _clear(self, role: Role) -> None:
        for other in [other for other in list(self._on_gpu) if self._gpus.overlap(role, other)]:
            if (worker := self._on_gpu.pop(other)).alive:
                worker.remote.park()
        while self._scorers and self._gpus.overlap(role, "scorer"):
            self._scorers.pop().park()
