"""Many calls of a function at once give what one at a time gives, whatever some of them do."""

import time
from pathlib import Path

import psutil
import pytest

from ratchet.workers.lifetime import is_running
from tests.support.data import sample
from tests.support.rewards import python, scored

pytestmark = pytest.mark.slow

MEETING = """
import asyncio, os, time
{0} def reward(response):
    os.mkdir(f"in/{{response}}")
    while len(os.listdir("in")) < (int(response) // 4 + 1) * 4:
        {1}.sleep(0.01)
    early = len(os.listdir("in")) - len(os.listdir("out"))
    {1}.sleep(0.04 - int(response) % 4 / 100)
    os.mkdir(f"out/{{response}}")
    return {{"score": int(response), "process": os.getpid(), "in_flight": early}}
"""
UNRULY = """
import asyncio, os, re, subprocess, sys, time
{0} def reward(response):
    {1}.sleep(60 if response == "wait" else 0.05)
    if response == "block":
        open("children", "a").write(f"{{subprocess.Popen(['sleep', '60']).pid}} ")
        re.match("(a+)+b", "a" * 99)
    return eval(response[:50])
"""
KINDS = [("", "time"), ("async", "await asyncio")]


def written(source, kind):
    return source.format(*kind).replace("\n def", "\ndef")


@pytest.mark.parametrize(("kind", "processes"), [(KINDS[0], 4), (KINDS[1], 1)])
def test_as_many_calls_as_allowed_run_together_and_come_back_in_order(kind, processes):
    """No call ends until four have begun."""
    Path("in").mkdir()
    Path("out").mkdir()
    results = scored([sample(str(n)) for n in range(8)], python(written(MEETING, kind), concurrency=4, timeout=20))
    assert [each.reward for each in results] == list(range(8))
    assert len({each.rewards["python/process"] for each in results}) == processes
    assert max(each.rewards["python/in_flight"] for each in results) == 4


@pytest.mark.parametrize(("kind", "concurrency"), [(KINDS[0], 1), (KINDS[0], 3), (KINDS[1], 3)])
def test_a_call_that_hangs_or_crashes_costs_only_its_own_answer(kind, concurrency, caplog, capfd):
    """The long answer does not fit in a pipe, and is sent while the call before it blocks."""
    responses = ["1", "block", "2", "3" + " " * 2**21, "os._exit(3)", "4", "wait", "sys.exit(2)", "1/0"]
    responses += ["os.fork() and 5"]
    reward = python(written(UNRULY, kind), concurrency=concurrency, timeout=1)
    assert [each.unscored or each.reward for each in scored(list(map(sample, responses)), reward)] == [
        1,
        "timeout: The reward 'python' gave no answer for 1 s.",
        2,
        3,
        "crash: The reward 'python' exited with status 3.",
        4,
        "timeout: The reward 'python' gave no answer for 1 s.",
        "crash: The reward 'python' exited with status 2.",
        "error: ZeroDivisionError: division by zero (reward.py, line 8)",
        5,
    ]
    assert caplog.text.count("is at (innermost call first)") == 1
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize("concurrency", [1, 2])
def test_on_timeout_scores_a_hang_and_not_a_crash(concurrency, caplog):
    reward = python(written(UNRULY, KINDS[0]), concurrency=concurrency, timeout=0.5, on_timeout=-1, weight=2)
    results = scored(list(map(sample, ["wait", "os._exit(3)", "1"])), reward)
    assert [each.reward for each in results] == [-2, None, 2]
    assert "timed out on 1 of 3 responses, which score -1" in caplog.text


def test_what_a_call_has_started_ends_when_it_times_out(inline):
    """With no worker around it, whose end would take them too."""
    scored([sample("block")], python(written(UNRULY, KINDS[0]), concurrency=2, timeout=0.5))
    [child], deadline = map(int, Path("children").read_text().split()), time.monotonic() + 10
    while any(each.pid == child and is_running(each) for each in psutil.process_iter()):
        assert time.monotonic() < deadline


def test_a_process_that_is_killed_from_outside_costs_no_answer():
    source = "import os\ndef reward(): return os.path.exists('once') or (os.mkdir('once'), os.kill(os.getpid(), 9))"
    assert [each.reward for each in scored([sample()], python(source, concurrency=2))] == [1]


@pytest.mark.parametrize(("helper", "imports"), [("pool = None", 1), ("pool.submit(int)", 3)])
def test_files_are_imported_once_unless_they_leave_what_a_fork_would_lose(helper, imports):
    Path("helper.py").write_text(
        "from concurrent.futures import ThreadPoolExecutor\n"
        f"with open('imports', 'a') as log: log.write('x')\npool = ThreadPoolExecutor(1)\n{helper}"
    )
    source = "from helper import pool\ndef reward(): return pool.submit(int, '1').result() if pool else 1"
    assert [each.reward for each in scored([sample(), sample()], python(source, concurrency=2, timeout=20))] == [1, 1]
    assert len(Path("imports").read_text()) == imports
