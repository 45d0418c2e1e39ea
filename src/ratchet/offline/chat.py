"""`ratchet chat`: conversations with a run's models, through the sampler that a run uses."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from ratchet.errors import InputError
from ratchet.files.columns import with_system
from ratchet.history.fingerprints import episode_fingerprints, with_frozen_functions
from ratchet.history.invalidation import under
from ratchet.history.state import State
from ratchet.preflight.inputs import locate_models
from ratchet.preflight.references import fetched
from ratchet.recipe import Recipe, load_settings
from ratchet.recipe.instruction import around_the_prompt, columns_in
from ratchet.recipe.text import key_steps
from ratchet.records import Draw, Message, Sample
from ratchet.runtime.sampler_client import SamplerClient, SamplingJob
from ratchet.runtime.weights import Weights
from ratchet.runtime.workers import start_workers
from ratchet.select.conditional import with_target_reward
from ratchet.store.objects import Store
from ratchet.urls import RUN

log = logging.getLogger(__name__)

_OF_PROMPTS = ("system", "instruction", "format", "template", "chat_template", "chat_template_args")
_OF_REPLIES = (
    *("temperature", "top_p", "top_k", "repetition_penalty", "max_new_tokens", "stop", "skip_special_tokens"),
    *("prompt_suffix", "tools", "max_turns", "max_tool_output", "tool_timeout"),
)
_OF_THE_MODEL = ("seed", "precision", "trust_remote_code", "sandbox")
_SETTABLE = (
    *("device", *_OF_THE_MODEL),
    *(f"data.{name}" for name in _OF_PROMPTS),
    *(f"generate.{name}" for name in _OF_REPLIES),
)
_WHY_SKIPPED = {"prompt_too_long": "leaves no room in the model's context for a reply"}


def chat_recipe(state: State, overrides: Sequence[str]) -> Recipe:
    """How the run asks and samples when it evaluates, but on this machine and with transformers."""
    assert state.opened
    for key in (".".join(key_steps(each)) for each in overrides):
        if not under([key], *_SETTABLE):
            raise InputError(f"{key} has no effect on a chat. These have: {', '.join(_SETTABLE)}.")
    own = Recipe.model_validate(state.opened.recipe)
    if state.opened.trains_reward_model:
        raise InputError(f"'{own.name}' trains a reward model, which writes no text. Use it with `ratchet score`.")
    settings = own.model_dump(mode="json", include=set(_OF_THE_MODEL))
    settings["data"] = own.data.model_dump(mode="json", include=set(_OF_PROMPTS))
    settings["data"]["instruction"] = own.data.sources[0].wrapper
    settings["generate"] = own.evaluation_sampling.model_dump(mode="json", include=set(_OF_REPLIES)) | {"n": 1}
    if own.select.method == "conditional":
        settings["select"] = own.select.model_dump(mode="json", include={"method", "reward_template", "target_reward"})
    try:
        recipe = with_frozen_functions(given := load_settings(settings, overrides))
    except InputError as error:
        is_a_tool = str(error).startswith("generate.tools")
        raise InputError(f"{error}{' To chat without tools, add --set generate.tools=[].' * is_a_tool}") from None
    if driver := "environment" if own.generate.environment else "agent" if own.generate.agent else None:
        log.warning("The run's %s takes no part, since it needs a row. You answer the model yourself.", driver)
    known = state.opened.fingerprints
    for key, now in episode_fingerprints(recipe).items() if given.generate.tools == own.generate.tools else ():
        if key in known and known[key].digest != now.digest:
            log.warning("%s has been edited since the run. The chat uses it as it is now.", now.location)
    if columns := columns_in(recipe.data.instruction or ""):
        log.warning(
            "The run's instruction takes %s from a row, so it is not applied. Write each message as it would:\n%s",
            *(" and ".join(columns), recipe.data.instruction),
        )
        recipe.data.instruction = None
    return recipe


@dataclass
class Speaker:
    """One model, and its own side of the conversation."""

    recipe: Recipe
    sampler: SamplerClient
    is_trained: bool
    history: list[Message] = field(default_factory=list)
    _turns: int = 0

    def reply(self, text: str) -> Sample:
        """Raises `InputError` if the model cannot take the message, which then leaves no trace."""
        before, after = around_the_prompt(self.recipe.data.instruction or "{prompt}", str)
        self._turns += 1
        draw = self._draw(self.history, before + text + after)
        [outcome] = self.sampler.sample(SamplingJob([[draw]], self.recipe.generate, self.recipe.seed))
        if outcome.dropped and self.history:
            why = _WHY_SKIPPED.get(outcome.dropped[0].reason, "does not fit the model's prompt format")
            draw = self._draw([], before + text + after)
            [outcome] = self.sampler.sample(SamplingJob([[draw]], self.recipe.generate, self.recipe.seed))
            if outcome.kept:
                log.warning("The conversation so far %s, so this message begins a new one.", why)
        if outcome.dropped:
            why = _WHY_SKIPPED.get(outcome.dropped[0].reason, "is refused by the chat template")
            raise InputError(f"The message {why}.")
        [sample] = outcome.kept
        self.history = [*draw.messages, *(sample.transcript or [{"role": "assistant", "content": sample.response}])]
        return sample

    def _draw(self, history: list[Message], text: str) -> Draw:
        messages = [*history, {"role": "user", "content": text}]
        draw = Draw(prompt_id="the message", source="chat", prompt=messages, draw=self._turns)
        draw = with_system(draw, self.recipe.data.system)
        return with_target_reward(draw, self.recipe.select) if self.is_trained else draw


@contextmanager
def speakers(recipe: Recipe, store: Store, models: Sequence[tuple[str, int]]) -> Iterator[list[Speaker]]:
    """One for each run and iteration, with a worker of its own."""
    with ExitStack() as stack:
        found = []
        for run, iteration in models:
            named = recipe.model_copy(update={"model": f"{RUN}{run}@{iteration}"})
            try:
                own, _ = stack.enter_context(fetched(named, store.url))
            except InputError as error:
                raise InputError(str(error).removeprefix(f"model is {named.model}. ")) from None
            workers = stack.enter_context(start_workers(own, locate_models(own.model, [], {}), ["sampler"]))
            found.append(Speaker(own, workers.sampler, is_trained=bool(iteration)))
        for each in found:
            each.sampler.load(Weights())
        yield found
