"""python -m benchmarks.ranks: the share of eight ranks' time that goes into tokens. A simulation on the real planner.

Ranks wait for each other at every micro-batch, and a micro-batch takes time in proportion to its tokens. "Busy" is the
share not spent waiting. "Useful" also leaves out computing a prompt more than once.
Lengths are log-normal, cut at 4,096 tokens.
"""

import random
from statistics import fmean

from ratchet.records import Example
from ratchet.train.micro_batches import MicroBatchItem, TokenBudget, assign_to_ranks
from ratchet.train.ranks import Ranks

RANKS, GROUP, SEEDS = 8, 8, 3
WORK = {"long responses": (200, 6.5, 1.0), "short responses": (200, 5.3, 0.7), "long prompts": (1500, 4.0, 0.7)}
"""A prompt's tokens, and the mean and deviation of the logarithm of a response's."""


def shares(size, tokens, seed, prompt, mean, deviation):
    chance, budget = random.Random(seed), TokenBudget(tokens, packed=True)
    lengths = [min(int(chance.lognormvariate(mean, deviation)) + 1, 4096) for _ in range(size)]
    items = [MicroBatchItem([Example([k // GROUP] * prompt, [0] * length)], []) for k, length in enumerate(lengths)]
    plans = [assign_to_ranks(items, Ranks(rank, RANKS), budget) for rank in range(RANKS)]
    rounds = [[budget.computed(each) for each in together if each] for together in zip(*plans, strict=True)]
    spent = RANKS * sum(map(max, rounds))
    return sum(map(sum, rounds)) / spent, (sum(lengths) + prompt * size // GROUP) / spent


def main():
    print("| Work | Responses a step | micro_batch_tokens | Busy | Useful |\n|---|---|---|---|---|")
    for name, shape in WORK.items():
        for size, tokens in [(32, 2048), (256, 2048), (2048, 2048), (256, 16384), (2048, 16384)]:
            busy, useful = map(fmean, zip(*(shares(size, tokens, seed, *shape) for seed in range(SEEDS)), strict=True))
            print(f"| {name} | {size} | {tokens} | {busy:.0%} | {useful:.0%} |")


if __name__ == "__main__":
    main()
