"""What a reward starts ends with its worker, wherever it has gone. Nothing else does."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from ratchet.workers.worker import Worker, WorkerDied
from tests.support.processes import running, wait_for
from tests.support.workers import named

pytestmark = pytest.mark.slow

SOURCE = """
import os, subprocess, time
from ratchet.workers.lifetime import scratch_folder

def sleeper(**options):
    return subprocess.Popen(["/bin/sleep", "600"], **options).pid

def orphan(**options):
    return int(subprocess.check_output("/bin/sleep 600 >/dev/null & echo $!", shell=True, **options))

class Thing:
    def scatter(self):
        return {
            "session": sleeper(start_new_session=True),
            "daemon": orphan(start_new_session=True),
            "group": orphan(process_group=0, env={}),
            "unmarked": sleeper(start_new_session=True, env={}),
        }
    def scratch(self):
        self.kept = scratch_folder()
        return self.kept.__enter__()
    def die_before_a_fork(self):
        if not os.fork():
            os.setsid()
            time.sleep(600)
        os.kill(os.getpid(), 9)
    def fork(self, fails):
        if child := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert not fails
        return "the child's"
    def forks(self):
        return map(self.fork, [False, True, False])
"""
FLOW = """
from ratchet.workers.worker import Worker
from thing import Thing
worker = Worker("thing", Thing)
print(worker.remote.scratch(), *worker.remote.scatter().values(), flush=True)
input()
"""


@pytest.fixture
def worker(tmp_path, monkeypatch):
    Path("thing.py").write_text(SOURCE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    worker = Worker("thing", named("thing:Thing"), stuck_after=20)
    yield worker
    worker.stop()


@pytest.fixture
def watch():
    """Processes by their ids, which a failing test does not leave behind."""
    watched = []

    def add(pids):
        watched.extend(found := [psutil.Process(int(pid)) for pid in pids])
        return found

    yield add
    for process in watched:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def test_stopping_a_worker_ends_all_that_it_started_and_nothing_of_anothers(worker, watch, request):
    other = Worker("thing", named("thing:Thing"))
    request.addfinalizer(other.stop)
    ours, theirs = (watch(each.remote.scatter().values()) for each in (worker, other))
    scratch = worker.remote.scratch()
    worker.stop()
    assert not running(ours) and not scratch.exists()
    assert running(theirs) == theirs


def test_they_end_when_the_flow_is_killed(worker, watch):
    theirs = watch(worker.remote.scatter().values())
    with subprocess.Popen([sys.executable, "-c", FLOW], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as flow:
        scratch, *pids = flow.stdout.readline().decode().split()
        ours = watch(pids)
        flow.kill()
    wait_for(lambda: not running(ours) and not Path(scratch).exists(), seconds=20)
    assert running(theirs) == theirs


def test_a_fork_does_not_hide_the_workers_death_and_orphans_end_too(worker, watch):
    pids = worker.remote.scatter()
    watch([pids.pop("unmarked")])  # once its parent has gone, nothing shows whose it is
    ours = watch(pids.values())
    with pytest.raises(WorkerDied, match="was killed"):
        worker.remote.die_before_a_fork()
    assert not running(ours)


def test_a_fork_that_returns_or_raises_never_answers_for_the_worker(worker, capfd):
    assert [worker.remote.fork(False), worker.remote.fork(True)] == [0, 1]
    assert list(worker.remote.forks()) == [0, 1, 0]
    assert "Traceback" not in capfd.readouterr().err
