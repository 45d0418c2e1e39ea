"""Slurm gives notice with SIGTERM to every process of a job. Only the flow is to act on it."""

import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from ratchet.workers.lifetime import scratch_folder
from ratchet.workers.worker import Worker
from tests.support.processes import wait_for
from tests.support.workers import named

pytestmark = pytest.mark.slow

SOURCE = """
import multiprocessing, os, subprocess, time

class Thing:
    def pid(self): return os.getpid()
    def terminate_a_program(self):
        program = subprocess.Popen(["sleep", "600"])
        program.terminate()
        return program.wait(10)
    def terminate_forks(self):
        codes = set()
        for _ in range(20):  # at once, so that the signal may come before the child has run at all
            fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
            fork.start()
            fork.terminate()
            fork.join(10)
            codes.add(fork.exitcode)
        return codes
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    Path("thing.py").write_text(SOURCE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    workers = []
    yield lambda: workers.append(Worker("thing", named("thing:Thing"))) or workers[-1]
    for worker in workers:
        worker.stop()


def test_a_worker_and_the_reapers_survive_sigterm(start):
    others = set(psutil.Process().children())

    def ours():
        return [each for top in set(psutil.Process().children()) - others for each in (top, *top.children())]

    with scratch_folder() as folder:
        worker = start()
        pid = worker.remote.pid()
        wait_for(lambda: len(ours()) == 5)  # the worker, and two reapers of two shells each
        for process in ours():
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        assert worker.remote.pid() == pid
    assert not folder.exists()


def test_what_a_worker_starts_ends_on_sigterm(start):
    worker = start()
    assert worker.remote.terminate_a_program() == -signal.SIGTERM
    assert worker.remote.terminate_forks() == {-signal.SIGTERM}
