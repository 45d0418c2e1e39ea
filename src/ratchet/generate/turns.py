"""Drives an episode with the recipe's tools and environment: the model replies, and they answer."""

import logging
from collections.abc import Sequence
from functools import cache

from ratchet.generate.episode import Broken, Episode, Steps
from ratchet.generate.forks import Fork, Lost
from ratchet.generate.user_code import Offer, ToolResult, too_slow
from ratchet.models.live_conversation import Reply
from ratchet.models.tool_calls import tool_result
from ratchet.records import Message, Row

log = logging.getLogger(__name__)


def take_turns(episode: Episode, fork: Fork, offer: Offer) -> Steps[None]:
    if not episode.chat.recipe.generate.environment:
        yield from _converse(episode, fork, offer, episode.start.draw.messages)
        return
    try:
        yield from _converse(episode, fork, offer, (yield from _reset(episode, fork)))
        if offer.has_step and not offer.has_reward:  # it may have spent all of its turns on tools
            episode.reward = episode.reward or 0.0
        if offer.has_reward and (reward := (yield fork.call("get_reward"))) is not None:
            episode.reward = (episode.reward or 0.0) + reward
    except Broken:
        yield from _close(fork)
        raise
    yield from _close(fork)


def _reset(episode: Episode, fork: Fork) -> Steps[list[Message]]:
    """The opening messages. As in TRL, the environment's text goes on from the last one, with nothing between."""
    draw = episode.start.draw
    text: str = yield fork.call("reset", draw.row, episode.start.group_seed)
    *earlier, last = draw.messages
    whole = last["content"] + text
    episode.prompt = whole if isinstance(draw.prompt, str) else [*earlier, last | {"content": whole}]
    return [*earlier, last | {"content": last["content"] + episode.chat.control_tokens.as_text(text)}]


def _converse(episode: Episode, fork: Fork, offer: Offer, opening: Sequence[Message]) -> Steps[None]:
    messages, tools = list(opening), offer.tools or episode.start.draw.tools
    while reply := (yield from episode.ask(messages, tools, parses_calls=bool(offer.tools))):
        messages.append(reply.message)
        if reply.malformed or "tool_calls" in reply.message:
            messages += yield from _use_tools(episode, fork, offer, reply)
            continue
        if not offer.has_step:
            return
        observation, reward, is_done = yield fork.call("step", reply.message["content"])
        episode.reward = (episode.reward or 0.0) + reward
        if is_done:
            return
        messages.append({"role": "user", "content": observation})


def _use_tools(episode: Episode, fork: Fork, offer: Offer, reply: Reply) -> Steps[list[Message]]:
    if reply.malformed:
        episode.tool_calls += 1
        episode.tool_errors += 1
        role = "tool" if episode.chat.tool_syntax.shows_a_result_without_a_call else "user"
        return [{"role": role, "content": f"Error: the tool call cannot be read: {reply.malformed}."}]
    messages = []
    for call in reply.message["tool_calls"]:
        episode.tool_calls += 1
        result = yield from _use_tool(episode, fork, offer, call["function"])
        episode.tool_errors += result.is_error
        messages.append(tool_result(call, result.text))
    return messages


def _use_tool(episode: Episode, fork: Fork, offer: Offer, call: Row) -> Steps[ToolResult]:
    name, arguments, settings = call["name"], call["arguments"], episode.chat.recipe.generate
    known = {tool["function"]["name"]: tool["function"]["parameters"]["properties"] for tool in offer.tools}
    if name not in known:
        return ToolResult(f"Error: unknown tool {name!r:.80}. The tools are: {', '.join(known)}.", is_error=True)
    for key, value in arguments.items():
        if (choices := known[name].get(key, {}).get("enum")) and value is not None and value not in choices:
            return ToolResult(f"Error: {key} should be one of {choices}.", is_error=True)
    try:
        return (yield fork.call("use_tool", name, arguments))
    except Lost as lost:
        if settings.environment or settings.is_sandboxed(name):  # a state is lost, or the fault is not the model's
            raise
        return ToolResult(f"Error: {too_slow(name, settings) if lost.timed_out else f'{name} crashed.'}", is_error=True)


def _close(fork: Fork) -> Steps[None]:
    """The episode is over and its reward known, so a failure here costs it nothing."""
    try:
        if fork.is_running:
            yield fork.call("close")
    except Broken as error:
        _warn_once(str(error).partition(": ")[2])


@cache
def _warn_once(detail: str) -> None:
    log.warning("An environment failed to close: %s.", detail.rstrip("."))
