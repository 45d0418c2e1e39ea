"""Drives an episode for the recipe's agent: each request that it sends to its address is a call of the model."""

import logging
from functools import cache

from ratchet.generate import openai_api
from ratchet.generate.episode import Broken, Episode, Steps
from ratchet.generate.forks import Fork
from ratchet.generate.openai_api import ChatRequest
from ratchet.generate.user_agent import Raised
from ratchet.records import Message, Row

log = logging.getLogger(__name__)

_REFUSALS = 8
"""An agent that goes on asking after its last turn is ended after so many."""
_LIMITS = {
    "max_turns": ("max_turns_exceeded", "The episode has had its generate.max_turns calls."),
    "context": ("context_length_exceeded", "The messages fill the model's maximum context length."),
}


def serve_agent(episode: Episode, fork: Fork) -> Steps[None]:
    draw, story, refusals = episode.start.draw, _Story(), 0
    event = yield fork.call("start_agent", draw.row, draw.messages)
    while isinstance(event, ChatRequest):
        body = yield from _complete(episode, event, story)
        if (refusals := refusals + ("error" in body)) > _REFUSALS:
            episode.reward = 0.0
            return
        event = yield fork.call("answer_agent", body)
    if isinstance(event, Raised):
        if refusals:  # it need not expect one, and the limit was the model's doing
            episode.reward = 0.0 if event.is_a_refusal else None  # or the mean would be of successes alone
            return
        raise Broken(f"agent_error: the agent raised {event.description}")
    if not (story.transcript or refusals):
        raise Broken("agent_error: the agent returned without calling the model at its base_url")
    if isinstance(event.value, str):
        episode.response = event.value
    else:
        episode.reward = event.value


def _complete(episode: Episode, request: ChatRequest, story: "_Story") -> Steps[Row]:
    for name in request.ignored:
        _warn_once(name)
    messages, own = request.conversation, episode.start.sampling
    if request.tools:
        episode.chat.require_readable_calls()
    most = min(request.max_completion_tokens or request.max_tokens or own.max_new_tokens, own.max_new_tokens)
    sampling = own.model_copy(update={"max_new_tokens": most, "stop": [*own.stop, *filter(None, request.stop or ())]})
    reply = yield from episode.ask(messages, request.definitions, sampling, request.tool_choice != "none")
    if reply is None:
        return openai_api.error(*_LIMITS[str(episode.ending)])
    if not story.transcript and any(each["role"] == "user" for each in messages):
        episode.prompt = episode.prompt if messages == episode.start.draw.messages else messages
    episode.transcript = story.add(messages, reply.message)
    episode.tool_calls += len(reply.message.get("tool_calls", ())) + bool(reply.malformed)
    episode.tool_errors += bool(reply.malformed)
    return openai_api.completion(len(story.replies), reply.message, reply.is_cut_off, *episode.last_usage)


class _Story:
    """Every reply, each after the messages that were new in its call, however the agent rearranges its history."""

    def __init__(self) -> None:
        self.transcript: list[Message] = []
        self.replies: list[Message] = []
        self._last: list[Message] = []

    def add(self, messages: list[Message], reply: Message) -> list[Message]:
        start = len(messages)
        if self.replies:
            pairs = enumerate(zip(messages, self._last, strict=False))
            shared = next((place for place, (new, old) in pairs if new != old), min(len(messages), len(self._last)))
            answered = (place + 1 for place, each in enumerate(messages) if each["role"] == "assistant")
            start = max([shared, *answered])
        self.transcript += [*messages[start:], reply]
        self.replies.append(reply)
        self._last = messages
        return self.transcript


@cache
def _warn_once(name: str) -> None:
    log.warning("The agent's requests set %.60r, which is ignored: the recipe says how the model is sampled.", name)
