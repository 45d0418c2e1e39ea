"""A run's schedules on a Prefect server, wherever they were made."""

import logging
import re
from datetime import timedelta
from typing import Any

from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.filters import FlowFilter, FlowFilterName
from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule
from pydantic import ValidationError

from ratchet.blocks.recipe import resolve_recipe
from ratchet.errors import InputError
from ratchet.flows import form
from ratchet.flows.deployments import DEPLOYMENTS, deployed
from ratchet.flows.ticks import show_schedules

log = logging.getLogger(__name__)


def schedule(run: str, when: CronSchedule | IntervalSchedule | None, parameters: dict[str, Any]) -> None:
    """Replace all of a run's schedules with one that advances it. With no `when`, only remove them."""
    if not (advance := deployed().get("advance")):
        raise InputError("The server has no Ratchet deployments. Run `ratchet up` or `ratchet deploy`.")
    # A tick shows its schedule's slug. Earlier versions spelt out hyphens too.
    slug, old_slug = (re.sub(each, lambda match: f"-{ord(match[0]):x}-", run) for each in (r"[^a-z0-9-]", r"[^a-z0-9]"))
    with get_client(sync_client=True) as client:
        old = [
            (deployment, each)
            for kind, flow in DEPLOYMENTS.items()  # and the copies that were made of them
            for deployment in client.read_deployments(flow_filter=FlowFilter(name=FlowFilterName(any_=[flow.name])))
            for each in deployment.schedules
            if _writes(run, kind, given := deployment.parameters | each.parameters)
            and (each.slug in (slug, old_slug) or _is_in(parameters.get("store"), given))
        ]
        if not (when or old):
            raise InputError(f"The run '{run}' has no schedule.")
        for deployment, each in old:
            client.delete_deployment_schedule(deployment.id, each.id)
            if each.slug not in (slug, old_slug):
                log.info("Removed a schedule that the deployment '%s' had for this run.", deployment.name)
        if when:
            is_taken = any(each.slug == slug for each in client.read_deployment_schedules(advance.id))
            new = DeploymentScheduleCreate(
                schedule=when, active=True, slug=None if is_taken else slug, parameters={"run": run, **parameters}
            )
            client.create_deployment_schedules(advance.id, [new])
    show_schedules(advance)
    if when and advance.paused:
        log.warning("The deployment 'advance' is paused, so there is no tick until it is switched on in the UI.")


def _writes(run: str, kind: str, given: dict[str, Any]) -> bool:
    """By a tick's parameters, since a schedule from the UI has no slug, and ours may have been edited there."""
    name = str(given.get("run" if kind == "advance" else "name") or "").strip()
    if name or kind != "run" or not given.get("recipe"):
        return name == run
    try:
        return resolve_recipe(form.recipe(given["recipe"]), form.overrides(given.get("overrides") or ())).name == run
    except InputError as error:
        log.warning("A schedule of the deployment 'run' stays, since its run's name is not known here. %s", error)
        return False


def _is_in(store: str | None, given: dict[str, Any]) -> bool:
    return not store or str(given.get("store") or store).strip().rstrip("/") == store.rstrip("/")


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
