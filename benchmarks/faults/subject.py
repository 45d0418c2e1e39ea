"""One run under test: its `ratchet run` processes, and its journal as it grows."""

import os
import shutil
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.faults.scenarios import RECIPES, Scenario
from benchmarks.faults.site import Site
from ratchet.store.location import open_store
from ratchet.workers.lifetime import is_running
from tests.support.s3 import BUCKET

RUN = "campaign"
# Its scratch disk is then a small one of its own, which can really be filled.
SMALL_DISK = [
    "unshare",
    "--map-root-user",
    "--mount",
    "sh",
    "-c",
    'mount -t tmpfs -o size=64m small "$TMPDIR" && exec "$@"',
]


class Subject:
    def __init__(self, site: Site, scenario: Scenario, scratch: Path) -> None:
        self.site = site
        self.scenario = scenario
        self.scratch = scratch
        self.home = site.folder / scenario.name
        shutil.rmtree(self.home, ignore_errors=True)
        self.home.mkdir()
        self.proxy = site.proxy if scenario.on_s3 else None
        self.store = f"s3://{BUCKET}/{uuid.uuid4().hex}" if scenario.on_s3 else str(self.home / "store")
        self.folder = open_store(self.store) / RUN
        self.flows: dict[psutil.Popen, Path] = {}
        """With their logs."""
        self.journal: list[bytes] = []
        """Each entry as it was when first seen."""
        self.work = 0
        self.last_commit = time.monotonic()
        self._replies = -1
        self._seen: set[psutil.Process] = set()

    def start(self) -> None:
        scenario = self.scenario
        environment = os.environ | {"TMPDIR": str(self.scratch), "CAMPAIGN_CALLS": str(self.home / "calls")}
        environment |= {} if scenario.own_server else {"PREFECT_API_URL": self.site.prefect_url()}
        environment |= {"AWS_ENDPOINT_URL": self.proxy.url} if self.proxy else {}
        command = [sys.executable, "-m", "ratchet", "run", str(self.site.recipe), "--store", self.store]
        command += [f"--set={each}" for each in RECIPES[scenario.recipe]]
        command[:0] = [*SMALL_DISK, "sh"] if "fill scratch" in scenario.faults else []
        for _ in range(scenario.writers):
            with (self.home / f"{len(list(self.home.glob('*.log'))):03d}.log").open("wb") as log:
                self.flows[psutil.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT)] = Path(
                    log.name
                )

    def follow(self) -> None:
        """Read the entries that are new."""
        if self.proxy:
            if self._replies == self.proxy.replies:
                return
            self._replies = self.proxy.replies
        while content := self.folder.read([f"journal/{len(self.journal) + 1:06d}.json"])[0]:
            self.journal.append(content)
            if b'\n "iteration":' in content:
                self.work, self.last_commit = self.work + 1, time.monotonic()

    def family(self) -> list[psutil.Process]:
        members = []
        for flow in self.flows:
            with suppress(psutil.Error):
                members += flow.children(recursive=True)
        self._seen |= set(members)
        return [member for member in members if is_running(member)]

    def leftovers(self) -> list[str]:
        """Processes and scratch folders that are still there 15 seconds after the flow has gone."""
        deadline = time.monotonic() + 15
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TMPDIR") == str(self.scratch):
                    self._seen.add(process)
        while (
            left := [*filter(is_running, self._seen), *self.scratch.glob("ratchet-*")]
        ) and time.monotonic() < deadline:
            time.sleep(0.05)
        self._seen.clear()
        return list(map(str, left))

    def logs(self) -> str:
        return "".join(path.read_text(errors="replace") for path in sorted(self.home.glob("*.log")))

    def calls(self) -> list[float]:
        """When the reward function was called."""
        return list(map(float, (self.home / "calls").read_text().split()))
