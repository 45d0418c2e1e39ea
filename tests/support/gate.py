"""The gate's verdict on whole tables."""

from ratchet.evaluate.compare import Scale, Scores
from ratchet.history.gate import Gate, Standing


def judge(candidate, best, against, settings):
    prompts, n = (1 + max(getattr(each, name) for each in [*candidate, *best]) for name in ("draw", "k"))
    gate, standing = (
        Gate(settings, [""] * prompts, 0),
        Standing(Scores.of(best, prompts, n), None, Scale(1, False), against),
    )
    return gate.judge(Scores.of(candidate, prompts, n), standing, len(gate.waves))
