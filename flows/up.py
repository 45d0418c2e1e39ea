"""A Prefect server, its UI, a worker and the deployments, all on this machine."""

import logging
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.workers.process import ProcessWorker

from ratchet.errors import InputError, RatchetError
from ratchet.flows.deployments import deploy
from ratchet.flows.server import prefect_environment, serving, using
from ratchet.workers.tether import TetheredProcess

log = logging.getLogger(__name__)

POOL = "ratchet-local"


@contextmanager
def up(home: Path, port: int, store: str) -> Iterator[dict[str, TetheredProcess]]:
    """Yields the processes, by the name of their log in `home`. Flows run in the current folder."""
    try:
        socket.create_server(("127.0.0.1", port)).close()
        home.mkdir(mode=0o700, parents=True, exist_ok=True)  # its database holds the blocks' secrets
    except OSError as error:
        raise InputError(
            f"Cannot use port {port} and {home}: {error.strerror}. Give another --port or --home."
        ) from None
    log.info("Starting a Prefect server, which keeps its database in %s.", home)
    with serving(home, port, ui=True) as server, using(f"http://127.0.0.1:{port}/api"):
        template = ProcessWorker.get_default_base_job_template()
        with get_client(sync_client=True) as client:
            if POOL not in [pool.name for pool in client.read_work_pools()]:
                client.create_work_pool(WorkPoolCreate(name=POOL, type="process", base_job_template=template))
        deploy(POOL, store, {"working_dir": str(Path.cwd())})
        command = [sys.executable, "-m", "prefect", "worker", "start", "--pool", POOL, "--install-policy", "never"]
        environment = prefect_environment(home, port) | {"PREFECT_WORKER_QUERY_SECONDS": "2"}
        with (home / "worker.log").open("wb") as output:
            worker = TetheredProcess(command, env=environment, stdout=output, stderr=output)
            try:
                yield {"server.log": server, "worker.log": worker}
            finally:
                worker.stop()


def watch(home: Path, processes: dict[str, TetheredProcess]) -> None:
    """Wait for an interrupt. Raises if a process ends first."""
    while True:
        for name, each in processes.items():
            if each.process.poll() is not None:
                raise RatchetError(f"The Prefect {name.removesuffix('.log')} has ended. {home / name} may say why.")
        time.sleep(1)
