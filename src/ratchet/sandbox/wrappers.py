"""Starts the launcher under bubblewrap, under a command of the user's, or under nothing."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ratchet.errors import InputError
from ratchet.recipe.sandbox import SandboxSettings
from ratchet.sandbox import seccomp
from ratchet.sandbox.mounts import PACKAGES, PYTHON, mounts

NOBODY = 65534
ENVIRONMENT = {
    "LC_ALL": "C.UTF-8",
    "PYTHONHASHSEED": "0",  # a set's order, and so a verdict, is the same each time
    # Each thread and each arena would take its share of the limits.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",
}
OTHER_WAYS = "Or name another command in sandbox.wrapper, or set that to none to run the model's programs unconfined."
_INSTALL = "Install it with `apt-get install bubblewrap` or `micromamba install -c conda-forge bubblewrap`."
_ARGUMENTS = ("-s", "-B", "-X", "utf8", "-c", Path(__file__).with_name("launcher.py").read_text())
_OF_A_WRAPPER = ("PATH", "HOME", "XDG_RUNTIME_DIR", "DOCKER_HOST", "LD_LIBRARY_PATH")


class Started(NamedTuple):
    process: subprocess.Popen[bytes]
    first_inside: int | None = None
    """The id of the process whose end is that of the whole sandbox."""


class Wrapper:
    user: int | None = None
    """Whom the launcher is to become."""
    path: Sequence[str] = ()
    """Where it finds more packages."""
    counts_processes = False
    """Whether the kernel's count of a user's processes is that of one sandbox alone."""
    advice = ""

    def __init__(self, settings: SandboxSettings) -> None:
        words = [] if isinstance(settings.wrapper, str) else settings.wrapper
        if words and not shutil.which(words[0]):
            raise InputError(f"sandbox.wrapper names '{words[0]}', and there is no such command.")
        self._command = [*words, (words and settings.python) or sys.executable, *_ARGUMENTS]

    def start(self, stack: ExitStack, spare_bytes: int, **streams: Any) -> Started:
        """`stack` takes what must outlast the process. The disk has `spare_bytes` beyond its limit."""
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="ratchet-", ignore_cleanup_errors=True))
        env = {name: os.environ[name] for name in _OF_A_WRAPPER if name in os.environ} | ENVIRONMENT
        return Started(subprocess.Popen(self._command, cwd=folder, env=env, start_new_session=True, **streams))


class Bubblewrap(Wrapper):
    path = (PACKAGES,)
    advice = f" It needs user namespaces, which containers and Ubuntu 24.04 refuse by default. {OTHER_WAYS}"

    def __init__(self, settings: SandboxSettings) -> None:
        if sys.platform != "linux" or platform.machine() not in seccomp.ARCHITECTURES:
            raise InputError(f"The sandbox needs bubblewrap, on Linux for x86-64 or ARM64. {OTHER_WAYS}")
        if not (command := shutil.which("bwrap") or shutil.which("bwrap", path=Path(PYTHON).parent)):
            raise InputError(f"The sandbox needs bubblewrap, and there is no bwrap command. {_INSTALL} {OTHER_WAYS}")
        version = subprocess.run([command, "--version"], capture_output=True, text=True).stdout.strip()
        if (0,) < _numbers(version) < (0, 7):
            raise InputError(f"The sandbox needs bubblewrap 0.7 or later, and {command} is {version}. {_INSTALL}")
        self.user = NOBODY if os.getuid() == 0 and _has_nobody() else None
        self.counts_processes = _numbers(platform.release()) >= (5, 14)
        self._disk_bytes = settings.disk_mb * 2**20
        self._filter = seccomp.filter_for(platform.machine())
        self._command = [command, "--unshare-all", "--unshare-user", "--die-with-parent", "--new-session"]
        self._command += ["--as-pid-1", "--hostname", "sandbox", "--cap-drop", "ALL"]
        if self.user:  # the launcher loses both when it uses them
            self._command += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
        self._files = list(mounts(settings.packages))

    def start(self, stack: ExitStack, spare_bytes: int, **streams: Any) -> Started:
        with ExitStack() as pipes:
            (rules, to_rules), (info, to_info), (hold, to_hold) = (pipe(pipes) for _ in range(3))
            with to_rules:
                to_rules.write(self._filter)
            given = {"--seccomp": rules, "--info-fd": to_info} | ({"--userns-block-fd": hold} if self.user else {})
            command = [*self._command, *(word for flag, end in given.items() for word in (flag, str(end.fileno())))]
            command += ["--perms", "1777", "--size", str(self._disk_bytes + spare_bytes), "--tmpfs", "/tmp"]
            command += [*self._files, "--remount-ro", "/", "--chdir", "/tmp", "--", PYTHON, *_ARGUMENTS]
            descriptors = [end.fileno() for end in given.values()]
            process = subprocess.Popen(
                command, env=ENVIRONMENT, start_new_session=True, pass_fds=descriptors, **streams
            )
            to_info.close()
            first_inside = json.loads(said)["child-pid"] if (said := info.read()) else None
            if self.user and first_inside:
                _map_users(first_inside)
            to_hold.close()
            return Started(process, first_inside)


def wrapper_for(settings: SandboxSettings) -> Wrapper:
    return Bubblewrap(settings) if settings.wrapper == "bubblewrap" else Wrapper(settings)


def pipe(stack: ExitStack) -> tuple[BinaryIO, BinaryIO]:
    """The end to read and the end to write, as files, so that closing one twice does no harm."""
    reading, writing = os.pipe()
    return stack.enter_context(os.fdopen(reading, "rb", 0)), stack.enter_context(os.fdopen(writing, "wb", 0))


def _map_users(pid: int) -> None:
    """Root sets the sandbox up, since Python may lie in its home folder. bubblewrap itself would map only that user."""
    for name in ("uid_map", "gid_map"):
        own = os.getgid() if name == "gid_map" else 0
        Path(f"/proc/{pid}/{name}").write_text("".join(f"{each} {each} 1\n" for each in {own, NOBODY}))


def _has_nobody() -> bool:
    """In a rootless container there may be no other user. Its root is not the kernel's, and limits bind it."""
    maps = (Path(f"/proc/self/{name}").read_text().splitlines() for name in ("uid_map", "gid_map"))
    return all(
        any(int(first) <= NOBODY < int(first) + int(count) for first, _, count in map(str.split, lines))
        for lines in maps
    )


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
