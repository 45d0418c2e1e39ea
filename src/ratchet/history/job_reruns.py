"""From the arguments of a job's rerun to its recipe, and the phases that it has from its parent."""

import re
from collections.abc import Sequence

from ratchet.errors import InputError, suggest
from ratchet.history.branch import Branch
from ratchet.history.references import state_of
from ratchet.history.reruns import BEST, place_in
from ratchet.recipe import Recipe
from ratchet.recipe.load import stored_recipe
from ratchet.store.entries import ENDED
from ratchet.store.jobs import JobRecord, read_job
from ratchet.store.journal import run_folder
from ratchet.store.objects import Store


def plan_job_rerun(job: str, start: str, name: str, store: Store, overrides: Sequence[str]) -> tuple[Recipe, JobRecord]:
    """`start` is a phase, which is done afresh, or a place in one such as `rl:2:select`. Later phases follow anew."""
    parent, own = read_job(run_folder(store, job)), read_job(run_folder(store, name))
    assert parent
    if own and (own.parent, own.start) != (job, start):
        raise InputError(f"There is a job '{name}' already, which is not this rerun. Give another --name.")
    if own:
        return stored_recipe(own.recipe, overrides), own
    phase, _, place = start.partition(":")
    if start == BEST and BEST not in parent.runs:
        phase, place = parent.final.name, BEST
    if phase not in (runs := parent.runs):
        hint = f"Begin with one of {', '.join(runs)}." if re.match(r"\d", phase) else suggest(phase, runs)
        raise InputError(f"'{job}' is a job, so --from takes a phase, or PHASE:N:STAGE, and not '{start}'. {hint}")
    earlier = parent.phases[: list(runs).index(phase)]
    for each in earlier:
        if not ((closed := state_of(store, each.run).closed) and closed.state in ENDED):
            raise InputError(f"The phase '{each.name}' of '{job}' has not ended. Start from there, or resume the job.")
    record = JobRecord(recipe={}, phases=earlier, parent=job, start=start, aliases=[*parent.aliases, job])
    if place:
        record.branches = {phase: place_in(runs[phase], place, state_of(store, runs[phase]))}
        branch_of(record, phase, store)
    return stored_recipe(parent.recipe, overrides), record


def branch_of(record: JobRecord, phase: str, store: Store) -> Branch | None:
    parent = record.branches.get(phase)
    return Branch(parent, state_of(store, parent.run), store / parent.run) if parent else None
