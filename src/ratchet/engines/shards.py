"""Runs shards of requests on any engine, and gives their results in order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future

from ratchet.engines.protocol import Engine, In, Out


def run_shards(
    engine: Engine[In, Out], shards: Iterable[Iterable[In]], on_result: Callable[[], None] = lambda: None
) -> Generator[list[Out], None, None]:
    """Each shard's results. Closing the generator cancels what is unfinished.

    It works ahead by the engine's `lookahead`. Without one, a shard has the engine to itself, so that its batches, and
    with them its bits, are the same after a resume.
    """
    upcoming = iter(shards)
    window: deque[list[Future[Out]]] = deque()
    unfinished: set[Future[Out]] = set()

    def submit_shard() -> bool:
        if (requests := next(upcoming, None)) is None:
            return False
        window.append([engine.submit(request) for request in requests])
        for future in window[-1]:
            unfinished.add(future)
            future.add_done_callback(note)
        return True

    def note(future: Future[Out]) -> None:
        unfinished.remove(future)
        if not future.cancelled():
            on_result()

    def first_is_done() -> bool:
        while len(unfinished) < engine.lookahead and submit_shard():
            pass
        return unfinished.isdisjoint(window[0])

    try:
        while window or submit_shard():
            engine.run_until(first_is_done)
            yield [future.result() for future in window.popleft()]
    finally:
        for futures in reversed(window):
            for future in reversed(futures):
                future.cancel()
