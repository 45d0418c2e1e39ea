"""What a flow does about faults. `benchmarks/faults` inflicts the real ones, at random."""

import errno
import logging
import os
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from prefect import flow, settings

from ratchet import InputError, RatchetError, load_recipe, open_run, run_recipe
from ratchet.errors import TransientError
from ratchet.flows.server import prefect_api
from ratchet.loop.driver import drive
from ratchet.roles.trainer import SamplingTrainer
from ratchet.store.journal import Journal
from ratchet.tasks import stages
from ratchet.tasks.reporting import logs_to_prefect
from ratchet.workers.worker import WorkerDied
from tests.support.proxy import FaultyProxy


class Driver:
    def __init__(self):
        self.entries, self.run = [], SimpleNamespace(is_stopping=False)


@pytest.mark.filterwarnings("ignore:.*without a flow run id")
@pytest.mark.parametrize(
    ("error", "commits", "tries"),
    [(InputError, True, 1), (ValueError, True, 1), (TransientError, False, 4), (TransientError, True, 6)],
)
def test_a_stage_is_retried_while_its_faults_may_pass_and_it_gets_on(prefect, monkeypatch, error, commits, tries):
    monkeypatch.setattr(stages, "SECONDS_TO_RETRIES", [0, 0, 0])
    tried = []

    @stages._stage
    def failing(driver, iteration):
        tried.append(iteration)
        driver.entries += ["shard"] * commits
        raise error("A fault.") if len(tried) < 6 else RatchetError("Enough.")

    with pytest.raises(error if tries < 6 else RatchetError):
        failing(Driver(), 1)
    assert len(tried) == tries


@pytest.mark.parametrize("call", ["check", "reset"])
def test_a_worker_that_dies_before_the_first_stage_gets_a_second_try(recipe, inline, monkeypatch, call):
    deaths, work = [WorkerDied(f"Death {number}.") for number in (1, 2, 3)], getattr(SamplingTrainer, call)

    def dying(*arguments):
        if deaths:
            raise deaths.pop(0)
        return work(*arguments)

    monkeypatch.setattr(SamplingTrainer, call, dying)
    with pytest.raises(WorkerDied, match="Death 2"), drive(load_recipe(recipe), None, None):
        pass
    with drive(load_recipe(recipe), None, None) as driver:
        assert [entry.kind for entry in driver.entries] == ["opened"] and not deaths


def test_a_full_scratch_disk_is_named_and_the_run_resumes(recipe, bare, monkeypatch):
    def no_room(*arguments):
        raise RuntimeError(f"In a worker:\nSafetensorError: I/O error: {os.strerror(errno.ENOSPC)} (os error 28)")

    with monkeypatch.context() as full, pytest.raises(RatchetError, match=r"scratch disk is full.*TMPDIR"):
        full.setattr(SamplingTrainer, "save_model", no_room)
        run_recipe(recipe, overrides=["iterations=1"])
    assert run_recipe(recipe, overrides=["iterations=1"]).status()["state"] == "complete"


@pytest.fixture
def lose_server(prefect, inline, monkeypatch):
    """Cuts the Prefect server off at the first shard of samples, and then raises what it is given."""
    proxy, append = FaultyProxy(prefect), Journal.append

    def arrange(error=None):
        def losing(journal, entry, writer):
            append(journal, entry, writer)
            if getattr(entry, "table", None) == "samples" and not proxy.fault:
                proxy.set("unreachable")
                if error:
                    raise error

        monkeypatch.setattr(Journal, "append", losing)

    changes = {settings.PREFECT_API_URL: f"{proxy.url}/api", settings.PREFECT_CLIENT_MAX_RETRIES: 0}
    with settings.temporary_settings(changes):
        yield arrange
    proxy.close()


@pytest.mark.slow
def test_a_run_completes_though_its_prefect_server_goes_for_good(cli, recipe, lose_server):
    lose_server()
    assert "The run has ended all the same" in cli("run", recipe, "--set=iterations=1").err
    assert open_run("demo").status()["state"] == "complete"


@pytest.mark.slow
def test_a_line_of_the_log_never_waits_for_the_prefect_server(prefect):
    @flow
    def talk():
        with logs_to_prefect():
            for number in range(20):
                logging.getLogger("ratchet").info("Line %d", number)
                asked.append(proxy.downloads.total())

    asked = []
    with (
        closing(FaultyProxy(prefect)) as proxy,
        settings.temporary_settings({settings.PREFECT_API_URL: f"{proxy.url}/api"}),
        prefect_api(),
    ):
        talk()
    logging.getLogger("ratchet").handlers.clear()
    assert asked[-1] - asked[0] < 5  # events and logs connect in the background


@pytest.mark.slow
def test_a_lost_prefect_server_does_not_hide_why_a_run_failed(cli, recipe, lose_server):
    lose_server(InputError("The real cause."))
    assert cli("run", recipe, code=2).err.endswith("Error: The real cause.\n")


@pytest.mark.slow
def test_a_vllm_that_is_killed_while_starting_is_started_again(cli, recipe, bare):
    Path("vllm").write_text("#!/bin/sh\n[ -e started ] && exit 1\ntouch started\nkill -9 $$")
    Path("vllm").chmod(0o755)
    shown = cli("run", recipe, "--set=generate.engine=vllm", f"--set=generate.vllm.command={Path.cwd()}/vllm", code=1)
    assert shown.err.count("Starting vLLM") == 2 and "vLLM did not start" in shown.err
