"""Registers the flows and blocks on a Prefect server."""

import logging
from contextlib import suppress
from datetime import timedelta
from typing import Any

from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import DeploymentUpdate
from prefect.client.schemas.objects import StateType
from prefect.client.schemas.responses import DeploymentResponse
from prefect.events.actions import ChangeFlowRunState
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture
from prefect.exceptions import ObjectNotFound
from prefect.types.entrypoint import EntrypointType

from ratchet.blocks.endpoint import InferenceEndpoint
from ratchet.blocks.plain import register
from ratchet.blocks.recipe import StoredRecipe
from ratchet.blocks.store import ArtifactStore
from ratchet.errors import InputError, suggest
from ratchet.flows import loop

log = logging.getLogger(__name__)

DEPLOYMENTS: dict[str, Any] = {"run": loop.post_train, "advance": loop.advance, "rerun": loop.rerun}
HEARTBEAT_SECONDS = 30
SILENCE_UNTIL_CRASHED = timedelta(minutes=5)

_WORKER_SETTINGS = {
    "PREFECT_FLOWS_HEARTBEAT_FREQUENCY": str(HEARTBEAT_SECONDS),
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "DO_NOT_TRACK": "1",
}


def deploy(pool: str, store: str | None, folder: str | None = None) -> dict[str, str]:
    """Returns each deployment's default store. Flows run in `folder`, if one is given, and then default to its `runs`.

    Doing it again changes only what these arguments name, and how the flows are called.
    """
    with get_client(sync_client=True) as client:
        pools = [each.name for each in client.read_work_pools()]
    if pool not in pools:
        create = f"Create it with: prefect work-pool create {pool} --type process"
        raise InputError(f"The server has no work pool '{pool}'. {suggest(pool, pools) if pools else create}")
    for block in (ArtifactStore, InferenceEndpoint, StoredRecipe):
        register(block)
    existing = deployed()
    if not existing:  # later, it is the user's to change or delete
        _mark_silent_runs_crashed()
    return dict(_deploy(name, existing.get(name), pool, store, folder) for name in DEPLOYMENTS)


def deployed() -> dict[str, DeploymentResponse]:
    """Those of `DEPLOYMENTS` that the server has."""
    found = {}
    with get_client(sync_client=True) as client:
        for name, flow in DEPLOYMENTS.items():
            with suppress(ObjectNotFound):
                found[name] = client.read_deployment_by_name(f"{flow.name}/{name}")
    return found


def _deploy(
    name: str, old: DeploymentResponse | None, pool: str, store: str | None, folder: str | None
) -> tuple[str, str]:
    # Another pool's job variables may mean nothing to this one.
    variables = old.job_variables if old and old.work_pool_name == pool else {}
    old_store, old_folder = old.parameters.get("store") if old else None, variables.get("working_dir")
    if folder and (not old_store or old_store == f"{old_folder}/runs"):
        store = store or f"{folder}/runs"
    store = store or old_store
    variables = variables | {"env": _WORKER_SETTINGS | (variables.get("env") or {})}
    new = DEPLOYMENTS[name].to_deployment(
        name,
        work_pool_name=pool,
        tags=["ratchet"],
        parameters={"store": store} if store else {},
        job_variables=variables | ({"working_dir": folder} if folder else {}),
        entrypoint_type=EntrypointType.MODULE_PATH,  # so that a worker needs the package, and no checkout
    )
    if old is None:
        new.apply()
        return new.full_name, store or ""

    # `apply` would reset all else that the UI can edit, and delete the schedules.
    update = DeploymentUpdate(
        entrypoint=new.entrypoint,
        version=new.version,
        parameter_openapi_schema=DEPLOYMENTS[name].parameters.model_dump(exclude_unset=True),
        job_variables=new.job_variables,
    )
    if store != old_store:
        update.parameters = old.parameters | new.parameters
    if pool != old.work_pool_name:
        update.work_pool_name, update.work_queue_name = pool, None
    with get_client(sync_client=True) as client:
        client.update_deployment(old.id, update)
    for what, before, now in [("default store", old_store, store), ("working folder", old_folder, folder)]:
        if before and now and before != now:
            log.warning("The %s of %s changes from %s to %s.", what, new.full_name, before, now)
    return new.full_name, store or ""


def _mark_silent_runs_crashed() -> None:
    """A worker reports a flow that dies. If its machine goes too, nothing else would."""
    trigger = EventTrigger(
        match={"prefect.resource.id": "prefect.flow-run.*"},
        match_related={"prefect.resource.id": "prefect.tag.ratchet"},
        after={"prefect.flow-run.heartbeat"},
        expect={"prefect.flow-run.*"},
        for_each={"prefect.resource.id"},
        posture=Posture.Proactive,
        within=SILENCE_UNTIL_CRASHED,
    )
    action = ChangeFlowRunState(
        name=None, force=False, state=StateType.CRASHED, message="Its heartbeat has stopped. The run can be resumed."
    )
    automation = AutomationCore(name="Ratchet: mark silent runs as crashed", trigger=trigger, actions=[action])
    with get_client(sync_client=True) as client:
        if not client.read_automations_by_name(automation.name):
            client.create_automation(automation)
