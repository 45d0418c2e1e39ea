"""A simulation: the real gate on made-up scores. No model runs.

    python benchmarks/gate.py [RUNS]

Prompts are independent, and each has a difficulty that all checkpoints share. A binary reward changes on about a fifth
of the prompts between two checkpoints. A continuous one lies in [0, 1], and a fifth of the prompts get a new, unrelated
one. An unbounded one is the continuous one times ten, with the bounds kept from the gate. Quality is the true mean,
which the gate never sees.
"""

import sys
from statistics import median

import numpy as np

from ratchet.evaluate.compare import Scale, Scores
from ratchet.evaluate.intervals import mean_interval
from ratchet.history.gate import Gate, Standing
from ratchet.measures import Metrics
from ratchet.recipe.evaluate import Evaluate
from ratchet.recipe.rewards import MathReward, PythonReward

KINDS = ["binary", "continuous", "unbounded"]


def scores(kind, base, quality, generator):
    """Two of these differ on about a fifth of the prompts, or on as many as their qualities demand."""
    size = len(base)
    if kind == "binary":
        moves = max(0.113, abs(quality))  # two such checkpoints differ on 2 * 0.113 * 0.887 of the prompts
        flips = generator.random(size) < np.where(base > 0.5, moves - quality, moves + quality)
        rewards = ((base > 0.5) ^ flips) * 1.0
    else:
        moves = max(0.106, 2.5 * abs(quality))
        mean = 0.5 + quality / moves
        rewards = np.where(generator.random(size) < moves, generator.beta(2 * mean, 2 * (1 - mean), size), base)
    return Scores(rewards[:, None] * (10 if kind == "unbounded" else 1), np.ones(size, bool))


def from_best(kind, best, gain, generator):
    """A fifth of the prompts change, with this gain on average over all."""
    size, old = len(best.answered), best.rewards[:, 0]
    if kind == "binary":
        new = np.where(generator.random(size) < np.where(old, 0.2 - gain, 0.2 + gain), 1 - old, old)
    else:
        # A loss of 15 points on a fifth of the prompts needs them to fall from high rewards.
        unit = 10 if kind == "unbounded" else 1
        changes = generator.random(size) < 0.2 if abs(gain) < 0.09 else old > np.quantile(old, 0.8)
        mean = old[changes].mean() / unit + gain / 0.2 if abs(gain) >= 0.09 else 0.5 + gain / 0.2
        new = np.where(changes, unit * generator.beta(2 * mean, 2 * (1 - mean), size), old)
    return Scores(new[:, None], best.answered)


class Run:
    def __init__(self, kind, prompts, gate, generator):
        self.kind, self.generator, self.base = kind, generator, generator.random(prompts)
        self.gate = Gate(Evaluate(gate=gate), [""] * prompts, int(generator.integers(2**31)))
        self.best, self.best_quality, self.record, self.number = self.checkpoint(0), 0.0, 0.0, 0
        values = self.best.rewards[:, 0].tolist()
        reward = PythonReward(kind="python", function="r.py:f") if kind == "unbounded" else MathReward(kind="math")
        self.scale = Scale.of([reward], Metrics(prompts, None, mean_interval(values), 1, 1, 0))

    def checkpoint(self, quality):
        return scores(self.kind, self.base, quality, self.generator)

    def judge(self, candidate, quality):
        self.number += 1
        standing = Standing(self.best, None, self.scale, 0, self.number, self.record)
        verdicts = (self.gate.judge(candidate, standing, waves + 1) for waves in range(len(self.gate.waves)))
        verdict = next(filter(None, verdicts))
        if verdict.best:
            self.best, self.best_quality, self.record = candidate, quality, max(self.record - verdict.gain, 0)
        elif verdict.leads:
            self.record = verdict.gain
        return verdict


def no_better(run):
    verdicts = [run.judge(run.checkpoint(0), 0) for _ in range(30)]
    return any(each.best for each in verdicts), np.mean([each.prompts for each in verdicts]) / len(run.base)


def sliding(run):
    """Each checkpoint is one point below the one that it was trained from."""
    head = 0.0
    for _ in range(30):
        if run.judge(run.checkpoint(head - 0.01), head - 0.01).accepted:
            head -= 0.01
    return run.best_quality < 0, -head


def gaining(number):
    def case(run):
        run.number = number - 1
        return (run.judge(from_best(run.kind, run.best, 0.05, run.generator), 0.05).best,)

    return case


def losing(run):
    verdict = run.judge(from_best(run.kind, run.best, -0.15, run.generator), -0.15)
    return not verdict.accepted, verdict.prompts


def main():
    runs = int(sys.argv[1]) if sys.argv[1:] else 1000
    share, middle = (lambda values: f"{np.mean(values):.1%}"), (lambda values: f"{median(values):g}")
    promoted, exported = ("runs with a promotion", share), ("exports worse than the start", share)
    slid = "points that training has slid, median", lambda values: f"{100 * median(values):.0f}"
    cases = [
        ("30 checkpoints, none better", no_better, 64, "not_worse", [promoted]),
        ("30 checkpoints, none better", no_better, 64, "proven", [promoted]),
        ("30 checkpoints, none better", no_better, 2000, "proven", [promoted, ("prompts scored", share)]),
        ("30, each a point worse", sliding, 64, "not_worse", [exported]),
        ("30, each a point worse", sliding, 64, "proven", [exported, slid]),
        ("30, each a point worse", sliding, 2000, "proven", [exported, slid]),
        ("5 points better, first checkpoint", gaining(1), 2000, "proven", [("promoted", share)]),
        ("5 points better, tenth checkpoint", gaining(10), 2000, "proven", [("promoted", share)]),
        ("15 points worse", losing, 2000, "proven", [("rejected", share), ("prompts scored, median", middle)]),
    ]
    print(f"| Case | Prompts | Gate | Figure | {' | '.join(KINDS).title()} |\n{'|---' * (4 + len(KINDS))}|")
    for label, case, prompts, gate, figures in cases:
        generator = np.random.default_rng(0)
        results = [[case(Run(kind, prompts, gate, generator)) for _ in range(runs)] for kind in KINDS]
        for index, (name, summary) in enumerate(figures):
            cells = " | ".join(summary([each[index] for each in found]) for found in results)
            print(f"| {label} | {prompts:,} | `{gate}` | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
