"""Under `generate.ahead`: which weights sample an iteration, and how far sampling may be ahead of training.

A checkpoint's verdict waits for the iterations that older weights sample. So the sampler never needs weights from
before head, or rejected ones, and whatever it needs can be rebuilt from head and the examples since.
"""

from collections.abc import Iterable

from ratchet.history.state import State
from ratchet.recipe import Recipe
from ratchet.store.entries import Shard, Snapshot, Table, Update


def upcoming(state: State, recipe: Recipe) -> range:
    """The iteration to train next, and those after it whose weights exist by now."""
    current = state.finished + 1
    is_inherited = current in state.trained and state.trained[current].number < 0  # a rerun cannot rebuild older ones
    last = current if is_inherited else min(current + recipe.generate.lag, recipe.iterations)
    return range(current, max(last, current) + 1)


def weights_for(state: State, recipe: Recipe, iteration: int) -> int:
    """The iteration whose weights sample an upcoming one."""
    return max((each for each in state.unsaved if each < iteration - recipe.generate.lag), default=state.head)


def weights_needed(state: State, recipe: Recipe) -> dict[int, int]:
    """For each upcoming iteration that may have more to sample, whose weights that takes."""

    def is_sampled(iteration: int) -> bool:
        if iteration in state.updates or iteration in state.batches:
            return True
        if recipe.select.refill:
            return False
        last: Table = "examples" if recipe.generate.adaptive else "samples"
        return state.covered(iteration, last) >= recipe.data.prompts_per_iteration

    return {each: weights_for(state, recipe, each) for each in upcoming(state, recipe) if not is_sampled(each)}


def snapshots_needed(state: State) -> list[Snapshot]:
    """Those that spare a replay of the weights that upcoming iterations may take."""
    lag = state.opened.recipe["generate"].get("ahead", 0) if state.opened else 0
    return [snapshot for each in state.unsaved[-lag - 1 :] for snapshot in state.snapshots(each, for_sampler=True)]


def sampled_by(state: State, samples: Iterable[Shard]) -> list[int]:
    """The iterations whose weights wrote these shards. 0 is the starting model."""
    entries = (state.numbered.get(shard.inputs[0]) for shard in samples if shard.inputs)  # the weights come first
    return sorted({entry.iteration if isinstance(entry, Update) else 0 for entry in entries})


def was_rejected(state: State, weights: int, before: int) -> bool:
    """Whether the gate had turned an iteration's weights down by the time that the iteration `before` trained."""
    return weights in state.rejected and any(iteration in state.trained for iteration in range(weights, before))


def is_discarded(state: State, iteration: int) -> bool:
    """Whether the gate rejected the weights behind its batch between its sampling and its training."""
    if not state.rejected:
        return False
    if batch := state.batches.get(iteration):
        rejected = [was_rejected(state, group.weights_from, iteration) for group in batch.groups]
        return bool(rejected) and all(rejected)
    return any(was_rejected(state, each, iteration) for each in sampled_by(state, state.shards(iteration, "samples")))
