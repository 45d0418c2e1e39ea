"""One call of each of a user's functions, on a made-up answer. Only `ratchet check` makes it.

A run does not: a function may count its calls or pay for them, and one that fails on odd answers alone can still serve.
"""

from collections.abc import Iterator
from dataclasses import replace

from ratchet.errors import InputError
from ratchet.preflight.inputs import Inputs
from ratchet.preflight.preview import previewed
from ratchet.recipe import Recipe
from ratchet.recipe.base import is_code
from ratchet.recipe.rewards import PythonReward
from ratchet.records import Prompt, Sample
from ratchet.runtime.workers import Workers
from ratchet.select.user import Misfit


def try_functions(recipe: Recipe, inputs: Inputs, workers: Workers, episode: Sample | None = None) -> Iterator[str]:
    """Refuses code that returns the wrong type. Another failure may be the made-up answer's fault, and is a warning."""
    tried: list[object] = []
    for key, pool in inputs.pools():
        for reward in recipe.score.rewards if key.startswith("data.") else recipe.evaluation_rewards:
            if (
                isinstance(reward, PythonReward)
                and (reward.function, reward.args) not in tried
                and reward.applies_to(pool.source.name)
            ):
                tried.append((reward.function, reward.args))
                prompt = next((each for each in pool.prompts if each.answer is not None), pool.prompts[0])
                made_up = replace(_made_up(prompt), transcript=episode.transcript if episode else None)
                [sample] = workers.scorer.score([made_up], [reward])
                reason, _, detail = (sample.unscored or "").partition(": ")
                if reason == "not_a_number":
                    raise InputError(
                        f"The reward '{reward.name}' should return a number, a dict or None, but {detail}."
                    )
                if reason == "no_column" and all(each.row.keys() <= prompt.row.keys() for each in pool.prompts):
                    raise InputError(f"The reward '{reward.name}' cannot score '{pool.source.name}': {detail}.")
                if sample.unscored:
                    yield (
                        f"The reward '{reward.name}' gave no score to a made-up response to {sample.prompt_id} "
                        f"({sample.unscored.rstrip('.')}). If it does so for most real ones, the run fails."
                    )
    if is_code(recipe.select.method) or (recipe.select.refill and recipe.select.refill.order):
        yield from _try_selection(recipe, next(pool.prompts[0] for pool in inputs.training if pool.prompts), workers)


def _try_selection(recipe: Recipe, prompt: Prompt, workers: Workers) -> Iterator[str]:
    # Real samples have tokens, and a selector may well count them.
    right = replace(_made_up(prompt), k=1, reward=1.0, token_ids=[0], logprobs=[-1.0])
    group = [replace(right, k=0, reward=0.0, response="I do not know."), right]
    try:
        if is_code(recipe.select.method):
            workers.pool.select(group)
        if recipe.select.refill and recipe.select.refill.order:
            workers.pool.order.remote.priorities(group, 0)
    except Misfit:
        raise
    except InputError as error:
        yield f"{error} That group was made up. If this happens to a real one, the run fails."


def made_up_answer(prompt: Prompt) -> str:
    """The reference answer is the reply that a reward is likeliest to understand."""
    return prompt.answer or "The answer is 1."


def _made_up(prompt: Prompt) -> Sample:
    [prompt] = previewed([prompt])
    response = made_up_answer(prompt)
    return Sample(**vars(prompt), response=response, token_ids=list(range(len(response.split()) + 1)))
