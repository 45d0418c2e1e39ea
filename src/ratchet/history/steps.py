"""How far a run is along its learning-rate schedule."""

from ratchet.history.state import State
from ratchet.recipe import Recipe
from ratchet.recipe.train import Train
from ratchet.store.entries import Update


def steps_behind(state: State, iteration: int) -> int:
    """The optimizer steps that made an iteration's weights, with those that a rerun inherited.

    Steps that the gate rejected are in no later weights, so the schedule takes them again.
    """
    total, update = 0, state.updates.get(iteration)
    while update:
        source = state.numbered.get(update.inputs[0]) if update.inputs else None  # the weights come first
        base = source if isinstance(source, Update) else None
        total, update = total + (update.own_steps or update.steps - (base.steps if base else 0)), base
    return total


def schedule_is_over(state: State, settings: Train, more: int = 0) -> bool:
    """Whether it is, after so many `more` steps. With `restart`, each iteration has a schedule of its own."""
    if settings.schedule == "constant" or settings.restart or settings.total_steps is None:
        return False
    return steps_behind(state, state.latest) + more >= settings.total_steps


def ended_early(state: State, recipe: Recipe) -> str | None:
    """What to say of a run that the schedule has ended before its last iteration."""
    if state.finished >= recipe.iterations or not schedule_is_over(state, recipe.train):
        return None
    return (
        f"The {recipe.train.schedule} schedule has reached train.total_steps, {recipe.train.total_steps:,}, in "
        f"iteration {state.finished} of {recipe.iterations}. To go on, rerun from iteration {state.finished + 1} with "
        "a higher one."
    )
