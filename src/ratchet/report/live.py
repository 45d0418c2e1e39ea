"""A run or a job, followed while it is written. A look that finds nothing new costs two small reads for each run."""

import time
from collections.abc import Iterator
from datetime import UTC, datetime

from ratchet.history.state import State
from ratchet.report.job import job_status
from ratchet.report.status import Status, current_status, run_status, with_gain
from ratchet.store import heartbeat
from ratchet.store.entries import ENDED
from ratchet.store.jobs import JobRecord, read_job
from ratchet.store.journal import Journal, NoSuchRun, existing_journal, run_folder
from ratchet.store.objects import Store

SECONDS_BETWEEN_LOOKS = 2.0


class LiveRun:
    def __init__(self, journal: Journal) -> None:
        self.journal, self.state = journal, State()

    def look(self) -> bool:
        """Reads the new entries, and returns whether the run is still being written."""
        self._catch_up()
        if (opened := self.state.opened) and not self.state.closed and heartbeat.is_alive(self.journal.folder, opened):
            return True
        self._catch_up()  # the writer may have closed the run and left just now
        return self.state.opened is not opened and not self.state.closed

    def changes(self) -> Iterator[bool]:
        """Whether it is being written: at once, whenever `state` has changed, and at the end."""
        seen = -1
        while self.look():
            if seen != (seen := self.state.entries):
                yield True
            pause()
        yield False

    def _catch_up(self) -> None:
        self.journal.refresh()
        self.state.apply(self.journal.entries[self.state.entries :])


def live_run(store: Store, name: str) -> LiveRun:
    try:
        return LiveRun(existing_journal(store, name))
    except NoSuchRun as error:
        raise NoSuchRun(f"{error} If it is starting, try again in a moment.") from None


def statuses(store: Store, name: str) -> Iterator[Status]:
    """The status now and after each change. The last is that of a run or job that nobody writes, with its gain."""
    if record := read_job(folder := run_folder(store, name)):
        yield from _of_a_job(folder, record)
        return
    run = live_run(store, name)
    for is_live in run.changes():
        yield (
            run_status(name, run.state, True)
            if is_live
            else with_gain(current_status(folder, run.state), folder, run.state)
        )


def _of_a_job(folder: Store, record: JobRecord) -> Iterator[Status]:
    runs = {each.name: LiveRun(Journal(folder.parent / each.run)) for each in record.phases}
    seen = -1
    while True:
        is_live = _look_at_job(folder, list(runs.values()))
        begun = {name: (run.journal, run.state) for name, run in runs.items() if run.state.opened}
        if not is_live:
            yield job_status(folder, record, begun, gain=True)
            return
        if seen != (seen := sum(run.state.entries for run in runs.values())):
            yield job_status(folder, record, begun, gain=False) | {"state": "running"}
        pause()


def _look_at_job(folder: Store, phases: list[LiveRun]) -> bool:
    """Looks only at the first phase that has not ended."""
    ended = None
    for run in phases:
        if not (run.state.closed and run.state.closed.state in ENDED) and run.look():
            return True
        if not run.state.opened:  # it may be loading its models, and the job's first beat may be yet to come
            age = (datetime.now(UTC) - ended.time).total_seconds() if ended else float("inf")
            return heartbeat.is_beating(folder) or age < 2 * heartbeat.SECONDS_BETWEEN_BEATS
        if not ((ended := run.state.closed) and ended.state in ENDED):
            return False
    return False


def pause() -> None:
    time.sleep(SECONDS_BETWEEN_LOOKS)
