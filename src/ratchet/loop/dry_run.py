"""All that would refuse a run or a job at its start, without weights and without writing to the store."""

from collections.abc import Callable
from datetime import datetime

from ratchet.history import plan
from ratchet.history.measure import roles_of
from ratchet.history.state import State
from ratchet.loop.driver import require_no_writer
from ratchet.loop.job import JobDriver
from ratchet.loop.opening import opening_entry
from ratchet.preflight.check import check
from ratchet.preflight.fit import require_fit, with_user_code
from ratchet.preflight.inputs import Inputs
from ratchet.preflight.references import fetched
from ratchet.recipe import Recipe
from ratchet.recipe.limits import require_workable_sizes
from ratchet.runtime.launcher import on_one_machine
from ratchet.runtime.workers import start_workers
from ratchet.store.journal import Journal, require_no_job, run_folder
from ratchet.store.objects import Store


def dry_run(recipe: Recipe, name: str, store: Store, attach: Callable[[Recipe], Recipe]) -> bool:
    """Returns whether it has work left. `attach` fills in endpoint blocks."""
    if recipe.phases:
        return JobDriver(recipe, name, store, attach).dry_run()
    journal = Journal(run_folder(store, name))
    require_no_job(journal.folder)
    require_no_writer(journal, state := State().apply(journal.entries))
    recipe = with_user_code(attach(recipe)).model_copy(update={"name": name})
    require_fit(recipe)
    with fetched(recipe, store.url, state, weights=False) as (recipe, _):
        recipe._clock = state.clock or datetime.now().astimezone()
        inputs = Inputs(recipe, state, weights=False)
        opening_entry(recipe, inputs, state, None, store.url)
        if state.opened:  # it has passed the other checks
            return not plan.is_over(state, recipe)
        require_workable_sizes(recipe)
        with start_workers(on_one_machine(recipe), inputs.models, roles_of(recipe)) as workers:
            check(recipe, inputs, workers, weights=False)
    return True
