"""The log in Prefect's UI: Ratchet's lines, each error once, and none of Prefect's that only repeat a state."""

import logging
from contextlib import suppress
from weakref import WeakKeyDictionary

from prefect.exceptions import MissingContextError
from prefect.logging import get_run_logger

from ratchet.errors import RatchetError
from ratchet.tasks.wording import as_started

_FLOWS = ("ratchet", "ratchet-advance", "ratchet-rerun", "ratchet-phase")
_told: WeakKeyDictionary[RatchetError, set[str | None]] = WeakKeyDictionary()
"""The flow runs whose logs have each error. A job and its phase have a log each."""


class Worded(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return as_started(super().format(record))


def tell(error: object) -> None:
    """In the log of the current task or flow run, and not on the terminal. A bug is left to Prefect."""
    if isinstance(error, RatchetError):
        with suppress(MissingContextError):
            get_run_logger().error("%s", error, exc_info=error)


def _is_news(record: logging.LogRecord) -> bool:
    """Prefect logs an error's `repr` at each level that it passes. Our own say all that a user needs, as they are."""
    if record.exc_info and isinstance(error := record.exc_info[1], RatchetError):
        record.msg, record.args, record.exc_info = as_started(str(error)), (), None
        told, flow_run = _told.setdefault(error, set()), getattr(record, "flow_run_id", None)
        is_new = flow_run not in told
        told.add(flow_run)
        return is_new
    if getattr(record, "flow_name", None) not in _FLOWS:
        return True
    is_retry = any(isinstance(each, RatchetError) for each in record.args or ())  # the task has said so itself
    return not (is_retry or str(record.msg).startswith("Finished in state "))


for _name in ("prefect.flow_runs", "prefect.task_runs"):
    logging.getLogger(_name).addFilter(_is_news)
