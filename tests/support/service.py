"""`ratchet up` as a real process, and Prefect's API as a test sees it."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import httpx
import psutil

from tests.support.processes import free_ports, running, wait_for

FINAL = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")
PASSWORD = "admin:correct-horse-battery"


def ask_prefect(method, url, body=None, auth=None):
    """The server answers 503 while SQLite is locked, and expects clients to try again, as Prefect's own does."""

    def answered():
        reply = httpx.request(method, url, json=body, auth=auth, timeout=60)
        return reply.status_code != 503 and reply

    return wait_for(answered).raise_for_status()


class Service:
    def __init__(self, process, port, folder):
        self.process, self.folder = process, folder
        self.ui, self.api = f"http://127.0.0.1:{port}", f"http://127.0.0.1:{port}/api"

    def post(self, path, **body):
        return self._ask("POST", path, body).json()

    def patch(self, path, **body):
        self._ask("PATCH", path, body)

    def _ask(self, method, path, body=None):
        return ask_prefect(method, f"{self.api}/{path}", body, auth=tuple(PASSWORD.split(":")))

    def until(self, condition):
        """Gently, since the server shares the cores with the run; and through a restart of the server."""

        def ask():
            time.sleep(0.5)
            assert self.process.poll() is None, self.logs()
            with suppress(httpx.TransportError):
                return condition()

        return wait_for(ask, seconds=150)

    def start(self, deployment, **parameters):
        [found] = self.post("deployments/filter", deployments={"name": {"any_": [deployment]}})
        return self.post(f"deployments/{found['id']}/create_flow_run", parameters=parameters)["id"]

    def flow_runs(self, name):
        return self.post("flow_runs/filter", flow_runs={"name": {"any_": [name]}})

    def state(self, flow_run):
        return self._ask("GET", f"flow_runs/{flow_run}").json()["state"]

    def end_of(self, flow_run):
        return self.until(lambda: (state := self.state(flow_run))["type"] in FINAL and state)

    def family(self):
        return running(psutil.Process(self.process.pid).children(recursive=True))

    def named(self, word):
        found = []
        for each in self.family():
            with suppress(psutil.Error):
                found += [each] if word in each.cmdline() else []
        return found

    def stop(self):
        family = self.family()
        self.process.send_signal(signal.SIGTERM)
        assert self.process.wait(60) == 130
        wait_for(lambda: not running(family), seconds=10)

    def logs(self):
        return "\n".join(path.read_text() for path in sorted(self.folder.rglob("*.log")))


@contextmanager
def service(folder, store):
    [port] = free_ports(1)
    command = [sys.executable, "-m", "ratchet", "up", "--port", str(port), "--store", store, "--password"]
    # Keys reach the flows through a block alone.
    environment = {name: value for name, value in os.environ.items() if "ACCESS_KEY" not in name}
    environment["PREFECT_API_AUTH_STRING"] = PASSWORD
    with (folder / "up.log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    up = Service(process, port, folder)
    try:
        up.until(lambda: f"is up at {up.ui}" in up.logs())
        yield up
    finally:
        process.terminate()
        process.wait(60)
