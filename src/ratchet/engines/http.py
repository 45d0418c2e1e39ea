"""What the engines behind HTTP share. Requests are coroutines, because a blocking call cannot be cancelled."""

import asyncio
import ssl
import threading
from abc import abstractmethod
from collections import deque
from collections.abc import Coroutine
from concurrent.futures import Future
from functools import cache
from typing import Any

import httpx
from cachetools import cached

from ratchet.engines.protocol import Engine, In, Job, Out


@cached({}, condition=threading.Condition())
def _event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="http", daemon=True).start()
    return loop


def spawn(coroutine: Coroutine[Any, Any, Out]) -> Future[Out]:
    """Run it in the background. It must not log: only one thread may write to a worker's parent."""
    return asyncio.run_coroutine_threadsafe(coroutine, _event_loop())


class HttpClient:
    """It keeps one of httpx's for each request in flight: a shared pool slows down with the square of its size."""

    def __init__(self, url: str, key: str | None, tls: ssl.SSLContext, socket: str | None = None) -> None:
        self._url_of = cache(lambda route: httpx.URL(url + route))
        self._headers = {"User-Agent": "ratchet"} | ({"Authorization": f"Bearer {key}"} if key else {})
        self._tls, self._socket = tls, socket
        self._idle: list[httpx.AsyncClient] = []

    async def request(self, method: str, route: str, body: Any, timeout: httpx.Timeout) -> httpx.Response:
        """Cancelling it hangs up, at which a server stops computing."""
        client = self._idle.pop() if self._idle else self._new_client()
        # Not `client.request`, whose merging of URLs, headers and cookies is slow.
        url, limits = self._url_of(route), {"timeout": timeout.as_dict()}
        try:
            response = await client.send(
                httpx.Request(method, url, json=body, headers=self._headers, extensions=limits)
            )
        except BaseException as error:
            await client.aclose()
            if isinstance(error, OSError):  # httpx lets through the TLS errors of an open connection
                raise httpx.NetworkError(str(error)) from error
            raise
        if response.status_code == 500:  # uvicorn then hangs up without saying so, and the next request would fail
            await client.aclose()
        else:
            self._idle.append(client)
        return response

    def _new_client(self) -> httpx.AsyncClient:
        # Servers close idle connections after a few seconds, and a request sent just then would be lost.
        limits = httpx.Limits(keepalive_expiry=2)
        local = httpx.AsyncHTTPTransport(uds=self._socket, verify=self._tls, limits=limits) if self._socket else None
        return httpx.AsyncClient(verify=self._tls, limits=limits, transport=local)


class HttpEngine(Engine[In, Out]):
    def __init__(self) -> None:
        super().__init__()
        self._sent: dict[Future[Out], Job[In, Out]] = {}
        self._arrived: deque[Future[Out]] = deque()

    @abstractmethod
    def _send(self, request: In) -> Future[Out]:
        """`spawn` the coroutine that answers it."""

    def _start(self, jobs: list[Job[In, Out]]) -> None:
        for job in jobs:
            self._sent[task := self._send(job.request)] = job
            task.add_done_callback(self._arrive)
            job.add_done_callback(lambda _, task=task: task.cancel())  # type: ignore[misc]

    def _arrive(self, task: Future[Out]) -> None:
        self._arrived.append(task)
        self.wake()

    def _step(self) -> None:
        self._wait_for_news()
        while self._arrived:
            job = self._sent.pop(task := self._arrived.popleft())
            if not task.cancelled():
                self._receive(job, task.exception() or task.result())

    def _receive(self, job: Job[In, Out], outcome: Out | BaseException) -> None:
        job.finish(outcome)
