"""Prefect servers that have a password: a run's own, and one that is configured."""

import os
from functools import partial
from pathlib import Path

import httpx
import psutil
import pytest
from prefect import settings
from prefect.client.orchestration import get_client
from prefect.events.worker import EventsWorker

from ratchet.flows.server import local_server, prefect_api
from ratchet.workers.worker import Worker
from tests.support.data import snapshot
from tests.support.processes import wait_for


@pytest.mark.slow
def test_a_runs_own_server_has_a_password_that_is_kept_nowhere(inline, recipe, cli, monkeypatch):
    monkeypatch.setattr("ratchet.tasks.artifacts.publish", lambda *_: None)
    # With its services it stores all that it is sent, so that all of it can be searched.
    monkeypatch.setattr("ratchet.flows.server.local_server", lambda password, services: local_server(password))
    EventsWorker.drain_all(timeout=5, at_exit=False)  # an earlier test's would send this run's events elsewhere
    with prefect_api():
        api = settings.get_current_settings().api
        assert httpx.post(f"{api.url}/flow_runs/filter").status_code == 401
        password = api.auth_string.get_secret_value().partition(":")[2]
        assert len(password) >= 32

        # To this run it is a configured server.
        shown = cli("run", recipe, "--set=iterations=1")
        with get_client(sync_client=True) as client:
            wait_for(lambda: "iteration 1 train" in [each.name for each in client.read_task_runs()])
            wait_for(lambda: "Starting the run" in str(client.read_logs()))
        [server] = [each for each in psutil.Process().children() if api.url in each.environ().values()]
        files = [*snapshot(".").values(), *snapshot(server.cwd()).values()]
        assert not any(password.encode() in content for content in files)
        assert password not in str([shown, os.environ, server.cmdline()])

        commands = [["run", recipe], ["status", "--store=block:a"], ["deploy", "--pool=a"], ["check", "block:a"]]
        for given, message in [("admin:hunter2", "refuses the password"), ("", "needs a password")]:
            with settings.temporary_settings({settings.PREFECT_API_AUTH_STRING: given}):
                for command in commands:
                    error = cli(*command, code=2).err
                    assert message in error and "PREFECT_API_AUTH_STRING" in error and "hunter2" not in error


@pytest.mark.slow
def test_a_worker_inherits_the_password_that_loads_blocks_and_not_the_servers_setting(monkeypatch):
    secrets = {"PREFECT_API_AUTH_STRING", "PREFECT_SERVER_API_AUTH_STRING"}
    for name in secrets:
        monkeypatch.setenv(name, "admin:hunter2")
    worker = Worker("reward", partial(eval, "__import__('os').environ.copy()"))
    try:
        assert worker.remote.copy().keys() & secrets == {"PREFECT_API_AUTH_STRING"}
    finally:
        worker.stop()


@pytest.mark.parametrize(("given", "message"), [("", "Set PREFECT_API_AUTH_STRING"), ("admin:blåbær", "ASCII")])
def test_up_with_no_password_that_it_can_use_does_not_start(cli, given, message):
    with settings.temporary_settings({settings.PREFECT_API_AUTH_STRING: given}):
        assert message in cli("up", "--password", code=2).err
    assert not Path(".ratchet").exists()


def test_up_says_when_it_has_no_password(cli, monkeypatch):
    monkeypatch.setattr("ratchet.flows.up.serve", lambda *given: given[-1]({"ratchet/run": "runs"}))
    with settings.temporary_settings({settings.PREFECT_API_AUTH_STRING: "admin:hunter2"}):
        without, asked = cli("up").out, cli("up", "--password").out
    assert "no password" in without and "no password" not in asked and "hunter2" not in asked
