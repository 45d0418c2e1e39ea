"""Under `generate.by: data`: how passes over the rows are cut into iterations."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import ceil

from ratchet.history.state import State
from ratchet.recipe import Recipe

ITERATIONS_IN_A_PASS = 4
MOST_ROWS = 16_384
"""In an iteration, by default. The flow and every rank hold them in memory."""


@dataclass(frozen=True)
class Passes:
    """No iteration reaches from one pass into the next."""

    recipe: Recipe
    rows: int
    """In one pass."""

    @classmethod
    def of(cls, state: State, recipe: Recipe) -> "Passes":
        assert state.opened
        sources = (each for key, each in state.opened.fingerprints.items() if key.startswith("data.sources."))
        return cls(recipe, sum(each.rows or 0 for each in sources))

    @property
    def rows_per_iteration(self) -> int:
        """By default whole batches, so that only the last step of a pass is a small one."""
        batch = self.recipe.train.batch_size
        batches = min(ceil(self.rows / ITERATIONS_IN_A_PASS / batch), max(MOST_ROWS // batch, 1))
        return self.recipe.data.rows_per_iteration or batches * batch

    def size_at(self, drawn: int) -> int:
        """Of the iteration after so many rows. A rest of less than a batch joins the iteration before it."""
        left, size = self.rows - drawn % self.rows, self.rows_per_iteration
        return left if left < size + min(size, self.recipe.train.batch_size) else size

    def sizes(self, drawn: int = 0) -> Iterator[int]:
        """Of the iterations that remain after so many rows."""
        while drawn < self.rows * self.recipe.train.epochs:
            yield (size := self.size_at(drawn))
            drawn += size

    def steps(self, sizes: Iterable[int]) -> int:
        """If no row is dropped."""
        return sum(ceil(size / self.recipe.train.batch_size) for size in sizes)


def rows_drawn(state: State) -> int:
    """From the present sources. A rerun with others begins its passes anew."""
    return sum(state.cursors.get("prompts", {}).values())


def with_iterations(recipe: Recipe, state: State) -> Recipe:
    """The recipe with as many iterations as its passes take. Any other is left as it is."""
    if recipe.generate.by != "data" or not state.opened:
        return recipe
    begun = max(state.finished, 0)
    begun += bool(state.covered(begun + 1, "prompts"))
    left = sum(1 for _ in Passes.of(state, recipe).sizes(rows_drawn(state)))
    return recipe.model_copy(update={"iterations": begun + left})


def steps_shape_the_rate(recipe: Recipe) -> bool:
    """If so, more passes would change the learning rate of steps that have been taken."""
    return recipe.train.schedule != "constant" and recipe.train.total_steps is None


def for_the_trainer(recipe: Recipe, state: State) -> Recipe:
    """The trainer goes over an iteration's rows once, and its schedule spans all passes."""
    if recipe.generate.by != "data":
        return recipe
    passes, inherited = Passes.of(state, recipe), {at: each for at, each in state.updates.items() if each.number < 0}
    begun = (state.covered(each, "prompts") for each in range(1, state.started + 1) if each not in inherited)
    steps = sum(each.own_steps or 0 for each in inherited.values())
    steps += passes.steps([*begun, *passes.sizes(rows_drawn(state))])
    settled = {"epochs": 1, "total_steps": recipe.train.total_steps or steps}
    return recipe.model_copy(update={"train": recipe.train.model_copy(update=settled)})
