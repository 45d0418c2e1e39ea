"""What the engines behind HTTP share. Requests are coroutines, because a blocking call cannot be cancelled."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any

import httpx
from cachetools import cached

from ratchet.engines.protocol import Engine, In, Job, Out

LIMITS = httpx.Limits(keepalive_expiry=2)
"""Servers close idle connections after a few seconds, and a request sent just then would be lost."""


@cached({}, condition=threading.Condition())
def _event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="http", daemon=True).start()
    return loop


def spawn(coroutine: Coroutine[Any, Any, Out]) -> Future[Out]:
    """Run it in the background. It must not log: only one thread may write to a worker's parent."""
    return asyncio.run_coroutine_threadsafe(coroutine, _event_loop())


class Connections:
    """A client for each request in flight: httpx's shared pool slows down with the square of its size."""

    def __init__(self, new_client: Callable[[], httpx.AsyncClient]) -> None:
        self._new_client = new_client
        self._idle: list[httpx.AsyncClient] = []

    async def request(self, method: str, url: httpx.URL | str, **options: Any) -> httpx.Response:
        """Cancelling it hangs up, at which a server stops computing."""
        client = self._idle.pop() if self._idle else self._new_client()
        try:
            response = await client.request(method, url, **options)
        except BaseException as error:
            await client.aclose()
            if isinstance(error, OSError):  # httpx lets through the TLS errors of an open connection
                raise httpx.NetworkError(str(error)) from error
            raise
        self._idle.append(client)
        return response


class HttpEngine(Engine[In, Out]):
    def __init__(self) -> None:
        super().__init__()
        self._sent: dict[Future[Out], Job[In, Out]] = {}
        self._arrived: deque[Future[Out]] = deque()

    def _send(self, job: Job[In, Out], coroutine: Coroutine[Any, Any, Out]) -> Future[Out]:
        self._sent[task := spawn(coroutine)] = job
        task.add_done_callback(self._arrive)
        job.add_done_callback(lambda _: task.cancel())
        return task

    def _arrive(self, task: Future[Out]) -> None:
        self._arrived.append(task)
        self.wake()

    def _step(self) -> None:
        if not self._wait_for_news():
            self._while_waiting()
        while self._arrived:
            job = self._sent.pop(task := self._arrived.popleft())
            if not task.cancelled():
                self._receive(job, task.exception() or task.result())

    def _receive(self, job: Job[In, Out], outcome: Out | BaseException) -> None:
        job.finish(outcome)

    def _while_waiting(self) -> None: ...
