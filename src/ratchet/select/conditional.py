"""Conditional SFT: train on every response with its reward in the prompt, and then ask for a high reward."""

from collections.abc import Sequence
from dataclasses import replace
from random import Random

from ratchet.errors import InputError
from ratchet.recipe.select import Select
from ratchet.records import AnyPrompt, Sample
from ratchet.select.selector import Decision, Selector, reward


class Conditional(Selector):
    drops_groups = False
    reads = ("select.reward_template", "select.target_reward")

    def select(self, group: Sequence[Sample], rng: Random) -> Sequence[Decision]:
        if episode := next((sample for sample in group if sample.calls), None):
            raise InputError(
                f"The method conditional rewrites the prompt, and a response to {episode.prompt_id} is an episode of "
                "several calls, whose token ids must stay as they are. Choose another select.method."
            )
        return [
            replace(with_reward(sample, reward(sample), self.settings), prompt_token_ids=None, logprobs=None)
            if sample.finished or self.settings.keep_cut_off
            else "cut_off"
            for sample in group
        ]


def with_target_reward(prompt: AnyPrompt, settings: Select) -> AnyPrompt:
    """The prompt as weights that were trained by this method should see it."""
    return with_reward(prompt, settings.target_reward, settings) if settings.method == "conditional" else prompt


def with_reward(prompt: AnyPrompt, value: float, settings: Select) -> AnyPrompt:
    text = template_for(value, settings).replace("{prompt}", prompt.question)
    if isinstance(prompt.prompt, str):
        return replace(prompt, prompt=text)
    messages = list(prompt.prompt)
    last = max(index for index, message in enumerate(messages) if message["role"] == "user")
    messages[last] = messages[last] | {"content": text}
    return replace(prompt, prompt=messages)


def template_for(value: float, settings: Select) -> str:
    return settings.reward_template.replace("{reward}", f"{value:z.2f}")


def target_template(settings: Select) -> str | None:
    """The template under which trained weights are asked, if the method has one."""
    return template_for(settings.target_reward, settings) if settings.method == "conditional" else None
