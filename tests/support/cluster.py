"""A real Ray cluster on loopback, whose nodes cannot see each other's files or those of the tests."""

import os
import shlex
import subprocess
import sys
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import psutil

from ratchet.workers.lifetime import OwnedProcess, scratch_folder
from ratchet.workers.watch import family
from tests.support.processes import free_ports, running, unavailable, wait_for

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, or Ray finds its address by a socket toward 8.8.8.8
    "RAY_enable_metrics_collection": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": os.urandom(16).hex(),
}
"""For the nodes and for whatever joins them."""

_BRISK = {
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_worker_niceness": "0",  # 15 by default, at which the tests beside these starve them
}
_PRIVATE_MOUNTS = ["unshare", "--map-root-user", "--mount"]


class Nodes:
    def __init__(self, folder, hidden):
        self.folder = folder
        self._hidden = hidden
        [self._port] = free_ports(1)
        self.address = f"127.0.0.1:{self._port}"
        self._nodes = {}
        (folder / "own").mkdir()
        (folder / "nsswitch.conf").write_text("hosts: files\n")  # torch asks DNS for the name of a rank's address

    def add(self, name, gpus, cpus):
        """The first is the head. Each has its own disk under the same path, and no AWS keys."""
        disks, own, ray = self.folder / "disks", self.folder / "own", self.folder / name
        (disks / name).mkdir(parents=True)
        mounts = [["--bind", disks / name, own], *(["-t", "tmpfs", "none", each] for each in (disks, *self._hidden))]
        mounts.append(["--bind", self.folder / "nsswitch.conf", "/etc/nsswitch.conf"])
        script = "".join(f"mount {shlex.join(map(str, each))} && " for each in mounts) + 'exec "$@"'
        node = [sys.executable, "-P", Path(__file__).with_name("ray_node.py"), ray, gpus, cpus, self._port]
        environment = {key: value for key, value in os.environ.items() if not key.endswith(("_KEY_ID", "_KEY"))}
        for variable in ("AWS_ENDPOINT_URL", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"):
            environment.pop(variable, None)
        with (self.folder / f"{name}.log").open("wb") as log:
            started = self._nodes[name] = OwnedProcess(
                [*_PRIVATE_MOUNTS, "sh", "-c", script, "sh", *map(str, node), *(() if self._nodes else ["head"])],
                env=environment | QUIET | _BRISK | {"TMPDIR": str(own)},
                cwd=own,
                stdout=log,
                stderr=log,
            )
        wait_for(lambda: (ray / "ready").exists() or started.process.poll() is not None)
        assert (ray / "ready").exists(), Path(log.name).read_text()

    @property
    def names(self):
        return list(self._nodes)

    def processes(self, *names):
        return running(family(self._nodes[name].process.pid for name in names or self._nodes))

    def workers(self, *names):
        found = []
        for process in self.processes(*names):
            with suppress(psutil.Error):
                found += [process] if "ratchet.workers.child" in process.cmdline() else []
        return found

    def disk(self, name):
        return self.folder / "disks" / name

    def kill(self, *names):
        """As a power cut does: nothing on the node sees another thing die."""
        processes = self.processes(*names)
        for action in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                with suppress(psutil.Error):
                    action(process)
        for name in names or self.names:
            self._nodes.pop(name).stop()


@contextmanager
def ray_nodes(hidden):
    """`hidden` are folders that are empty on the nodes."""
    if not find_spec("ray"):
        unavailable("Ray is not installed")
    if sys.platform != "linux" or subprocess.run([*_PRIVATE_MOUNTS, "true"]).returncode:
        unavailable("nodes with disks of their own need mount namespaces")
    with scratch_folder("/tmp") as folder:  # the paths of Ray's sockets must be short
        nodes = Nodes(folder, hidden)
        try:
            yield nodes
        finally:
            nodes.kill()
