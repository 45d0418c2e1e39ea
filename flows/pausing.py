"""Pause and Resume in the UI. Prefect ends a paused flow's process after its task, and Resume starts another."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import copy_context
from typing import TypeVar

import httpx
from prefect.client.orchestration import SyncPrefectClient
from prefect.context import FlowRunContext
from prefect.exceptions import ObjectNotFound
from prefect.states import Suspended

from ratchet.blocks.deployed import is_deployed
from ratchet.history.state import State
from ratchet.loop.driver import Busy, require_no_writer
from ratchet.store.entries import Entry
from ratchet.store.journal import Journal, TakenOver
from ratchet.store.objects import Store

log = logging.getLogger(__name__)
Result = TypeVar("Result")

SECONDS_BETWEEN_LOOKS = 2  # the UI's shortest timeout is 5 s
STOPPING = "The run stops when its stage ends. It then waits for Resume, whatever timeout was given."
STOPPED = "The run has stopped. It waits for Resume, whatever timeout was given."


def pausable(folder: Store, write: Callable[[bool], Result]) -> Result:
    """Call `write`, with whether this follows a pause. The paused process may still be writing `folder`, if so."""
    context = FlowRunContext.get()
    if not (context and is_deployed()):  # the UI offers no Pause
        return write(False)
    with _pause_kept(context):
        if not _is_resumed(context):
            return write(False)
        log.info("Resuming after a pause, as soon as no other process is writing the run.")
        while True:
            with suppress(Busy, TakenOver):
                journal = Journal(folder)
                require_no_writer(journal, State().apply(journal.entries))
                return write(True)
            context.flow_run_suspension_request.raise_if_requested()
            time.sleep(SECONDS_BETWEEN_LOOKS)


def iterations_before_pause(entries: Sequence[Entry]) -> int:
    """Those finished since this flow run first started."""
    context = FlowRunContext.get()
    assert context and context.flow_run and context.flow_run.start_time
    earlier = sum(entry.time < context.flow_run.start_time for entry in entries)
    return max(State().apply(entries).finished, 0) - max(State().apply(entries[:earlier]).finished, 0)


def _is_resumed(context: FlowRunContext) -> bool:
    """Whether Resume started this process, and not a first start or Retry."""
    assert context.flow_run and isinstance(context.client, SyncPrefectClient)
    states = sorted(context.client.read_flow_run_states(context.flow_run.id), key=lambda state: state.timestamp)
    stops = [state for state in states if state.is_paused() or state.is_final()]
    return bool(stops) and stops[-1].is_paused()


@contextmanager
def _pause_kept(context: FlowRunContext) -> Iterator[None]:
    """The UI always gives a pause a timeout. When that passes, the server fails the flow run, even in mid-stage."""
    ended = threading.Event()

    def watch() -> None:
        while not ended.wait(SECONDS_BETWEEN_LOOKS):
            _restate_pause(context, STOPPING)

    threading.Thread(target=copy_context().run, args=[watch], daemon=True).start()
    try:
        yield
    finally:
        ended.set()
        # It also follows the last heartbeat with an event, without which the flow run would be marked as crashed.
        if context.flow_run_suspension_request.is_requested():
            _restate_pause(context, STOPPED)


def _restate_pause(context: FlowRunContext, message: str) -> None:
    assert context.flow_run and isinstance(context.client, SyncPrefectClient)
    with suppress(httpx.HTTPError, ObjectNotFound):  # a run goes on without its server
        state = context.client.read_flow_run(context.flow_run.id).state
        if state and state.is_paused() and state.message not in (message, STOPPED):
            context.client.set_flow_run_state(context.flow_run.id, Suspended(message=message), force=True)
            log.info("Paused. %s", message)
