"""Whether the tools and the environment can be played, and fit the rewards."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ratchet.errors import InputError
from ratchet.preflight.inputs import Inputs
from ratchet.preflight.preview import previewed
from ratchet.preflight.trial import made_up_answer
from ratchet.recipe import Recipe
from ratchet.records import Draw, Sample
from ratchet.runtime.workers import Workers


class Trial(NamedTuple):
    sample: Sample | None = None
    warnings: Sequence[str] = ()
    threats: Sequence[str] = ()


def episode_warnings(recipe: Recipe, inputs: Inputs, workers: Workers) -> Iterator[str]:
    """Imports the user's code, and calls none of it."""
    offer, environment = workers.pool.sampler.remote.offer(), recipe.generate.environment
    is_rewarded = _is_rewarded(recipe)
    if environment and is_rewarded and not (offer.has_step or offer.has_reward):
        raise InputError(f"{environment} gives no reward. Define get_reward or step, or remove {{kind: environment}}.")
    if (offer.has_step or offer.has_reward) and not is_rewarded:
        yield f"The reward of {environment} is ignored. Add {{kind: environment}} to score.rewards."
    names = [tool["function"]["name"] for tool in offer.tools]
    for _, pool in inputs.pools():
        own = (tool.get("function", {}).get("name") for each in previewed(pool.prompts) for tool in each.tools or ())
        if names and (other := next((name for name in own if name not in names), None)):
            yield f"Rows of '{pool.source.name}' define the tool '{other}'. Only the recipe's tools are shown and run."


def try_episode(recipe: Recipe, inputs: Inputs, workers: Workers) -> Trial:
    """Of made-up replies. Refuses what no reply could be to blame for."""
    [prompt] = previewed([inputs.held_out["eval"][0].prompts[0]])
    sample = workers.pool.sampler.remote.try_episode(Draw(**vars(prompt)), made_up_answer(prompt))
    if isinstance(sample, str):
        return Trial()
    if sample.fault:
        reason, _, detail = sample.fault.rstrip(".").partition(": ")
        if reason == "wrong_type" or not sample.turns:
            raise InputError(f"An episode of {prompt.prompt_id} cannot be played: {detail}.")
        threat = f"A made-up episode of {prompt.prompt_id} broke: {detail}. If most real ones do, the run fails."
        return Trial(threats=[threat])
    results = (message for message in sample.transcript or () if message["role"] == "tool")
    warnings = [
        f"The tool '{each['name']}' failed on made-up arguments, which may be as it should: {each['content']:.200}"
        for each in results
        if sample.tool_errors and "name" in each and each["content"].startswith("Error: ")
    ]
    if recipe.generate.agent and sample.finish_reason == "stop":
        if sample.environment_reward is None and _is_rewarded(recipe):
            threat = "The agent returned no reward for a made-up episode. Without one, {kind: environment} is unscored."
            return Trial(sample, threats=[threat])
        if sample.environment_reward is not None and not _is_rewarded(recipe):
            warnings.append("The reward that the agent returns is ignored. Add {kind: environment} to score.rewards.")
    return Trial(sample, warnings)


def _is_rewarded(recipe: Recipe) -> bool:
    return any(each.kind == "environment" for each in (*recipe.score.rewards, *recipe.evaluation_rewards))
