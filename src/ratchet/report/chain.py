"""The other runs that a run has a model or data from, and those that they have theirs from."""

from dataclasses import dataclass, field

from ratchet.errors import RatchetError, TransientError
from ratchet.history.references import reference_in, start_of, state_of
from ratchet.history.state import State
from ratchet.recipe import Recipe
from ratchet.recipe.references import Naming, namings
from ratchet.recipe.rewards import JudgeReward, ModelReward
from ratchet.report.origin import recipe_of, shareable
from ratchet.store.entries import Reference
from ratchet.store.objects import Store


@dataclass
class Link:
    reference: Reference
    state: State | None
    """None if the run has been deleted, or cannot be read."""
    uses: list[str] = field(default_factory=list)
    """Such as `the teacher of job.rl`."""

    @property
    def what(self) -> str:
        first, last = self.reference.first_iteration, self.reference.iteration
        if self.reference.use == "model":
            return f"iteration {last}" if last else "its starting model"
        return f"the examples of iteration {last}" if first == last else f"the examples of iterations {first}-{last}"


def earlier_runs(state: State, store: Store) -> list[Link]:
    """Each comes after those that it was made from."""
    links: dict[tuple[str, str, int], Link] = {}

    def add_those_of(user: State, behind: frozenset[str]) -> None:
        recipe = recipe_of(user)
        for naming in namings(recipe):
            reference = reference_in(user, naming.location, naming.use)
            if not reference or reference.run in behind:  # a name may have been deleted and used again
                continue
            if (key := (reference.run, reference.use, reference.iteration)) not in links:
                if earlier := _stored(reference, store):
                    add_those_of(earlier, behind | {reference.run})
                links[key] = Link(reference, earlier)
            if (use := f"{_role(naming)} of {recipe.name}") not in links[key].uses:
                links[key].uses.append(use)

    add_those_of(state, frozenset())
    return list(links.values())


def first_model(state: State) -> str:
    """The model, of no run's making, that all the training behind this run began with."""
    return start.root.location if (start := start_of(state)) and start.root else recipe_of(state).model


def method(state: State) -> str:
    """Where the responses came from, and what was done with them. It follows `trained on`."""
    recipe = recipe_of(state)
    teacher = shareable(recipe.teacher.model) if recipe.teacher else ""
    rewards = ", ".join(reward.name for reward in recipe.score.rewards)
    author = {"data": "the responses in its data", "teacher": f"responses by {teacher}"}
    steps = [author.get(recipe.generate.by, "its own responses"), *[f"scored by {rewards}"] * bool(rewards)]
    from_teacher = f" from {teacher}" * state.distils
    return ", ".join([*steps, f"with the {shareable(recipe.train.loss)} loss{from_teacher}"])


def _stored(reference: Reference, store: Store) -> State | None:
    try:
        state = state_of(store, reference.run)
    except TransientError:
        raise
    except RatchetError:
        return None
    is_checkpoint = reference.use == "model" and reference.iteration
    entry = state.trained.get(reference.iteration)
    return None if is_checkpoint and not (entry and entry.weights == reference.weights) else state


def _role(naming: Naming) -> str:
    if naming.use == "examples":
        return "held-out data" if naming.key.startswith("evaluate.") else "training data"
    kinds = {ModelReward: "a reward model", JudgeReward: "a judge", Recipe: "the start"}
    return kinds.get(type(naming.section), "the teacher")
