"""A simulation: how often does one candidate become best, by how much better it really is?

    python benchmarks/gate_luck.py

No model runs. Each prompt is drawn independently, and is right or wrong. Best and the candidate disagree on a given
share of the prompts on average, split so that their true accuracies differ as given. Ratchet's own gate then judges.
"""

import random

from ratchet.evaluate.compare import Scale, Scores
from ratchet.evaluate.intervals import within_noise
from ratchet.history.gate import Gate, Standing
from ratchet.recipe.evaluate import Evaluate
from ratchet.records import Sample

TRIALS = 4000


def simulate(prompts, disagreement, difference, generator):
    """The shares of candidates that become best, and that do so with no mark."""
    answers = [
        [Sample(prompt_id=str(draw), source="", prompt="", draw=draw, response="", reward=each) for each in (0.0, 1.0)]
        for draw in range(prompts)
    ]
    chances = [(disagreement + difference) / 2, (disagreement - difference) / 2, 1 - disagreement]
    gate, wins, unmarked = Gate(Evaluate(), [""] * prompts, seed=0), 0, 0
    for _ in range(TRIALS):
        outcomes = generator.choices([(1, 0), (0, 1), (1, 1)], chances, k=prompts)
        candidate, best = ([answers[draw][pair[side]] for draw, pair in enumerate(outcomes)] for side in (0, 1))
        standing = Standing(Scores.of(best, prompts, 1), None, Scale(1, clips=False))
        verdict = gate.judge(Scores.of(candidate, prompts, 1), standing, waves=1)
        wins += verdict.best
        unmarked += verdict.best and not within_noise(verdict.gain, verdict.interval, prompts)
    return wins / TRIALS, unmarked / TRIALS


def main():
    generator = random.Random(0)
    print("| Prompts | They disagree on | The candidate is really | It becomes best | It does so unmarked |")
    print("|---|---|---|---|---|")
    for prompts, disagreement in [(64, 0.5), (64, 0.25), (500, 0.25)]:
        for label, difference in {"5 points worse": -0.05, "equal": 0, "5 points better": 0.05}.items():
            wins, unmarked = simulate(prompts, disagreement, difference, generator)
            print(f"| {prompts} | {disagreement:.0%} | {label} | {wins:.1%} | {unmarked:.1%} |")


if __name__ == "__main__":
    main()
