"""A Prefect API for the length of a run: the configured one, or else a server of our own."""

import logging
import os
import socket
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
from prefect import settings
from prefect.client.orchestration import get_client
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker

from ratchet.errors import InputError, RatchetError, first_line
from ratchet.workers.tether import TetheredProcess, scratch_folder

log = logging.getLogger(__name__)

SECONDS_TO_START = 180


@contextmanager
def prefect_api() -> Iterator[None]:
    with ExitStack() as stack:
        if settings.get_current_settings().api.url:
            _require_reachable()
        else:
            log.info("No Prefect server is configured, so this run starts its own.")
            url = stack.enter_context(local_server())
            exempt = urllib.request.getproxies().get("no", "").split(",")
            if urllib.request.getproxies() and "127.0.0.1" not in exempt:  # a proxy could not reach it
                os.environ["no_proxy"] = ",".join(filter(None, ["127.0.0.1", *exempt]))
            stack.enter_context(settings.temporary_settings({settings.PREFECT_API_URL: url}))
        # Prefect's own lines, tracebacks for users' mistakes among them, go to its API and not to the terminal.
        for logger in map(logging.getLogger, ("prefect.flow_runs", "prefect.task_runs")):
            stack.callback(setattr, logger, "propagate", logger.propagate)
            logger.propagate = False
        for service in (EventsWorker, APILogWorker):
            logging.getLogger(service.__name__).addFilter(_is_news)
        # Sent in the background. Whatever is still queued when the server goes is lost, with a traceback.
        stack.callback(EventsWorker.drain_all, timeout=10, at_exit=False)
        stack.callback(APILogWorker.drain_all, timeout=10, at_exit=False)
        yield


@contextmanager
def local_server() -> Iterator[str]:
    """A server on loopback, and its API's URL.

    Its database is temporary. A run needs nothing from it, and so neither a kill nor a second run can harm the user's.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}/api"
    with scratch_folder() as home, (home / "server.log").open("wb") as output:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")} | {
            "PREFECT_HOME": str(home),
            "PREFECT_API_URL": url,
            "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
            "PREFECT_SERVER_UI_ENABLED": "false",
            "PREFECT_API_BLOCKS_REGISTER_ON_START": "false",
            "DO_NOT_TRACK": "1",
        }
        application = ["--factory", "prefect.server.api.server:create_app"]
        command = [sys.executable, "-m", "uvicorn", *application, "--host", "127.0.0.1", "--port", str(port)]
        server = TetheredProcess([*command, "--no-access-log"], env=environment, cwd=home, stdout=output, stderr=output)
        try:
            _wait_until_healthy(server, url, Path(output.name))
            yield url
        finally:
            server.stop()


def _wait_until_healthy(server: TetheredProcess, url: str, output: Path) -> None:
    deadline = time.monotonic() + SECONDS_TO_START
    with httpx.Client(trust_env=False) as client:
        while server.process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if client.get(f"{url}/health").is_success:
                    return
            time.sleep(0.1)
    last_lines = "\n".join(output.read_text(errors="replace").splitlines()[-10:])
    raise RatchetError(f"The Prefect server did not start. Its log ends:\n{last_lines}")


def _require_reachable() -> None:
    client = get_client(sync_client=True)
    if error := client.api_healthcheck():
        raise InputError(
            f"Cannot reach the Prefect server at {client.api_url.host}: {first_line(error)}. "
            "Start it, or unset PREFECT_API_URL to let Ratchet start its own."
        )


def _is_news(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith("Still processing items")
