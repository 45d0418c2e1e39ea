"""Whose held-out scores a run's guards compare with: those of its own starting model, or of its job's."""

import logging

from ratchet.evaluate.conditions import sampling_conditions
from ratchet.history.invalidation import under
from ratchet.history.references import state_of
from ratchet.history.state import State
from ratchet.recipe import Recipe
from ratchet.recipe.base import HOW_TO_RUN, LOCATION
from ratchet.recipe.evaluate import HELD_OUT
from ratchet.store.entries import Opened
from ratchet.store.objects import Store

log = logging.getLogger(__name__)


def measurement(opened: Opened) -> object:
    """Equal for two runs whose held-out scores of one model would be the same, prompt by prompt."""
    recipe = Recipe.model_validate(opened.recipe)
    rewards = f"{'evaluate' if recipe.evaluate.rewards else 'score'}.rewards"
    contents = [
        (key.removeprefix(rewards), each.digest, each.rows, each.rules)
        for key, each in opened.fingerprints.items()
        if under([key], "evaluate.sources", HELD_OUT, rewards)
    ]
    settings = [
        (key, getattr(section, name))
        for each in (*recipe.evaluation_rewards, *recipe.evaluate.sources)
        for key, section, name, declared in each.walk()
        if HOW_TO_RUN not in declared.metadata and LOCATION not in declared.metadata
    ]
    seed = recipe.evaluation_sampling.temperature and recipe.seed
    return opened.measure, sampling_conditions(recipe), seed, contents, settings


def job_start(state: State, store: Store) -> tuple[Store, State] | None:
    """The run that has the scores of the job's starting model, unless this one has come to measure in another way."""
    if not ((phase := state.phase) and phase.guards_from and not phase.only_evaluates):
        return None
    other = state_of(store, phase.guards_from)
    assert state.opened and other.opened
    if measurement(other.opened) == measurement(state.opened):
        return store / phase.guards_from, other
    log.warning("'%s' measures in another way, so the guards compare with this run's own start.", phase.guards_from)
    return None
