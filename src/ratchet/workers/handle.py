"""The caller's side of a worker: typed calls, which block or return a future."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from typing import Any, Generic, TypeVar, cast

Remote = TypeVar("Remote", covariant=True)
Result = TypeVar("Result")


class Handle(Generic[Remote]):
    """`remote` has the type of the object in the worker, so mypy checks each call. Calls run in the order made."""

    def __init__(self) -> None:
        self.remote = cast(Remote, _Proxy(self))
        self.calls = 0
        """How many have been made. Each ends the stream of the one before."""
        self._thread = ThreadPoolExecutor(1, "calls")
        self._own_thread: threading.Thread | None = None
        self._submitted: list[Future[Any]] = []

    @property
    def alive(self) -> bool:
        raise NotImplementedError

    def stop(self) -> None:
        """From any thread. A call that is under way fails."""
        raise NotImplementedError

    def submit(self, calls: Callable[[Remote], Result]) -> Future[Result]:
        """Returns at once, so that another worker can work meanwhile: `submit(lambda sampler: sampler.load(model))`."""
        future = self._thread.submit(copy_context().run, self._on_own_thread, calls)
        self._submitted = [future]
        return future

    def call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        """What a call on `remote` does, once those before it have ended."""
        raise NotImplementedError

    def _on_own_thread(self, calls: Callable[[Remote], Result]) -> Result:
        self._own_thread = threading.current_thread()
        return calls(self.remote)


class _Proxy:
    def __init__(self, handle: Handle[Any]) -> None:
        self._handle = handle

    def __getattr__(self, method: str) -> Any:
        def call(*arguments: Any, **keywords: Any) -> Any:
            if self._handle._submitted and threading.current_thread() is not self._handle._own_thread:
                wait(self._handle._submitted)
            self._handle.calls += 1
            return self._handle.call(method, *arguments, **keywords)

        return call
