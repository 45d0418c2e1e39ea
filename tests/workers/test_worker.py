import gc
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil
import pytest

from ratchet import InputError, announcing, progress
from ratchet.workers import early
from ratchet.workers.worker import Worker, WorkerDied
from tests.support.processes import running, wait_for, workers
from tests.support.workers import InlineWorker, named

SOURCE = """
import os, subprocess, sys, time
from ratchet import InputError, announcing, progress

class Thing:
    def count(self, stop):
        for number in range(stop):
            progress.advance(2)
            yield number
    def tell(self):
        announcing.announce(['a', 'b'])
        yield 1
    def run_ahead(self):
        yield
        sys.modules["__main__"].SECONDS_BETWEEN_PULSES = 0
        for _ in range(10_000):
            progress.advance()
        open("ahead", "w").close()
        yield
    def meet(self, mine, other):
        open(mine, "w").close()
        while not os.path.exists(other):
            time.sleep(0.01)
        self.met = other
    def move_clock(self): time.monotonic = lambda real=time.monotonic: real() + 1e6
    def nap(self, seconds):
        return (time.sleep(seconds) or time.time() for _ in range(2))
    def whom(self): return self.met
    def modules(self): return list(sys.modules)
    def refuse(self): raise InputError("Your mistake.")
    def bug(self): {}["key"]
    def die(self): os.kill(os.getpid(), 9)
    def hang(self):
        subprocess.Popen(["sleep", "600"])
        open("hanging", "w").close()
        9**9**9**9  # holds the interpreter's lock, so no thread of this process can act
"""


@pytest.fixture
def worker(tmp_path, monkeypatch):
    Path("thing.py").write_text(SOURCE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    worker = Worker("thing", named("thing:Thing"))
    yield worker
    worker.stop()


def test_items_and_progress_come_back(worker):
    ticks = []
    with progress.listening(ticks.append):
        assert list(worker.remote.count(3)) == [0, 1, 2]
    assert ticks == [2, 2, 2]
    assert not {"prefect", "ratchet.cli"} & set(worker.remote.modules())


def test_work_is_timed_where_it_is_done_and_told_by_the_callers_clock(worker):
    spans = []
    worker.remote.move_clock()
    worker._on_work = lambda *span: spans.append(span)
    asked = time.time()
    naps = worker.remote.nap(0.05)
    late_by = time.time() - asked  # at most
    time.sleep(0.3)
    ends = list(naps)
    assert [method for method, _, _ in spans] == ["nap"] * 3
    for (_, start, end), really in zip(spans[1:], ends, strict=True):
        assert end - start >= 0.05 and really - 0.001 <= end <= time.time()
    assert spans[2][1] <= ends[1] - 0.05 + late_by + 0.001  # and not when it was read


def test_two_workers_work_at_once_and_each_takes_its_calls_in_order(worker):
    other = Worker("thing", named("thing:Thing"))
    try:
        first = worker.submit(lambda thing: thing.meet("a", "b"))
        wait_for(Path("a").exists)
        assert not first.done()
        other.submit(lambda thing: thing.meet("b", "a"))
        assert (other.remote.whom(), worker.remote.whom()) == ("a", "b")
    finally:
        other.stop()


def test_a_failure_that_nobody_waited_for_reaches_the_next_call(worker):
    worker.submit(lambda thing: thing.refuse())
    with pytest.raises(InputError, match="Your mistake"):
        worker.remote.modules()


def test_a_worker_that_is_no_longer_used_leaves_no_thread_behind():
    thread = InlineWorker("thing", dict).submit(lambda _: threading.current_thread()).result()
    wait_for(lambda: (gc.collect(), not thread.is_alive())[1], seconds=5)


def test_stopping_a_worker_ends_the_call_under_way(worker):
    future = worker.submit(lambda thing: thing.meet("a", "never"))
    wait_for(Path("a").exists)
    worker.stop()
    assert future.exception(timeout=20)


def test_a_worker_makes_its_next_item_while_the_caller_is_busy(worker):
    ticks, items = [], worker.remote.run_ahead()
    next(items)
    wait_for(Path("ahead").exists, seconds=20)
    with progress.listening(ticks.append):
        list(items)
    assert sum(ticks) == 10_000


def test_an_abandoned_stream_does_not_cost_the_worker(worker):
    for stop in (2, 10**12):
        assert next(worker.remote.count(stop)) == 0
    assert list(worker.remote.count(2)) == [0, 1]


@pytest.mark.parametrize(
    ("method", "kind", "message"),
    [("refuse", InputError, "^Your mistake.$"), ("bug", RuntimeError, "thing.py"), ("die", WorkerDied, "was killed")],
)
def test_a_failure_reaches_the_caller_and_stops_the_worker(worker, method, kind, message):
    with pytest.raises(kind, match=message):
        worker.call(method)
    assert not worker.alive


def test_a_stuck_worker_its_children_and_its_scratch_go_when_the_parent_is_killed(worker):
    script = (
        "from ratchet.workers.worker import Worker\nfrom ratchet.workers.lifetime import scratch_folder\n"
        "with scratch_folder() as folder:\n print(folder, flush=True)\n "
        "Worker('thing', __import__('thing').Thing).remote.hang()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as parent:
        scratch = Path(parent.stdout.readline().strip())
        wait_for(Path("hanging").exists)
        family = psutil.Process(parent.pid).children(recursive=True)
        assert scratch.exists() and "sleep" in [each.name() for each in family]
        parent.kill()
    wait_for(lambda: not running(family) and not scratch.exists(), seconds=10)


@pytest.mark.parametrize("changes", [{}, {"CUDA_VISIBLE_DEVICES": "1"}])
def test_a_process_that_was_started_early_is_used_only_if_it_is_as_a_new_one_would_be(tmp_path, monkeypatch, changes):
    Path("thing.py").write_text(SOURCE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    before = set(workers(psutil.Process()))
    with early.started("thing", "tabnanny", 1, {}), early.started("never taken", "tabnanny", 1, {}):
        worker = Worker("thing", named("thing:Thing"), environment=changes, launch=partial(early.launch, "thing"))
    try:
        assert ("tabnanny" in worker.remote.modules()) == (not changes)
        assert len(set(workers(psutil.Process())) - before) == 1
    finally:
        worker.stop()


def test_calls_from_two_threads_each_get_their_own_reply(worker):
    """A checkpoint's evaluation calls the trainer from the sampler's thread, and SIGTERM may come meanwhile."""
    sent, send, second_has_begun = [], worker._processes.send, threading.Event()
    worker._processes.send = lambda message: (sent.append(message[0]), send(message))
    with ThreadPoolExecutor(2) as threads:
        first = threads.submit(worker.remote.meet, "a", "b")
        wait_for(Path("a").exists)
        second = threads.submit(lambda: second_has_begun.set() or worker.remote.whom())
        second_has_begun.wait(60)
        time.sleep(0.05)
        sent_meanwhile = list(sent)
        Path("b").touch()
    assert (sent_meanwhile, first.result(), second.result()) == (["meet"], None, "b")


def test_announcements_reach_the_caller_before_the_next_item(worker):
    with announcing.listening((heard := []).extend):
        assert next(worker.remote.tell()) == 1 and heard == ["a", "b"]
