"""How a batch is split among ranks and micro-batches."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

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


@dataclass(frozen=True)
class TokenBudget:
    """The most tokens in one forward pass."""

    tokens: int
    packed: bool

    def cost(self, items: Sequence[MicroBatchItem]) -> int:
        examples = [example for item in items for example in item.examples]
        lengths = [length for example in examples for length in example.row_lengths]
        padded = len(lengths) * max(lengths)
        if not self.packed:
            return padded
        prompts = {example.prompt_key: len(example.prompt_token_ids) for example in examples}
        distinct = sum(prompts.values()) + sum(len(example.token_ids) for example in examples)
        distinct += sum(len(call.added) for example in examples for call in example.calls)
        return max(distinct, padded // _PADDED_IN_ATTENTION)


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


def assign_to_ranks(items: Sequence[MicroBatchItem], ranks: Ranks, budget: TokenBudget) -> list[list[MicroBatchItem]]:
    """This rank's micro-batches, with empty ones added until it has as many as any other rank.

    The longest come first, so that running out of memory happens at once. Each rank gets a slice of equal cost.
    """
    by_prompt: dict[int, list[MicroBatchItem]] = defaultdict(list)
    for number, item in enumerate(items):
        by_prompt[item.examples[0].prompt_key if budget.packed else number].append(item)
    groups = sorted(by_prompt.values(), key=lambda group: -max(item.longest for item in group))
    costs = [(item, budget.cost([item])) for group in groups for item in group]
    slices: list[list[MicroBatchItem]] = [[] for _ in range(ranks.size)]
    before, total = 0, sum(cost for _, cost in costs)
    for item, cost in costs:
        slices[(before + cost // 2) * ranks.size // total].append(item)
        before += cost
    plans = [list(_fill(each, budget)) for each in slices]
    return plans[ranks.rank] + [[]] * (max(map(len, plans)) - len(plans[ranks.rank]))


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
