"""Makes the UI say which run each schedule and each coming tick is for.

It shows neither a schedule's slug nor its parameters, and gives a tick two random words for a name.
"""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas import filters
from prefect.client.schemas.actions import DeploymentUpdate
from prefect.client.schemas.objects import DeploymentSchedule, StateType
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule
from prefect.client.schemas.sorting import FlowRunSort

from ratchet.tasks.optional import optional, with_retries

TICKS_NAMED = 30
_OURS = filters.FlowFilter(name=filters.FlowFilterName(any_=["ratchet", "ratchet-advance", "ratchet-rerun"]))
_HEADING = "#### Scheduled runs"
_LIST = re.compile(rf"\s*{_HEADING}\n(\n- .*)*")


def name_ticks() -> None:
    """The next ones. The server makes them a few at a time, so each tick does this for those after it."""
    coming = filters.FlowRunFilter(
        state=filters.FlowRunFilterState(type=filters.FlowRunFilterStateType(any_=[StateType.SCHEDULED])),
        tags=filters.FlowRunFilterTags(all_=["auto-scheduled"]),
    )
    with _client() as client:
        soonest = FlowRunSort.EXPECTED_START_TIME_ASC
        read = with_retries(client.read_flow_runs)
        for tick in read(flow_filter=_OURS, flow_run_filter=coming, sort=soonest, limit=TICKS_NAMED):
            if (title := _title(tick.parameters)) and title != tick.name:
                with_retries(client.set_flow_run_name)(tick.id, title)


def describe_schedules() -> None:
    """At the end of each deployment's description, the rest of which is the user's."""
    with _client() as client:
        for each in with_retries(client.read_deployments)(flow_filter=_OURS):
            if (description := _description(each)) != (each.description or ""):
                with_retries(client.update_deployment)(each.id, DeploymentUpdate(description=description))
                _make_ticks(client, each)


def show_schedules(deployment: DeploymentResponse) -> None:
    """After they have been changed."""
    describe_schedules()
    with _client() as client:
        _make_ticks(client, deployment)
    name_ticks()


def _make_ticks(client: SyncPrefectClient, deployment: DeploymentResponse) -> None:
    """Any change to a deployment deletes its coming ticks, and the server takes some seconds to make new ones."""
    if not deployment.paused:
        with_retries(client.request)("POST", "/deployments/{id}/schedule", path_params={"id": deployment.id})


def _title(parameters: Mapping[str, Any]) -> str:
    """As the flow will name itself. Empty if only a recipe names the run, or if no run can have that name."""
    is_advance = "run" in parameters and "start" not in parameters
    run = str(parameters.get("run" if is_advance else "name") or "").strip()
    if not re.fullmatch(r"[\w.-]+", run):
        return ""
    iterations = parameters.get("iterations", 1)
    return f"{run} +{iterations}" if is_advance and isinstance(iterations, int) else run


def _description(deployment: DeploymentResponse) -> str:
    lines = [
        f"\n- `{title}`: {_when(each)}"
        for each in deployment.schedules
        if (title := _title(deployment.parameters | each.parameters))
    ]
    own = _LIST.sub("", deployment.description or "")
    return f"{own.rstrip()}\n\n{_HEADING}\n{''.join(sorted(lines))}" if lines else own


def _when(each: DeploymentSchedule) -> str:
    if isinstance(when := each.schedule, CronSchedule):
        return f"at `{' '.join(when.cron.split())}` ({when.timezone or 'UTC'})"
    if not isinstance(when, IntervalSchedule):
        return "by a recurrence rule"
    seconds = when.interval.total_seconds()
    unit, size = next((each for each in [("d", 86400), ("h", 3600), ("m", 60)] if not seconds % each[1]), ("s", 1))
    return f"every {seconds / size:g}{unit}"


@contextmanager
def _client() -> Iterator[SyncPrefectClient]:
    with optional(logging.DEBUG), get_client(sync_client=True) as client:
        yield client
