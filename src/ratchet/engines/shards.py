"""Runs shards of requests on any engine, and gives their results in order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from functools import partial

from ratchet.engines.protocol import Engine, In, Out


def run_shards(
    engine: Engine[In, Out],
    shards: Iterable[Iterable[In]],
    on_result: Callable[[], None] = lambda: None,
    on_success: Callable[[In, Out], None] = lambda *_: None,
) -> Generator[list[Out], None, None]:
    """Each shard's results. Closing the generator cancels what is unfinished.

    It works ahead by the engine's `lookahead`. Without one, a shard has the engine to itself, so that its batches, and
    with them its bits, are the same after a resume. `on_success` can work on a result while its shard is unfinished.
    """
    upcoming = iter(shards)
    window: deque[list[Future[Out]]] = deque()
    unfinished: set[Future[Out]] = set()
    arrived: deque[tuple[In, Out]] = deque()

    def submit_shard() -> bool:
        if (requests := next(upcoming, None)) is None:
            return False
        submitted = [(request, engine.submit(request)) for request in requests]
        window.append([future for _, future in submitted])
        for request, future in submitted:
            unfinished.add(future)
            future.add_done_callback(partial(note, request))
        return True

    def note(request: In, future: Future[Out]) -> None:
        unfinished.remove(future)
        if not future.cancelled():
            on_result()
            if not future.exception():
                arrived.append((request, future.result()))

    def first_is_done() -> bool:
        while len(unfinished) < engine.lookahead and submit_shard():
            pass
        while arrived:  # here, since a future would swallow its callback's error
            on_success(*arrived.popleft())
        return unfinished.isdisjoint(window[0])

    try:
        while window or submit_shard():
            engine.run_until(first_is_done)
            yield [future.result() for future in window.popleft()]
    finally:
        for futures in reversed(window):
            for future in reversed(futures):
                future.cancel()
