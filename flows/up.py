"""A Prefect server, its UI, a worker and the deployments, all on this machine."""

import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import NoReturn

import psutil
from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.settings import get_current_settings
from prefect.workers.process import ProcessWorker

from ratchet.errors import InputError, RatchetError
from ratchet.flows.deployments import deploy
from ratchet.flows.server import prefect_environment, start_server, using
from ratchet.flows.ticks import describe_schedules, name_ticks
from ratchet.workers.lifetime import OwnedProcess, is_running

log = logging.getLogger(__name__)

POOL = "ratchet-local"
SECONDS_BETWEEN_NAMINGS = 20


def serve(
    home: Path, port: int, store: str | None, password: str | None, ready: Callable[[dict[str, str]], None]
) -> NoReturn:
    """Until interrupted. Flows run in the current folder, and the database and logs are in `home`.

    `ready` is given each deployment's default store.
    """
    try:
        socket.create_server(("127.0.0.1", port)).close()
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        (home / "prefect.db").touch()
        for each in home.glob("prefect.db*"):  # it holds the blocks' secrets, and the folder may not be new
            each.chmod(0o600)
    except OSError as error:
        raise InputError(
            f"Cannot use port {port} and {home}: {error.strerror}. Give another --port or --home."
        ) from None
    log.info("Starting a Prefect server, which keeps its database in %s.", home)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as stack:
        server = start_server(home, port, ui=True, password=password)
        stack.callback(lambda: server.stop())
        with using(f"http://127.0.0.1:{port}/api", password):
            _create_pool()
            stores = deploy(POOL, store, str(Path.cwd()))
        worker = _start_worker(home, port, password)
        stack.callback(_stop_with_its_flows, worker)
        ready(stores)
        for second in count():
            if worker.process.poll() is not None:
                break
            if server.process.poll() is not None:  # runs need no server, and should not end with it
                log.warning("The Prefect server has ended, and is started again. %s may say why.", home / "server.log")
                server.stop()
                server = start_server(home, port, ui=True, password=password)
            if not second % SECONDS_BETWEEN_NAMINGS:  # for schedules that are made or changed in the UI
                with using(f"http://127.0.0.1:{port}/api", password):
                    describe_schedules()
                    name_ticks()
            time.sleep(1)
    raise RatchetError(f"The Prefect worker has ended. {home / 'worker.log'} may say why.")


def configured_password() -> str:
    """From Prefect's own settings, where the commands that use the server look for it too."""
    settings = get_current_settings()
    secret = settings.server.api.auth_string or settings.api.auth_string
    if not secret:
        raise InputError(
            "Set PREFECT_API_AUTH_STRING to the password that the server is to have, for instance with: "
            'export PREFECT_API_AUTH_STRING="admin:$(openssl rand -hex 16)"'
        )
    password = secret.get_secret_value()
    if not (password.isascii() and password.isprintable()) or password != password.strip():
        raise InputError("Prefect's password must be printable ASCII text, with no white space at either end.")
    return password


def _create_pool() -> None:
    with get_client(sync_client=True) as client:
        if POOL not in [pool.name for pool in client.read_work_pools()]:
            template = ProcessWorker.get_default_base_job_template()
            client.create_work_pool(WorkPoolCreate(name=POOL, type="process", base_job_template=template))


def _start_worker(home: Path, port: int, password: str | None) -> OwnedProcess:
    command = [sys.executable, "-m", "prefect", "worker", "start", "--pool", POOL, "--install-policy", "never"]
    environment = prefect_environment(home, port) | {"PREFECT_WORKER_QUERY_SECONDS": "2"}
    if password:
        environment["PREFECT_API_AUTH_STRING"] = password
    with (home / "worker.log").open("ab") as output:
        return OwnedProcess(command, env=environment, stdout=output, stderr=output)


def _stop_with_its_flows(worker: OwnedProcess) -> None:
    """Each flow has a process group of its own. It is asked first, so that it closes its run and tells the server."""
    flows = []
    with suppress(psutil.Error):
        flows = psutil.Process(worker.process.pid).children()
    for sent, seconds in [(signal.SIGTERM, 30), (signal.SIGKILL, 5)]:
        for each in filter(is_running, flows):
            with suppress(ProcessLookupError):
                os.killpg(each.pid, sent)
        deadline = time.monotonic() + seconds
        while any(map(is_running, flows)) and time.monotonic() < deadline:
            time.sleep(0.1)
    worker.stop()
