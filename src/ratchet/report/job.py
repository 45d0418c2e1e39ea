"""A job's state as plain data: what `ratchet status JOB --json` prints."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from ratchet.errors import InputError
from ratchet.history.guards import measurement
from ratchet.history.references import left_behind, passed_over, start_of, state_of
from ratchet.history.state import State
from ratchet.measures import Evaluation, Metrics, merit_of
from ratchet.report.status import Status, current_status, figure, held_out, with_gain
from ratchet.store import heartbeat
from ratchet.store.entries import ENDED
from ratchet.store.jobs import JobRecord
from ratchet.store.journal import Journal
from ratchet.store.objects import Store


def begun_phases(record: JobRecord, store: Store) -> dict[str, tuple[Journal, State]]:
    """By the phase's name."""
    journals = {each.name: Journal(store / each.run) for each in record.phases}
    states = {name: State().apply(journal.entries) for name, journal in journals.items()}
    return {name: (journals[name], state) for name, state in states.items() if state.opened}


def result_of(record: JobRecord, begun: Mapping[str, tuple[Journal, State]]) -> str | None:
    """The phase that made the job's best model so far. One whose best is its own start has made none."""
    name, names = _last_begun(record, begun), {each.run: each.name for each in record.phases if each.name in begun}
    while name and not (state := begun[name][1]).best and (start := start_of(state)) and start.run in names:
        if start.iteration != begun[names[start.run]][1].best:
            break
        name = names[start.run]
    return name


def _last_begun(record: JobRecord, begun: Mapping[str, object]) -> str | None:
    alike = [each.name for each in record.phases if each.trains_policy == record.final.trains_policy]
    return next((name for name in reversed(alike) if name in begun), None)


def job_status(folder: Store, record: JobRecord, begun: Mapping[str, tuple[Journal, State]], gain: bool) -> Status:
    runs = {}
    for name, (journal, state) in begun.items():
        status = current_status(journal.folder, state)
        runs[name] = with_gain(status, journal.folder, state) if gain else status
    phases: list[Status] = [
        {"phase": each.name, "trains_policy": each.trains_policy}
        | (runs.get(each.name) or {"run": each.run, "state": "pending"})
        for each in record.phases
    ]
    current, best = next((each for each in phases if each["state"] not in ENDED), None), None
    warnings = list(_warnings(phases))
    if (maker := result_of(record, begun)) and (last := _last_begun(record, begun)):
        best = {"phase": maker, "run": runs[maker]["run"], "iteration": runs[maker]["best"]}
        best |= {"measure": runs[last]["measure"], "held_out": figure(held_out(runs[last], runs[last]["best"]))}
        start = _at_the_start(state := begun[last][1], folder.parent)
        best["held_out_at_start"] = start and getattr(start, state.measure)
        best["setbacks"] = setbacks(record, begun, folder.parent)
        warnings += () if current else best["setbacks"]
    return {
        "run": folder.name,
        "state": _state(folder, current["state"]) if current else "complete",
        "message": current and f"It is at the phase '{current['phase']}'. {current.get('message') or ''}".rstrip(),
        "parent": record.parent and {"run": record.parent, "start": record.start},
        "best": best,
        "warnings": warnings,
        "phases": phases,
    }


def setbacks(record: JobRecord, begun: Mapping[str, tuple[Journal, State]], store: Store) -> list[str]:
    """The ways in which the job's best model so far has been measured as worse than its starting model."""
    if not (name := _last_begun(record, begun)):
        return []
    journal, last = begun[name]
    if not (("eval", last.best) in last.evaluated and (start := _at_the_start(last, store))):
        return []
    return list(_against_the_start(start, last, current_status(journal.folder, last)["guards"]))


def _state(folder: Store, of_its_phase: str) -> str:
    """A phase is pending until its workers have loaded their models, which may take minutes."""
    if of_its_phase != "pending":
        return of_its_phase
    return "running" if heartbeat.is_beating(folder) else "interrupted"


def _at_the_start(last: State, store: Store) -> Evaluation | None:
    """The held-out figures of the job's starting model, if some run has measured it as the last phase measures."""
    first = last
    with suppress(InputError):  # a run has been deleted
        if last.phase and last.phase.guards_from:
            first = state_of(store, last.phase.guards_from)
        else:
            while (start := start_of(first)) and (before := state_of(store, start.run)).phase:
                first = before
        assert first.opened and last.opened
        if measurement(first.opened) == measurement(last.opened) and (entry := first.evaluated.get(("eval", 0))):
            return entry.evaluation
    return None


def _against_the_start(start: Evaluation, last: State, guards: Mapping[str, float]) -> Iterator[str]:
    """A phase that measures in another way can lose what no later one wins back. A phase's start passes no gate."""
    best = last.evaluated["eval", last.best].evaluation
    if _fall(start, best) > 0:
        before, after = (getattr(each, last.measure) for each in (start, best))
        yield (
            f"The job's best model is worse than the one that it started from: the held-out {last.measure} went from "
            f"{before:.3f} to {after:.3f}."
        )
    for source, max_drop in () if last.best else guards.items():
        if (fall := _fall(start.sources.get(source), best.sources.get(source))) > max_drop:
            yield f"The job's best model breaks the guard on '{source}': it is {fall:.3f} worse than the start."


def _fall(before: Metrics | None, after: Metrics | None) -> float:
    first, second = (merit_of(each) if each else None for each in (before, after))
    return 0.0 if first is None or second is None else round(first - second, 9)


def _warnings(phases: list[Status]) -> Iterator[str]:
    bests = {each["run"]: each.get("best") for each in phases}
    for each in phases:
        if each["state"] in ENDED and not each["best"]:
            yield passed_over(each["phase"])
        for used in each.get("references", ()):
            best = bests.get(used["run"])
            if used["use"] == "model" and "@" not in used["location"] and best not in (None, used["iteration"]):
                yield left_behind(each["phase"], used["run"], used["iteration"], best or 0)
