"""What became of the answers that a run asked for, from its journal alone."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from ratchet.history import plan
from ratchet.history.lag import is_discarded, was_rejected
from ratchet.history.state import State
from ratchet.history.sums import drops, rows
from ratchet.records import Place
from ratchet.store.entries import Group, Shard, Update

REASONS = {
    "prompt_too_long": "the prompt left no room for a response",
    "prompt_unrenderable": "the chat template refused the prompt",
    "image_unreadable": "an image of the prompt could not be decoded or processed",
    "teacher_refused": "the teacher's endpoint declined the prompt",
    "teacher_error": "the teacher's endpoint always failed on the prompt",
    "teacher_too_long": "it or its prompt exceeds the teacher's context",
    "teacher_unrenderable": "the teacher's chat template refused the prompt",
    "teacher_empty": "the teacher wrote nothing, or only reasoning",
    "teacher_bad_tool_call": "the teacher's tool call could not be read",
    "unscored": "a reward gave no score",
    "cut_off": "it hit the length limit",
    "below_min_reward": "its reward was too low",
    "below_min_margin": "its pair's rewards were too close, or the wrong way round",
    "duplicate": "the same text was already kept",
    "not_top_k": "good enough, but another was kept",
    "tied": "all responses to its prompt scored the same",
    "no_pair": "its prompt gave no pair",
    "not_paired": "other responses made the pair",
    "recipe_changed": "it was in the buffer when a rerun changed the recipe",
    "too_old": "it waited too long in the buffer",
    "rejected_weights": "the gate rejected the weights that sampled it",
    "mostly_cut_off": "too many of its iteration's responses were cut off",
    "tool_calls_unrenderable": "the chat template does not write its tool calls",
    "images_rewritten": "its history was rewritten before its last image",
    "too_long": "it and its prompt exceed the model's context",
    "empty": "it has no tokens",
    "lost_its_pair": "the trainer left out the other response of its pair",
    "past_total_steps": "the schedule ended before its turn",
}


class Usage(NamedTuple):
    """Of a group that the selector kept, or of one of its answers."""

    trained_in: int | None = None
    dropped: str | None = None


@dataclass
class Tally:
    """Every answer that was asked for is counted once."""

    trained: int = 0
    untrained: int = 0
    """Kept, but in the buffer still, or in an iteration that has not trained."""
    pending: int = 0
    """Sampled, but not yet selected from."""
    dropped: Counter[str] = field(default_factory=Counter)

    @property
    def total(self) -> int:
        return self.trained + self.untrained + self.pending + self.dropped.total()


class DropCounts:
    def __init__(self, state: State) -> None:
        self._state = state
        self._buffered: dict[tuple[int, int], Usage] = {}
        waiting: list[Group] = []
        for iteration, batch in sorted(state.batches.items()):
            # The journal names the groups that were served or wait on. Any other has left the buffer.
            for group in [*waiting, *plan.fresh_groups(state, iteration)]:
                reason = "rejected_weights" if was_rejected(state, group.weights_from, iteration) else "too_old"
                if group.iteration == iteration and "mostly_cut_off" in batch.dropped:
                    reason = "mostly_cut_off"
                elif "recipe_changed" in batch.dropped and reason == "too_old":
                    reason = "recipe_changed"
                self._buffered[group.iteration, group.draw] = Usage(dropped=reason)
            for group in (waiting := batch.waiting):
                self._buffered[group.iteration, group.draw] = Usage()
            for group in batch.groups:
                is_rejected = was_rejected(state, group.weights_from, iteration)  # after a batch that was made ahead
                usage = Usage(dropped="rejected_weights") if is_rejected else self._served_in(iteration)
                self._buffered[group.iteration, group.draw] = usage
        # Under `select.accumulate` an answer reaches the trainer many times. The first decides.
        self._left_out = {
            place: reason
            for update in state.updates.values()
            for place, reason in left_out(update).items()
            if self._buffered.get((place.iteration, place.draw), Usage(place.iteration)).trained_in == update.iteration
            or place.is_fixed
        }

    def of(self, examples: Shard, draw: int, k: int) -> Usage:
        reason = self._left_out.get(Place(examples.table == "fixed", examples.iteration, draw, k))
        return Usage(dropped=reason) if reason else self._of_group(examples, draw)

    def _of_group(self, examples: Shard, draw: int) -> Usage:
        if examples.groups:
            return self._buffered.get((examples.iteration, draw)) or self._served_in(examples.iteration)
        batch = self._state.batches.get(examples.iteration)
        if examples.table == "examples" and batch and "mostly_cut_off" in batch.dropped:
            return Usage(dropped="mostly_cut_off")
        if examples.table == "examples" and is_discarded(self._state, examples.iteration):
            return Usage(dropped="rejected_weights")
        return self._served_in(examples.iteration)

    def tally(self) -> Tally:
        tally = Tally()
        for iteration in range(1, self._state.started + 1):
            samples, examples = (self._state.shards(iteration, table) for table in ("samples", "examples"))
            tally.dropped += drops([*samples, *examples])
            tally.pending += rows(samples) - rows(examples) - drops(examples).total()
            for shard in examples:
                for draw, count in [(each.draw, each.rows) for each in shard.groups] or [(shard.start, shard.rows)]:
                    usage = self._of_group(shard, draw)
                    if usage.dropped:
                        tally.dropped += Counter({usage.dropped: count})
                    elif usage.trained_in:
                        tally.trained += count
                    else:
                        tally.untrained += count
        unfit = Counter(reason for place, reason in self._left_out.items() if not place.is_fixed)
        tally.trained -= unfit.total()
        tally.dropped += unfit
        return tally

    def _served_in(self, iteration: int) -> Usage:
        return Usage(iteration if iteration in self._state.updates and iteration not in self._state.skipped else None)


def left_out(update: Update) -> dict[Place, str]:
    """The answers that the trainer was given and could not use, each with the reason."""
    return {place: reason for reason, places in update.left_out.items() for place in places}
