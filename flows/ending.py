"""How a flow run ends in the UI: with its outcome or its error as its last message."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec

from prefect.client.schemas.objects import State
from prefect.context import FlowRunContext
from prefect.logging import get_run_logger
from prefect.runtime import flow_run
from prefect.states import Completed, Failed

from ratchet.blocks.deployed import is_deployed
from ratchet.errors import RatchetError
from ratchet.flows.ticks import name_ticks
from ratchet.report.outcome import outcome
from ratchet.report.run import open_run
from ratchet.store.objects import Store
from ratchet.tasks.log import tell
from ratchet.tasks.wording import as_started

Arguments = ParamSpec("Arguments")


def concluded(folder: Store) -> State[None] | None:
    if not FlowRunContext.get():
        return None
    try:
        message = outcome(open_run(folder.name, folder.parent.url).status())
    except RatchetError as error:  # the work is done all the same
        message = f"The work is stored, but its outcome cannot be read now. {as_started(str(error))}"
    get_run_logger().info("%s", message)  # not on the terminal, where the command prints more
    return Completed(message=message)


def failing_plainly(flow: Callable[Arguments, State[None] | None]) -> Callable[Arguments, State[None] | None]:
    """A deployment's flow run fails with our message alone, and a tick names those after it.

    A caller in Python gets the exception.
    """

    @wraps(flow)
    def run(*arguments: Arguments.args, **named: Arguments.kwargs) -> State[None] | None:
        if "auto-scheduled" in flow_run.tags:
            name_ticks()
        try:
            return flow(*arguments, **named)
        except RatchetError as error:
            if not is_deployed():
                raise
            tell(error)
            return Failed(message=as_started(str(error)), data=error)

    return run
