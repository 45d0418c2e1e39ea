"""A Prefect API for the length of a run: the configured one, or else a server of our own."""

import logging
import os
import secrets
import signal
import socket
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
from prefect import settings
from prefect._internal.concurrency import services
from prefect.client.orchestration import get_client
from prefect.events.worker import EventsWorker
from prefect.exceptions import TerminationSignal
from prefect.logging.handlers import APILogWorker

from ratchet.blocks.api import require_reachable
from ratchet.errors import InputError, Preempted, RatchetError, TransientError, first_line
from ratchet.flows.database import migrated_once
from ratchet.tasks.optional import has_ui
from ratchet.workers.lifetime import OwnedProcess, scratch_folder

log = logging.getLogger(__name__)

SECONDS_TO_START = 180


@contextmanager
def prefect_api() -> Iterator[None]:
    with ExitStack() as stack:
        if is_own := not settings.get_current_settings().api.url:
            log.info("No Prefect server is configured, so this run starts its own.")
            password = f"ratchet:{secrets.token_urlsafe()}"  # loopback is open to every account on the machine
            stack.enter_context(using(stack.enter_context(local_server(password, services=False)), password))
            stack.callback(has_ui.reset, has_ui.set(False))
            # Nobody will start it again if it dies, and by default the flow's end would wait four minutes for it.
            stack.enter_context(settings.temporary_settings({settings.PREFECT_CLIENT_MAX_RETRIES: 2}))
        else:
            require_reachable()
        # Prefect's own lines, tracebacks for users' mistakes among them, go to its API and not to the terminal.
        for logger in map(logging.getLogger, ("prefect.flow_runs", "prefect.task_runs")):
            stack.callback(setattr, logger, "propagate", logger.propagate)
            logger.propagate = False
        for name in ("EventsWorker", "APILogWorker", "prefect.events.clients", "prefect._internal.concurrency"):
            logging.getLogger(name).addFilter(_is_news)
        stack.callback(setattr, logging, "raiseExceptions", logging.raiseExceptions)
        logging.raiseExceptions = False  # or each batch of logs that cannot be sent is announced
        stack.callback(_send_what_is_queued, is_own)
        yield


@contextmanager
def loss_explained(is_over: Callable[[], bool]) -> Iterator[None]:
    """Tasks go on without the server. But a flow that cannot report its end raises that in place of its outcome."""
    try:
        yield
    except (httpx.TransportError, httpx.HTTPStatusError) as error:
        if not str(error.request.url).startswith(settings.get_current_settings().api.url or ""):
            raise
        cause: BaseException | None = error
        while cause := cause and cause.__context__:
            if isinstance(cause, TerminationSignal):  # Prefect would have passed it on to the handler before its own
                signal.raise_signal(cause.signal)
            if isinstance(cause, RatchetError | KeyboardInterrupt | Preempted | TerminationSignal):
                raise cause from None
        lost = f"The Prefect server does not answer: {first_line(error)}."
        if not is_over():
            raise TransientError(f"{lost} Run the same command again to resume; no finished work is lost.") from None
        log.warning("%s The run has ended all the same, and the store has all of it.", lost)


@contextmanager
def local_server(password: str | None = None, services: bool = True) -> Iterator[str]:
    """A server on loopback, and its API's URL.

    Its database is temporary. A run needs nothing from it, and so neither a kill nor a second run can harm the user's.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with scratch_folder() as home, ExitStack() as stack:
        with migrated_once(home):
            stack.callback(start_server(home, port, ui=False, password=password, services=services).stop)
        yield f"http://127.0.0.1:{port}/api"


def start_server(home: Path, port: int, ui: bool, password: str | None = None, services: bool = True) -> OwnedProcess:
    """A server on loopback that keeps its database and log in `home`. It is ready when this returns."""
    environment = prefect_environment(home, port) | {
        "PREFECT_SERVER_UI_ENABLED": str(ui),
        "PREFECT_API_BLOCKS_REGISTER_ON_START": str(ui),
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "ui"),  # else it writes into its own package
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    }
    # Leases in memory are lost in a restart, which then crashes the runs of a deployment with a concurrency limit.
    environment["PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE"] = "prefect.server.concurrency.lease_storage.filesystem"
    if password:
        environment["PREFECT_SERVER_API_AUTH_STRING"] = password
    application = ["--factory", f"ratchet.flows.application:{'create_app' if services else 'create_api_alone'}"]
    command = [sys.executable, "-m", "uvicorn", *application, "--host", "127.0.0.1", "--port", str(port)]
    with (home / "server.log").open("ab") as output:
        server = OwnedProcess([*command, "--no-access-log"], env=environment, cwd=home, stdout=output, stderr=output)
    try:
        _wait_until_healthy(server, environment["PREFECT_API_URL"], Path(output.name))
    except BaseException:
        server.stop()
        raise
    return server


def prefect_environment(home: Path, port: int) -> dict[str, str]:
    """For a process that belongs to our own server, whatever Prefect settings the user has."""
    return {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")} | {
        "PREFECT_HOME": str(home),
        "PREFECT_API_URL": f"http://127.0.0.1:{port}/api",
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
        "DO_NOT_TRACK": "1",
    }


@contextmanager
def using(url: str, password: str | None) -> Iterator[None]:
    """Talk to a server of our own. Its password stays out of the environment, which workers inherit."""
    exempt = urllib.request.getproxies().get("no", "").split(",")
    if urllib.request.getproxies() and "127.0.0.1" not in exempt:  # a proxy could not reach it
        os.environ["no_proxy"] = ",".join(filter(None, ["127.0.0.1", *exempt]))
    with settings.temporary_settings({settings.PREFECT_API_URL: url, settings.PREFECT_API_AUTH_STRING: password}):
        yield


def require_configured() -> None:
    if not settings.get_current_settings().api.url:
        raise InputError("No Prefect server is configured. Set PREFECT_API_URL, or start one with `ratchet up`.")
    require_reachable()


def _wait_until_healthy(server: OwnedProcess, url: str, output: Path) -> None:
    deadline = time.monotonic() + SECONDS_TO_START
    with httpx.Client(trust_env=False) as client:
        while server.process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if client.get(f"{url}/health").is_success:
                    return
            time.sleep(0.1)
    last_lines = "\n".join(output.read_text(errors="replace").splitlines()[-10:])
    raise RatchetError(f"The Prefect server did not start. Its log ends:\n{last_lines}")


def _send_what_is_queued(is_own: bool) -> None:
    """Events and logs go in the background. With no server, Python's exit would wait 7 s for each event."""
    is_gone = get_client(sync_client=True).api_healthcheck() is not None
    for worker in (APILogWorker, EventsWorker):
        worker.drain_all(timeout=0 if is_gone else 10, at_exit=False)
    if is_own or is_gone:
        for each in list(getattr(services, "_active_services", ())):  # there is no public way to drop them
            if each._stopped:
                with each._queue.mutex:
                    each._queue.queue.clear()
                each._queue.put(None)


def _is_news(record: logging.LogRecord) -> bool:
    """A server that is down is reported once in a while by the tasks, and not for each event."""
    noise = ("Still processing items", "Unable to connect to", "Service 'EventsWorker' failed")
    return not record.getMessage().startswith(noise)
