"""A run's schedules on a Prefect server, wherever they were made."""

import logging
import re
from datetime import timedelta
from typing import Any

from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.objects import DeploymentSchedule
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule
from pydantic import ValidationError

from ratchet.blocks.recipe import resolve_recipe
from ratchet.errors import InputError
from ratchet.flows import form
from ratchet.flows.deployments import deployed

log = logging.getLogger(__name__)


def schedule(run: str, when: CronSchedule | IntervalSchedule | None, parameters: dict[str, Any]) -> None:
    """Replace all of a run's schedules with one that advances it. With no `when`, only remove them."""
    deployments = deployed()
    if not (advance := deployments.get("advance")):
        raise InputError("The server has no Ratchet deployments. Run `ratchet up` or `ratchet deploy`.")
    old = [
        (deployment, each)
        for deployment in deployments.values()
        for each in deployment.schedules
        if _belongs_to(run, parameters.get("store"), deployment, each)
    ]
    if not (when or old):
        raise InputError(f"The run '{run}' has no schedule.")
    with get_client(sync_client=True) as client:
        if when:
            taken = {each.slug for each in advance.schedules if (advance, each) not in old}
            slug = None if _slug(run) in taken else _slug(run)
            new = DeploymentScheduleCreate(schedule=when, active=True, slug=slug, parameters={"run": run, **parameters})
            route, body = f"/deployments/{advance.id}/schedules", new.model_dump(mode="json", exclude_unset=True)
            request: Any = client.request
            if same := next(
                (each for _, each in old if slug and each.slug == slug and each in advance.schedules), None
            ):
                request("PATCH", f"{route}/{same.id}", json=body)
                old.remove((advance, same))
            else:
                request("POST", route, json=[body])
        for deployment, each in old:
            client.delete_deployment_schedule(deployment.id, each.id)
    if when and advance.paused:
        log.warning("The deployment 'advance' is paused, so there is no tick until it is switched on in the UI.")


def _slug(run: str) -> str:
    return re.sub(r"[^a-z0-9]", lambda match: f"-{ord(match[0]):x}-", run)


def _belongs_to(run: str, store: str | None, deployment: DeploymentResponse, schedule: DeploymentSchedule) -> bool:
    """By the run that its ticks would write. One from the UI has no slug, and ours may have been edited there."""
    given = deployment.parameters | schedule.parameters
    name = str(given.get("run" if deployment.name == "advance" else "name") or "").strip()
    if schedule.slug == _slug(run) and name in ("", run):
        return True
    if store and str(given.get("store") or store).strip().rstrip("/") != store.rstrip("/"):
        return False
    if not name and deployment.name == "run" and given.get("recipe"):
        try:
            return (
                resolve_recipe(form.recipe(given["recipe"]), form.overrides(given.get("overrides") or ())).name == run
            )
        except InputError as error:
            log.warning("A schedule of the deployment 'run' stays, since its run's name is not known here. %s", error)
    return name == run


def parse_when(cron: str | None, every: str | None, timezone: str) -> CronSchedule | IntervalSchedule:
    interval = re.fullmatch(r"([1-9]\d{0,5}) ?([smhd])", every or "")
    if every and not interval:
        raise InputError(f"--every takes a number and one of s, m, h and d, such as 6h, not '{every}'.")
    try:
        if interval:
            seconds = int(interval[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[interval[2]]
            return IntervalSchedule(interval=timedelta(seconds=seconds), timezone=timezone)
        return CronSchedule(cron=cron or "", timezone=timezone)
    except ValidationError as error:
        if interval or "timezone" in error.errors()[0]["loc"]:
            raise InputError(f"'{timezone}' is not a time zone. Name one such as Europe/Oslo or UTC.") from None
        raise InputError(f"'{cron}' is not a cron schedule. Give five fields, such as '0 2 * * *'.") from None
