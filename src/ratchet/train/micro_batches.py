"""How a batch is split among ranks and micro-batches."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter

from ratchet.records import Example
from ratchet.train.long_episodes import split_episode
from ratchet.train.ranks import Ranks

BatchItem = tuple[Example, ...]
"""What `train.batch_size` counts: one response, or a pair."""

_PADDED_IN_ATTENTION = 4
"""Packed sequences are still padded within attention, where this many tokens take less memory than one elsewhere."""


@dataclass(frozen=True)
class MicroBatchItem:
    """Examples that go through the model together, and every item of the batch that they are in."""

    examples: list[Example]
    batch_items: list[BatchItem]

    @property
    def longest(self) -> int:
        return max(length for example in self.examples for length in example.row_lengths)

    @property
    def is_partial(self) -> bool:
        """Whether its losses need other examples too, or other rows, whose log-probs must then be computed first."""
        return any(example not in self.examples for pair in self.batch_items for example in pair)


MicroBatch = list[MicroBatchItem]
Round = list[MicroBatch]
"""One micro-batch for each rank."""


@dataclass(frozen=True)
class TokenBudget:
    """The most tokens in one forward pass."""

    tokens: int
    packed: bool

    def cost(self, items: Sequence[MicroBatchItem]) -> int:
        """In memory."""
        return max(self.computed(items), _padded(items) // _PADDED_IN_ATTENTION)

    def computed(self, items: Sequence[MicroBatchItem]) -> int:
        if not self.packed:
            return _padded(items)
        examples = [example for item in items for example in item.examples]
        prompts = {example.prompt_key: len(example.prompt_token_ids) for example in examples}
        added = sum(len(call.added) for example in examples for call in example.calls)
        return sum(prompts.values()) + sum(len(example.token_ids) for example in examples) + added


def _padded(items: Sequence[MicroBatchItem]) -> int:
    lengths = [length for item in items for example in item.examples for length in example.row_lengths]
    return len(lengths) * max(lengths)


def parts_of(example: Example, budget: TokenBudget) -> list[Example]:
    return split_episode(example, budget.tokens, lambda each: budget.cost([MicroBatchItem([each], [])]))


def split_batch(batch: Sequence[BatchItem], budget: TokenBudget) -> Iterator[MicroBatchItem]:
    """Each example comes once, however many pairs it is in.

    A group of pairs that exceeds the budget is split into single responses. Each then takes its gradient with the
    others held constant, and those partial gradients add up to the whole. An episode of many rows is split likewise.
    """
    for item in _join_pairs(batch):
        parts = [(example, part) for example in item.examples for part in parts_of(example, budget)]
        is_whole = all(example is part for example, part in parts)
        if is_whole and (len(parts) <= 2 or budget.cost([item]) <= budget.tokens):
            yield item
        else:
            for example, part in parts:
                yield MicroBatchItem([part], [pair for pair in item.batch_items if example in pair])


def assign_to_ranks(items: Sequence[MicroBatchItem], ranks: Ranks, budget: TokenBudget) -> list[MicroBatch]:
    """This rank's micro-batches. Every rank has as many, and some may be empty."""
    return [side_by_side[ranks.rank] for side_by_side in plan_rounds(items, ranks.size, budget)]


def plan_rounds(items: Sequence[MicroBatchItem], ranks: int, budget: TokenBudget) -> list[Round]:
    """The longest come first, so that running out of memory happens at once.

    Sharded ranks wait for each other at every layer, so a round takes as long as its largest micro-batch. Keeping a
    prompt's responses together saves computing it again, and parting them evens the ranks out: the quicker plan wins.
    """
    by_prompt: dict[int, list[MicroBatchItem]] = defaultdict(list)
    for number, item in enumerate(items):
        by_prompt[item.examples[0].prompt_key if budget.packed else number].append(item)
    groups = sorted(by_prompt.values(), key=lambda group: -max(item.longest for item in group))
    if ranks == 1:
        return [[each] for each in _fill([item for group in groups for item in group], budget)]
    share = min(budget.tokens, sum(map(budget.computed, groups)) // ranks)
    limits = [TokenBudget(tokens, budget.packed) for tokens in (budget.tokens, share // 2, 0)]
    plans = (list(_rounds([part for each in groups for part in _fill(each, most)], ranks, budget)) for most in limits)
    return min(plans, key=lambda plan: duration(plan, budget))


def duration(plan: Sequence[Round], budget: TokenBudget) -> int:
    """In tokens."""
    return sum(max(budget.computed(each) for each in side_by_side if each) for side_by_side in plan)


def _rounds(parts: Sequence[MicroBatch], ranks: int, budget: TokenBudget) -> Iterator[Round]:
    """Each rank starts with one of the largest parts, and is filled up with the largest that fit."""
    left = sorted(((budget.cost(part), part) for part in parts), key=itemgetter(0))
    while left:
        total = sum(cost for cost, _ in left)
        even_share = math.ceil(total / ranks / math.ceil(total / ranks / budget.tokens))
        limit = max(left[-1][0], even_share)
        side_by_side = [list(left.pop()[1]) if left else [] for _ in range(ranks)]
        for micro_batch in filter(None, side_by_side):
            while fitting := bisect_right(left, limit - budget.cost(micro_batch), key=itemgetter(0)):
                if budget.cost(micro_batch + left[fitting - 1][1]) > limit:  # through padding
                    break
                micro_batch += left.pop(fitting - 1)[1]
        yield side_by_side


def _join_pairs(batch: Sequence[BatchItem]) -> Iterator[MicroBatchItem]:
    """Neighbouring pairs of one group together, and any other item alone."""
    joined: list[list[BatchItem]] = []
    for item in batch:
        if joined and len(item) > 1 and joined[-1][0][0].group == item[0].group:
            joined[-1].append(item)
        else:
            joined.append([item])
    return (MicroBatchItem(list(dict.fromkeys(each for item in items for each in item)), items) for items in joined)


def _fill(items: Sequence[MicroBatchItem], budget: TokenBudget) -> Iterator[list[MicroBatchItem]]:
    """An item that exceeds the budget goes alone."""
    micro_batch: list[MicroBatchItem] = []
    for item in items:
        if micro_batch and budget.cost([*micro_batch, item]) > budget.tokens:
            yield micro_batch
            micro_batch = []
        micro_batch.append(item)
    if micro_batch:
        yield micro_batch
