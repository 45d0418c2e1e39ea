"""A phase that joins a job late must not hold out what an earlier one trains on."""

from collections.abc import Iterator
from functools import partial

from ratchet.blend.pool import answered
from ratchet.errors import InputError
from ratchet.history.state import State
from ratchet.preflight.inputs import Inputs
from ratchet.records import Prompt
from ratchet.store.entries import Shard
from ratchet.store.objects import Store
from ratchet.store.tables import decode, image_reader


def require_untrained(held_out: set[bytes], folder: Store, state: State, inputs: Inputs | None) -> None:
    """By the run in `folder`: in what it has drawn, or with the `inputs` of one that goes on, in all that it may."""
    if not (doubtful := held_out - (state.phase.identities if state.phase else set())):
        return
    from_data = state.opened is not None and state.opened.recipe["generate"].get("by") == "data"
    pools = [*inputs.training, *inputs.fixed] if inputs else []
    for prompt in (each for pool in pools for each in pool.prompts) if inputs else _drawn(folder, state):
        if not doubtful.isdisjoint(answered(prompt, from_data)):
            raise InputError(
                f"The held-out prompts include {prompt.prompt_id}, which the run '{folder.name}' has among its "
                "training data. Name others in evaluate.sources or evaluate.test, or start anew under another --name."
            )


def _drawn(folder: Store, state: State) -> Iterator[Prompt]:
    images = partial(image_reader, folder, state.images)
    for entry in state.counting:
        if isinstance(entry, Shard) and entry.table in ("prompts", "fixed"):
            yield from decode(folder.read_checked(entry.file), images)
