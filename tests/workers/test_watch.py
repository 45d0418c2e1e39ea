import logging
import os
import signal
import time
from pathlib import Path

import pytest

from ratchet.workers.watch import stalls_reported
from ratchet.workers.worker import Worker, WorkerStuck, WorkerTimedOut
from tests.support.processes import wait_for
from tests.support.workers import named

LIMIT = 0.4
SOURCE = """
import os, subprocess, time
from ratchet import progress

class Thing:
    def pid(self, *ignored): return os.getpid()
    def spin(self): 9**9**9**9  # holds the interpreter's lock
    def items(self):
        yield 1
        self.spin()
    def meet(self):
        if os.environ["RANK"] != "0":
            time.sleep(600)
    def wait_for_child(self): subprocess.run(["sh", "-c", "kill -STOP $$"])
    def slowly(self, seconds, how):
        held, end = [], time.monotonic() + seconds
        while time.monotonic() < end:
            time.sleep(0.05)
            if how == "pulse":
                progress.pulse()
            else:
                held.append(b"x" * 2**23)
        return "done"
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    Path("thing.py").write_text(SOURCE)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{os.environ.get('PYTHONPATH', '')}")
    workers = []

    def start(**options):
        workers.append(worker := Worker("thing", named("thing:Thing"), stuck_after=LIMIT, **options))
        with monkeypatch.context() as starting:  # a busy machine may take longer than the limit to start Python
            starting.setattr(worker, "_watch", None)
            return worker, worker.remote.pid()

    yield start
    for worker in workers:
        worker.stop()


@pytest.mark.slow
def test_a_busy_loop_is_stopped_and_named_by_role_call_and_line(start):
    worker, _ = start()
    with pytest.raises(WorkerStuck, match=r'(?s)The thing made no progress in spin\(\).*thing.py", line 7 in spin'):
        worker.remote.spin()
    assert not worker.alive


def test_a_worker_that_is_frozen_while_it_is_sent_a_large_message_is_stopped(start):
    worker, pid = start()
    os.kill(pid, signal.SIGSTOP)
    with pytest.raises(WorkerStuck, match=r"in pid\(\).* It is suspended"):
        worker.remote.pid(bytes(2**23))


@pytest.mark.slow
def test_each_rank_of_a_deadlock_is_placed(start):
    worker, _ = start(ranks=3)
    with pytest.raises(WorkerStuck, match=r"Rank 0 has answered.\nRank 1, 2 is at .*\n.* in meet"):
        worker.remote.meet()


@pytest.mark.slow
def test_a_frozen_server_of_a_worker_is_named(start):
    worker, _ = start()
    with pytest.raises(WorkerStuck, match=r"(?s)has a suspended child, process \d+.* in wait_for_child"):
        worker.remote.wait_for_child()


@pytest.mark.slow
def test_slow_work_and_idleness_are_no_stall_of_the_worker_or_of_its_caller(start, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("ratchet"), "propagate", True)
    worker, _ = start()
    time.sleep(2 * LIMIT)
    with stalls_reported(LIMIT / 60):
        assert [worker.remote.slowly(3 * LIMIT, how) for how in ("pulse", "load")] == ["done", "done"]
    assert "no progress" not in caplog.text


@pytest.mark.slow
def test_a_late_item_is_blamed_only_if_the_worker_was_running(start):
    worker, _ = start(item_timeout=2 * LIMIT)
    with pytest.raises(WorkerTimedOut) as caught:
        list(worker.remote.items())
    assert "in spin" in caught.value.where
    worker, pid = start(item_timeout=LIMIT)
    next(items := worker.remote.items())
    os.kill(pid, signal.SIGSTOP)
    with pytest.raises(WorkerStuck, match="suspended"):
        next(items)


def test_a_stall_of_our_own_process_is_reported_with_its_stack(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("ratchet"), "propagate", True)
    with stalls_reported(0.002):
        wait_for(lambda: "no progress" in caplog.text)
    assert "in test_a_stall_of_our_own_process" in caplog.text
