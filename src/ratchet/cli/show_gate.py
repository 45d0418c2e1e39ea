"""What `ratchet check` says of the gate."""

from ratchet.evaluate.betting import smallest_gain
from ratchet.history.gate import risk_of
from ratchet.history.measure import measure_of
from ratchet.recipe import Recipe
from ratchet.recipe.rewards import reward_range


def power(recipe: Recipe, prompts: int, checkpoints: int) -> str:
    """How small a gain the held-out prompts can show."""
    if (measure := measure_of(recipe)) == "loss":
        needs = "a fall that the test proves" if recipe.evaluate.gate == "proven" else "any fall"
        what = "loss" if recipe.generate.by == "data" else "divergence from the teacher"
        return (
            f"The gate compares the {what} on {prompts:,} held-out rows. Lower is better, and {needs} makes a new best."
        )
    first, last = (smallest_gain(prompts, risk_of(number, recipe.evaluate.risk)) for number in (1, checkpoints))
    if first is None:
        return f"No gain can be proven on so few held-out prompts ({prompts:,})."
    bounds = reward_range(recipe.evaluation_rewards) if measure == "reward" else (0.0, 1.0)
    what = "responses are right or wrong" if measure == "reward" else "pairs are ranked rightly or wrongly"
    size = (bounds[1] - bounds[0]) if bounds else 1.0
    later = f", and {f'{last * size:.2g}' if last else 'none'} at the last" if checkpoints > 1 else ""
    sentences = [
        f"On {prompts:,} held-out prompts, a gain{' in accuracy' * (measure == 'accuracy')} of about "
        f"{first * size:.2g} can be proven at the first checkpoint{later} "
        f"(four times in five, if {what} and a fifth or more of them change)."
    ]
    if not bounds:
        sentences.append(
            "That assumes rewards from 0 to 1. These have no known bounds, so the test clips each prompt's "
            "difference at three standard deviations of the starting model's rewards."
        )
    if recipe.evaluate.gate != "proven":
        sentences.append("Any lead makes a new best, though, unless you set evaluate.gate to proven.")
    return " ".join(sentences)
