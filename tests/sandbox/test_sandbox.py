"""Each guard, tried by a small program on files and servers that the test makes."""

import os
import signal
import socket
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import ratchet
from ratchet import InputError
from ratchet.recipe.sandbox import SandboxSettings
from ratchet.sandbox.meter import BETWEEN_LOOKS
from ratchet.sandbox.sandbox import Sandbox, SandboxFault
from ratchet.sandbox.tool import ProgramFailed, python_tool
from ratchet.workers.lifetime import is_running

needs_bubblewrap = pytest.mark.slow
FORKS = """
import os, time
started = 0
for _ in range(12):
    try:
        if not os.fork():
            time.sleep(5)
            os._exit(0)
        started += 1
    except BlockingIOError:
        pass
print(started, flush=True)
"""


def sandbox(**settings):
    return Sandbox(SandboxSettings(**settings))


def last_error(ending):
    return ending.stderr.splitlines()[-1]


def children():
    found = []
    for each in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            found += [each] * ("-X" in each.cmdline())
    return found


@needs_bubblewrap
def test_a_program_reads_its_input_in_any_way_and_starts_in_an_empty_folder():
    source = "import os; print(os.listdir(), os.fstat(0).st_size, len(open('/dev/stdin').read()), len(input()))"
    box = sandbox(disk_mb=1)
    box.run("open('left', 'w')", 5)
    assert box.run(source, 5, "é" * 10**6 + "\n").stdout == "[] 2000001 1000001 1000000\n"


@needs_bubblewrap
def test_files_and_variables_that_an_unconfined_program_reads_are_out_of_reach(tmp_path, monkeypatch):
    monkeypatch.setenv("CANARY", "secret")
    (canary := tmp_path / "canary").write_text("secret")
    paths = [str(canary), ratchet.__file__, pytest.__file__, f"/proc/{os.getpid()}"]
    source = f"import os; print([os.path.exists(path) for path in {paths}], 'CANARY' in os.environ)"
    assert sandbox(wrapper="none").run(source, 5).stdout == f"{[True] * 4} False\n"
    assert sandbox().run(source, 5).stdout == f"{[False] * 4} False\n"


@needs_bubblewrap
def test_only_the_named_packages_can_be_imported():
    source = "from importlib.util import find_spec as f; print([bool(f(name)) for name in ('sympy', 'mpmath', 'pip')])"
    assert sandbox().run(source, 5).stdout == "[True, True, False]\n"
    assert sandbox(packages=[]).run(source, 5).stdout == "[False, False, False]\n"
    assert sandbox().run("import numpy, sqlite3, ssl; print(numpy.eye(2).sum())", 20).stdout == "2.0\n"
    with pytest.raises(InputError, match="needs 'absent', which is not installed"):
        sandbox(packages=["absent"])


@needs_bubblewrap
def test_nothing_but_its_own_disk_can_be_written():
    source = """
import os
for folder in "/", "/dev", "/packages", "/usr/lib", os.path.dirname(os.__file__), "/tmp", "/dev/shm":
    print(bool(os.statvfs(folder).f_flag & os.ST_RDONLY))
"""
    assert sandbox().run(source, 5).stdout.split() == ["True"] * 5 + ["False"] * 2


@needs_bubblewrap
def test_a_server_that_an_unconfined_program_reaches_is_out_of_reach():
    with socket.create_server(("127.0.0.1", 0)) as server:
        source = f"import socket; socket.create_connection({server.getsockname()}, 2)"
        assert sandbox(wrapper="none").run(source, 5).exit_code == 0
        assert last_error(sandbox().run(source, 5)).startswith("ConnectionRefusedError")


@needs_bubblewrap
def test_a_program_has_no_capabilities_and_is_refused_what_would_pass_the_limits():
    source = """
import ctypes, os, resource, socket
libc = ctypes.CDLL(None)
header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
print(libc.capget(header, sets), sets[0] | sets[1] | sets[3] | sets[4], os.getuid() != 0)
print(libc.unshare(0x10000000), libc.shmget(0, 4096, 0o600), libc.memfd_create(b"", 0))
for attempt in lambda: socket.socket(socket.AF_NETLINK, socket.SOCK_RAW), lambda: resource.setrlimit(9, (-1, -1)):
    try:
        attempt()
    except (PermissionError, ValueError):
        print("refused")
"""
    assert sandbox().run(source, 5).stdout == "0 0 True\n-1 -1 -1\nrefused\nrefused\n"


@needs_bubblewrap
def test_the_kernel_counts_each_sandboxs_processes_apart_even_for_root():
    box = sandbox(processes=5)
    with ThreadPoolExecutor() as threads:
        endings = list(threads.map(lambda _: box.run(FORKS + "time.sleep(0.5)", 5), range(2)))
    assert [(each.stdout, each.limit) for each in endings] == [("4\n", None)] * 2


def test_the_meter_counts_processes_where_the_kernel_does_not():
    assert sandbox(wrapper="none", processes=5).run(FORKS + "time.sleep(5)", 10).limit == "processes"


@needs_bubblewrap
def test_memory_is_limited_for_each_process_and_for_all_together():
    box = sandbox(memory_mb=128)
    assert box.run("b'x' * 60 * 2**20", 5).exit_code == 0
    assert last_error(box.run("b'x' * 200 * 2**20", 5)) == "MemoryError"
    assert box.run("import os, time; os.fork(); os.fork(); x = b'x' * 60 * 2**20; time.sleep(9)", 9).limit == "memory"


@needs_bubblewrap
def test_the_disk_and_the_output_are_limited():
    box = sandbox(disk_mb=2, output_mb=1)
    ending = box.run(
        "for name in 'abc':\n    with open(name, 'wb') as file: file.write(bytes(900_000))\n    print(name)", 5
    )
    assert (ending.stdout, last_error(ending)) == ("a\nb\n", "OSError: [Errno 28] No space left on device")
    ending = box.run("print('x' * 8 * 2**20)", 5)
    assert ending.limit == "output"
    assert len(ending.stdout) < 2 * 2**20


@needs_bubblewrap
@pytest.mark.parametrize("wait", ["time.sleep(20)", "while time.process_time() < 20: pass"])
def test_a_program_that_hangs_is_ended_with_the_processes_that_it_detached(wait):
    source = f"import os, time\nif not os.fork(): os.setsid()\nos.close(1); os.close(2)\n{wait}"
    box, seen = sandbox(), []
    threading.Timer(BETWEEN_LOOKS, lambda: seen.extend(children())).start()
    assert box.run(source, 0.6).limit == "time"
    assert seen
    assert not any(each.is_running() for each in seen)  # not even as zombies


@needs_bubblewrap
def test_time_that_a_program_waits_for_a_processor_does_not_count():
    """Twelve share one core, so each takes several times its limit by the clock. The work is in a second thread."""
    source = f"""
import os, threading, time
os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])
def work():
    while time.process_time() < 0.25: pass
start = time.monotonic()
thread = threading.Thread(target=work)
thread.start(), thread.join()
print(time.monotonic() - start)
"""
    box = sandbox()
    with ThreadPoolExecutor(12) as threads:
        endings = list(threads.map(lambda _: box.run(source, 1), range(12)))
    assert [each.limit for each in endings] == [None] * 12
    assert max(float(each.stdout) for each in endings) > 1


@needs_bubblewrap
def test_a_sandbox_that_is_killed_from_outside_is_a_fault_and_a_program_that_kills_itself_is_not():
    box = sandbox()
    assert box.run("import os; os.kill(0, 9)", 5).exit_code == 128 + signal.SIGKILL
    with ThreadPoolExecutor() as threads:
        running = threads.submit(box.run, "import time; time.sleep(20)", 30)
        while len(own := [each for each in children() if each.is_running()]) < 3:
            time.sleep(0.02)
        own[0].kill()
        with pytest.raises(SandboxFault, match="ended from outside, by SIGKILL"):
            running.result()
    deadline = time.monotonic() + 10
    while any(map(is_running, own)) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not any(map(is_running, own))


def test_without_bubblewrap_the_refusal_gives_the_command_that_installs_it(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    with pytest.raises(InputError, match=r"apt-get install bubblewrap.*set that to none"):
        sandbox()


def test_a_wrapper_of_the_users_runs_the_program_and_its_failure_is_a_fault():
    log, wrapper = Path("log").resolve(), Path(f"wrap-{uuid.uuid4().hex}").resolve()
    wrapper.write_text(
        f'#!/bin/sh\n[ -e {log}.broken ] && echo "no room" >&2 && exit 1\necho "$1" >> {log}\nshift\nexec "$@"'
    )
    wrapper.chmod(0o755)
    box = sandbox(wrapper=[str(wrapper), "--flag"])
    assert box.run("print(input())", 5, "hello").stdout == "hello\n"
    assert set(log.read_text().split()) == {"--flag"}
    Path(f"{log}.broken").touch()
    with pytest.raises(SandboxFault, match="did not start: no room"):
        box.run("", 5)
    with pytest.raises(InputError, match="did not start: no room"):
        sandbox(wrapper=[str(wrapper), "--flag"])
    with pytest.raises(InputError, match="no such command"):
        sandbox(wrapper=["absent-command"])


@needs_bubblewrap
def test_the_python_tool_tells_the_model_what_happened():
    python = python_tool(SandboxSettings(), timeout=0.5)
    assert python("print('a')\n6 * 7") == "a\n42"
    assert python("x = 1") == "The program printed nothing."
    for code, said in {
        "x": 'last\\):\n  File "program.py", line 1, in <module>\n    x\n',
        "exit(3)": "^the program exited with code 3.$",
        "import time; time.sleep(20)": "^the program ran for more than 0.5 s, and was stopped.$",
    }.items():
        with pytest.raises(ProgramFailed, match=said):
            python(code)
