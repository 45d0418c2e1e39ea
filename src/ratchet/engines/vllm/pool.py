"""Spreads requests over vLLM servers, and after a failure mends the servers and sends again what is missing."""

import asyncio
import logging
import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import tenacity

from ratchet import progress
from ratchet.engines.http import HttpEngine, spawn
from ratchet.engines.protocol import In, Job, Out
from ratchet.engines.vllm.server import Server, ServerFault
from ratchet.errors import RatchetError
from ratchet.models.locate import ModelFolder
from ratchet.open_files import connections_that_fit

log = logging.getLogger(__name__)

ATTEMPTS = 5


class _NotSent(Exception):
    """Another request has failed, and the servers are not yet mended."""


class ServerPool(HttpEngine[In, Out]):
    """No request is retried by itself: a server that has restarted meanwhile would answer from the wrong weights."""

    def __init__(self, servers: Sequence[Server], concurrency_setting: str) -> None:
        super().__init__()
        self._servers = servers
        concurrency = connections_that_fit(servers[0].settings.concurrency, concurrency_setting, len(servers))
        self.lookahead = 2 * concurrency * len(servers)  # so that they stay full while a shard is being stored
        self._slots = {server: asyncio.Semaphore(concurrency) for server in servers}
        self._concurrency, self._queue, self._one_ended = concurrency, asyncio.Lock(), asyncio.Event()
        self._loads = Counter[Server]()
        """Only the event loop's thread uses it."""
        self._in_flight: set[Future[Out]] = set()
        self._fault: ServerFault | None = None
        self._missing: list[Job[In, Out]] = []
        self._token_counts: list[float | None] = []

    def load(self, weights: ModelFolder) -> None:
        super().load(weights)
        self._on_all(lambda server: server.load(weights))

    def park(self) -> None:
        super().park()
        self._at_once(lambda server: server.park())

    def unpark(self) -> None:
        self._on_all(lambda server: server.unpark())

    def close(self) -> None:
        super().close()
        self._at_once(lambda server: server.close())

    @abstractmethod
    async def _ask(self, server: Server, request: In) -> Out: ...

    def _choose_server(self, request: In) -> Server:
        return min(self._servers, key=lambda server: self._loads[server])

    def _send(self, request: In) -> Future[Out]:
        self._in_flight.add(task := spawn(self._place(request)))
        task.add_done_callback(self._in_flight.discard)
        return task

    async def _place(self, request: In) -> Out:
        """All wait in one queue, and get a server only when one has room. So none is stuck behind long answers."""
        async with self._queue:
            # A group stays on one server and may overfill it, so the total does not tell whether another has room.
            while all(self._loads[each] >= self._concurrency for each in self._servers):
                self._one_ended.clear()
                await self._one_ended.wait()
            self._loads[server := self._choose_server(request)] += 1
        try:
            return await self._attempt(server, request)
        finally:
            self._loads[server] -= 1
            self._one_ended.set()

    async def _attempt(self, server: Server, request: In) -> Out:
        async with self._slots[server]:
            if self._fault:
                raise _NotSent
            try:
                return await self._ask(server, request)
            except ServerFault as fault:
                self._fault = fault
                raise

    def _receive(self, job: Job[In, Out], outcome: Out | BaseException) -> None:
        if isinstance(outcome, ServerFault | _NotSent):
            job.failures += isinstance(outcome, ServerFault)
            self._missing.append(job)
        else:
            job.finish(outcome)

    def _step(self) -> None:
        super()._step()
        if (fault := self._fault) and not self._sent:
            missing = [job for job in self._missing if not job.cancelled()]
            self._fault, self._missing = None, []
            if (failures := max((job.failures for job in missing), default=0)) >= ATTEMPTS:
                raise RatchetError(f"{fault} It has failed {ATTEMPTS} times on one answer.")
            log.warning("%s Asking again for %d answers.", fault, len(missing))
            time.sleep(2 ** (failures - 1))
            self._on_all(lambda server: server.recover())
            super()._start(missing)

    def _wait_for_news(self) -> bool:
        """Long answers arrive late, so meanwhile the servers' counters are the sign of progress."""
        if super()._wait_for_news():
            return True
        before, self._token_counts = self._token_counts, [server.tokens_so_far() for server in self._servers]
        if any(None not in pair and pair[0] != pair[1] for pair in zip(before, self._token_counts, strict=False)):
            progress.pulse()
        return False

    def _on_all(self, call: Callable[[Server], None]) -> None:
        self._at_once(lambda server: with_retries(server, call))

    def _at_once(self, call: Callable[[Server], None]) -> None:
        """Starting, loading, checksums and falling asleep each take a large model long."""
        with ThreadPoolExecutor(len(self._servers)) as threads:
            for future in [threads.submit(call, server) for server in self._servers]:
                future.result()


def with_retries(server: Server, call: Callable[[Server], Out]) -> Out:
    """Make a call, and again after mending the server if it fails."""
    for attempt in tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(ServerFault),
        stop=tenacity.stop_after_attempt(ATTEMPTS),
        wait=tenacity.wait_exponential(),
        reraise=True,
    ):
        with attempt:
            if attempt.retry_state.attempt_number > 1:
                server.recover()
            result = call(server)
    return result
