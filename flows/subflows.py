"""A phase's run as a subflow, so that the UI shows it within its job's flow run."""

import uuid
from collections.abc import Callable
from contextlib import suppress

import httpx
from prefect import flow, tags
from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import State
from prefect.context import FlowRunContext
from prefect.exceptions import Pause
from prefect.runtime import flow_run
from prefect.states import Cancelled

from ratchet.flows.ending import concluded
from ratchet.store.location import open_store


def as_subflow(run: str, store: str, write: Callable[[], None]) -> None:
    """Its parameters only inform. A recipe may hold an endpoint's key by now, and Prefect would store it."""
    if not FlowRunContext.get():
        write()
        return

    def phase(run: str, store: str) -> State[None] | None:
        try:
            write()
        except Pause:  # the job's flow run is the one that is paused, and this one would stay Running
            ended: State[None] = Cancelled(
                name="Interrupted", message="Its job was paused. Resume goes on in a new subflow."
            )
            with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
                client.set_flow_run_state(flow_run.id, ended, force=True)
            raise
        return concluded(open_store(store) / run)

    # After Retry or Resume, Prefect takes a function's first call for the first of the earlier attempt, which may have
    # been another phase's, and may skip it. It tells functions apart by this name.
    phase.__qualname__ = f"phase-{uuid.uuid4().hex}"
    with tags(*set(flow_run.tags) - {"auto-scheduled"}):  # by the tag `ratchet`, a silent one is marked as crashed
        flow(name="ratchet-phase", flow_run_name=run, persist_result=False)(phase)(run, store)
