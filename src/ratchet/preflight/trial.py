"""One call of each of a user's functions, on a made-up answer. Only `ratchet check` makes it.

A run does not: a function may count its calls or pay for them, and one that fails on odd answers alone can still serve.
"""

from collections.abc import Iterator
from dataclasses import replace

from ratchet.errors import InputError
from ratchet.preflight.inputs import Inputs
from ratchet.preflight.preview import previewed
from ratchet.recipe import Recipe
from ratchet.recipe.rewards import PythonReward
from ratchet.records import Prompt, Sample
from ratchet.runtime.workers import Workers


def try_functions(recipe: Recipe, inputs: Inputs, workers: Workers) -> Iterator[str]:
    """Refuses a reward that returns no number. Another failure may be the made-up answer's fault, and is a warning."""
    tried = set()
    for key, pool in inputs.pools():
        for reward in recipe.score.rewards if key.startswith("data.") else recipe.evaluation_rewards:
            if (
                isinstance(reward, PythonReward)
                and reward.function not in tried
                and reward.applies_to(pool.source.name)
            ):
                tried.add(reward.function)
                prompt = next((each for each in pool.prompts if each.answer is not None), pool.prompts[0])
                [sample] = workers.scorer.score([_made_up(prompt)], [reward])
                reason, _, detail = (sample.unscored or "").partition(": ")
                if reason == "not_a_number":
                    raise InputError(f"The reward '{reward.name}' should return a number or None, but {detail}.")
                if sample.unscored:
                    yield (
                        f"The reward '{reward.name}' gave no score to a made-up response to {sample.prompt_id} "
                        f"({sample.unscored.rstrip('.')}). If it does so for most real ones, the run fails."
                    )
    if recipe.select.refill and recipe.select.refill.order:
        sample = _made_up(inputs.training[0].prompts[0])
        try:
            workers.pool.order.remote.priorities([replace(sample, k=k, reward=float(k)) for k in (0, 1)], 0)
        except InputError as error:
            yield f"{error} That group was made up. If this happens to a real one, the run fails."


def _made_up(prompt: Prompt) -> Sample:
    """The reference answer is the reply that a reward is likeliest to understand."""
    [prompt] = previewed([prompt])
    return Sample(**vars(prompt), response=prompt.answer or "The answer is 1.")
