"""Takes one run through its faults to its end, and holds it against the unbroken run."""

import json
import random
import re
import signal
import subprocess
import sys
import time
from collections import deque
from contextlib import suppress
from itertools import zip_longest
from typing import Any

import psutil

from benchmarks.faults import moments, work
from benchmarks.faults.injuries import FAULTS, Strike
from benchmarks.faults.subject import RUN, Subject
from ratchet.store.journal import Journal

SECONDS_WITHOUT_WORK = 900
MOST_ERRORS = 4

Result = dict[str, Any]


class Trial:
    def __init__(self, subject: Subject, unbroken: Result | None, seed: int) -> None:
        """`unbroken` is None for the unbroken run itself."""
        scenario = subject.scenario
        self._subject = subject
        self._unbroken = unbroken
        self._expected = [work.Piece(*piece) for piece in unbroken["pieces"]] if unbroken else []
        self._chance = random.Random(f"{seed} {scenario.name}")
        self._faults = [fault for fault, count in scenario.faults.items() for _ in range(count)]
        self._chance.shuffle(self._faults)
        self._moments = deque(moments.draw(self._chance, self._expected, len(self._faults), scenario.stage))
        self._struck: list[Result] = []
        self._errors: list[str] = []
        self._problems: list[str] = []
        self._is_complete = False

    def run(self) -> Result:
        subject = self._subject
        try:
            subject.start()
            while subject.flows or not self._is_complete:
                self._step()
        except TimeoutError as error:
            self._problems.append(str(error))
        finally:
            for flow in subject.flows:
                flow.kill()
                flow.wait()
        return self._verdict()

    def _step(self) -> None:
        subject = self._subject
        self._follow()
        if time.monotonic() - subject.last_commit > SECONDS_WITHOUT_WORK or len(self._errors) > MOST_ERRORS:
            raise TimeoutError("the run does not get on")
        if not subject.flows:
            subject.start()
        for flow in [flow for flow in subject.flows if flow.poll() is not None]:
            self._ended(flow)
        if subject.flows and self._moments and self._is_near(self._moments[0]):
            self._strike_at(self._moments[0])
        if self._expected and subject.work == len(self._expected) and not subject.scenario.own_server:
            subject.site.prefect_url()  # it is back for the flow's last word
        time.sleep(0.01)

    def _follow(self) -> None:
        subject = self._subject
        subject.follow()
        for fault in self._struck:
            if fault["work"] < subject.work:
                fault["pause"] = max(fault["pause"], round(subject.last_commit - fault["since"], 2) * fault["open"])
                fault["since"], fault["work"] = subject.last_commit, subject.work
                fault["open"] = fault is self._struck[-1]

    def _is_near(self, moment: moments.Moment) -> bool:
        """One piece early, since finding a victim takes longer than a tiny piece does."""
        if moment.after is None:
            return True
        has_recovered = not self._struck or self._subject.work > self._struck[-1]["after"]
        return has_recovered and self._subject.work >= moment.after - 1

    def _strike_at(self, moment: moments.Moment) -> None:
        subject = self._subject
        if moment.after is None:
            time.sleep(moment.delay)
        for fault in dict.fromkeys(self._faults):
            if strike := FAULTS[fault](subject, self._chance):
                break
        else:
            time.sleep(0.1)
            return
        subject.family()
        if moment.after is not None:
            deadline = time.monotonic() + 1
            while subject.work < moment.after:
                if time.monotonic() > deadline:
                    return
                time.sleep(0.001)
                self._follow()
            time.sleep(max(subject.last_commit + moment.delay - time.monotonic(), 0))
        with suppress(psutil.NoSuchProcess):
            self._strike(fault, strike)

    def _strike(self, fault: str, strike: Strike) -> None:
        subject = self._subject
        self._follow()
        if subject.work >= len(self._expected):
            return
        strike()
        if fault == "kill flow":
            psutil.wait_procs(subject.flows, timeout=10)
        self._follow()
        is_recovering = bool(self._struck) and self._struck[-1]["after"] == subject.work
        stage = "recovery" if is_recovering else self._expected[min(subject.work, len(self._expected) - 1)].stage
        now = time.monotonic()
        state = {"work": subject.work, "since": now, "open": True, "pause": 0.0}
        self._struck.append({"fault": fault, "stage": stage, "after": subject.work, **state})
        self._faults.remove(fault)
        self._moments.popleft()

    def _ended(self, flow: psutil.Popen) -> None:
        subject = self._subject
        log = subject.flows.pop(flow).read_text(errors="replace")
        if flow.returncode == 0:
            self._is_complete = True
        elif flow.returncode != -signal.SIGKILL:
            said = re.findall(r"^Error: .*", log, re.MULTILINE)
            self._errors.append(" ".join(said) or log[-300:])
            if len(said) != 1 or not re.search(subject.scenario.errors or "$^", said[0]):
                self._problems.append(f"it ended with status {flow.returncode}: {self._errors[-1]}")
        if not subject.flows:
            self._problems += [f"left behind: {each}" for each in subject.leftovers()]

    def _verdict(self) -> Result:
        subject, problems, scenario = self._subject, self._problems, self._subject.scenario
        logs, entries = subject.logs(), Journal(subject.folder).entries
        pieces = work.pieces(subject.folder, entries, exact=scenario.recipe != "vllm")
        keys = [f"journal/{number + 1:06d}.json" for number in range(len(subject.journal))]
        command = [sys.executable, "-m", "ratchet", "verify", RUN, "--store", subject.store]
        verified = subprocess.run(command, capture_output=True, text=True)
        frozen = sum(fault["fault"].startswith("freeze") for fault in self._struck)
        checks = {
            "a committed entry has changed": subject.folder.read(keys) == subject.journal,
            f"ratchet verify says: {verified.stdout}{verified.stderr}": verified.returncode == 0,
            "a traceback was shown": "Traceback" not in logs,
            f"the run ended before these struck: {self._faults}": not self._faults,
            "a frozen process was not named": len(re.findall("is suspended|suspended child", logs)) >= frozen,
            "a stage was started again": "Trying again" not in logs
            or not any("s3" in each for each in scenario.faults),
            "both writers, or neither, wrote": scenario.writers == 1 or len(self._errors) == 1,
        }
        problems += [problem for problem, is_fine in checks.items() if not is_fine]
        pairs = zip_longest(work.comparable(pieces), work.comparable(self._expected))
        if self._unbroken and (first := next((pair for pair in pairs if pair[0] != pair[1]), None)):
            problems.append(f"its work is not the unbroken run's: {json.dumps(first)}")
        replays = re.findall(r"Training again on the examples of iteration ([\d, ]+), which", logs)
        return {
            "faults": [{key: fault[key] for key in ("fault", "stage", "after", "pause")} for fault in self._struck],
            "errors": self._errors,
            "problems": problems,
            "scored_again": [count for count in work.scored_again(entries, sorted(subject.calls())) if count],
            "most_updates_replayed": max((len(each.split(",")) for each in replays), default=0),
            "pieces": pieces,
        }
