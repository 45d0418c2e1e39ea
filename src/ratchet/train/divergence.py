"""What to blame when training gives numbers that are not finite."""

import math
from collections.abc import Sequence

from safetensors import safe_open

from ratchet.errors import InputError, RatchetError
from ratchet.models.locate import ModelFolder
from ratchet.recipe.base import is_code
from ratchet.recipe.train import Train
from ratchet.records import Example, Sample
from ratchet.train.losses.base import Needs

_HUGE = 1e12
"""The norm of a float32 gradient overflows at 2e19. A smaller factor than this cannot take a sound one there."""


_FACTORS = ("beta", "nll_weight", "kl_weight", "entropy_weight", "center_weight")


class Diverged(RatchetError):
    """A step's loss or gradient is not finite."""


def cause(examples: Sequence[Example], settings: Train, needs: Needs, temperature: float, was_updated: bool) -> str:
    """Why a step on these examples diverged, and what to do. `was_updated` is whether any step came before it."""
    logprobs = (each for example in examples for each in example.sampler_logprobs or ())
    if needs.needs_sampler_logprobs and any(map(math.isnan, logprobs)):
        return (
            "Some of the sampler's log-probs are not numbers. Sample again, or set train.grpo.importance_cap to null."
        )
    if 1 / temperature >= _HUGE:
        return f"generate.temperature, {temperature:g}, is too small to divide by. Raise it."
    for name, factor in _factors(settings, needs).items():
        if factor >= _HUGE:
            return f"{name}, {factor:g}, is too large to compute with. Lower it."
    if is_code(settings.loss):
        advice = ", or lower train.learning_rate" * was_updated
        return f"Look in {settings.loss} for a division by zero, a logarithm of zero or an overflow{advice}."
    if not (was_updated and settings.learning_rate):
        return "Training had not yet changed the weights, so the model itself overflows on these examples."
    if settings.learning_rate < 1 and settings.learning_rate * settings.weight_decay > 2:
        return f"train.weight_decay, {settings.weight_decay:g}, makes the weights grow at every step. Lower it."
    return "Start anew with a lower train.learning_rate."


def with_huge_reward(samples: Sequence[Sample]) -> Sample | None:
    """One reward makes all advantages of its group huge. This is the response that got it."""
    huge = (sample for sample in samples if abs(sample.advantage or 0) >= _HUGE)
    return max(huge, key=lambda sample: abs(sample.reward or 0), default=None)


def blame_reward(sample: Sample) -> RatchetError:
    reward = "" if sample.reward is None else f"a reward of {sample.reward:g} and "
    return RatchetError(
        f"Training diverged, because a response to {sample.prompt_id} has {reward}an advantage of "
        f"{sample.advantage:g}, which is too large to compute with. No model was saved. Keep rewards in a small "
        "range, or set select.scale_advantages."
    )


def require_finite(start: ModelFolder) -> None:
    """It reads every tensor, so it is for after a failure."""
    for path in sorted(start.path.glob("model*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                if not file.get_tensor(name).float().isfinite().all():
                    raise InputError(
                        f"The starting model, {start.name}, has values in {name} that are not finite, so it cannot "
                        "be trained. Start from another copy or checkpoint of it."
                    )


def _factors(settings: Train, needs: Needs) -> dict[str, float]:
    """The settings that multiply the gradient."""
    factors = {
        key: getattr(section, name)
        for key, section, name, _ in settings.walk("train.")
        if name in _FACTORS and f"{key}.".startswith(needs.reads)
    }
    return factors | ({"train.lora.alpha": settings.lora.alpha} if settings.lora else {})
