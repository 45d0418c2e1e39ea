"""Whether a deployment has started the current flow run."""

from functools import lru_cache

from prefect.runtime import deployment, flow_run


def is_deployed() -> bool:
    """Outside a deployment, Prefect asks its server each time, and waits out all retries if that is down."""
    return _asked_once(flow_run.id)


@lru_cache
def _asked_once(flow_run_id: str | None) -> bool:
    return bool(deployment.id)
