import subprocess
import sys
from functools import partial

import psutil

from tests.support.processes import running, wait_for

# As the flow starts a sampler, which starts vLLM, which starts its engine. Each reaper is a session of its own.
NESTED = """
import sys, time
from ratchet.workers.lifetime import OwnedProcess
child = OwnedProcess(sys.argv[1:])
print(flush=True)
time.sleep(600)
"""


def test_a_server_that_a_worker_started_and_its_children_go_when_the_flow_is_killed():
    link = [sys.executable, "-c", NESTED]
    with subprocess.Popen([*link, *link, "sh", "-c", "sleep 600 & echo; wait"], stdout=subprocess.PIPE) as flow:
        assert [flow.stdout.readline() for _ in range(3)] == [b"\n"] * 3
        everyone = partial(psutil.Process(flow.pid).children, recursive=True)
        try:
            wait_for(lambda: len(everyone()) == 7, seconds=10)  # those three, and two reapers of two shells each
            family = everyone()
        finally:
            flow.kill()
    wait_for(lambda: not running(family), seconds=10)
