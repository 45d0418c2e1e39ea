"""One episode: the model's calls so far, and the sample that they make.

Whatever drives it is a generator that yields each future that it waits for, and is sent that future's result.
"""

from collections.abc import Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ratchet.calls import from_calls
from ratchet.engines.protocol import Completion, Request, TokenEngine
from ratchet.models.chat import ChatFormat
from ratchet.models.live_conversation import LiveConversation, Reply
from ratchet.models.parts import Unrenderable
from ratchet.recipe.generate import Sampling
from ratchet.records import Draw, FinishReason, Message, Row, Sample
from ratchet.seeds import derive_seed

Result = TypeVar("Result")
Steps = Generator[Future[Any], Any, Result]


class Broken(Exception):
    """The episode failed through no fault of the model's, and will be unscored. Its text is `reason: detail`."""


@dataclass(frozen=True)
class Start:
    """Which episode to play."""

    draw: Draw
    k: int
    sampling: Sampling
    seed: int
    group_seed: int
    """The same for all episodes of the draw."""


class Episode:
    def __init__(self, start: Start, engine: TokenEngine, chat: ChatFormat, max_turns: int) -> None:
        self.start, self.chat = start, chat
        self.prompt = start.draw.prompt
        """With what an environment has added."""
        self.tools: list[Row] | None = None
        self.transcript: list[Message] = []
        """What follows the first call's messages, up to the last reply."""
        self.response = ""
        self.ending: FinishReason | None = None
        """Once a limit is reached."""
        self.reward: float | None = None
        self.tool_calls = self.tool_errors = 0
        self._engine, self._max_turns = engine, max_turns
        self._conversation = LiveConversation(chat, start.draw)
        self._calls: list[tuple[list[int], Completion]] = []
        self._opening = 0

    def ask(
        self,
        messages: Sequence[Message],
        tools: list[Row] | None = None,
        sampling: Sampling | None = None,
        parses_calls: bool = True,
    ) -> Steps[Reply | None]:
        """One model call, at a time. None if the turns or the context have run out, which `ending` then says."""
        start, chat, turn = self.start, self.chat, len(self._calls)
        sampling = sampling or start.sampling
        if turn == self._max_turns:
            self.ending = self.ending or "max_turns"
        if self.ending:
            return None
        try:
            seen = self._conversation.input_for(messages, tools)
        except Unrenderable as error:
            raise Broken(f"{error.reason}: {error}") from None
        room = min(chat.context, start.sampling.max_total_tokens or chat.context) - len(seen)
        if room < 1:
            self.ending = "context"
            return None
        seed = derive_seed(start.seed, "turn", turn) if turn else start.seed
        request = Request(seen, seed, sampling, None, min(room, sampling.max_new_tokens), start.group_seed)
        completion: Completion = yield self._engine.submit(request)
        is_cut_off = completion.finish_reason == "length"
        reply = self._conversation.read(completion.token_ids, is_cut_off, sampling, parses_calls and bool(tools))
        self._calls.append((seen, completion))
        self._opening = self._opening or len(messages)
        self.tools, self.response = tools, reply.text
        self.transcript = [*messages[self._opening :], reply.message]
        if is_cut_off and room < sampling.max_new_tokens:
            self.ending = "context"
        return reply

    @property
    def last_usage(self) -> tuple[int, int]:
        """How many tokens the last call saw, and wrote."""
        seen, completion = self._calls[-1]
        return len(seen), len(completion.token_ids)

    def sample(self, fault: str | None = None) -> Sample:
        completions = [completion for _, completion in self._calls]
        logprobs = [completion.logprobs for completion in completions]
        is_cut_off = any(completion.finish_reason == "length" for completion in completions)
        ids = from_calls([(seen, completion.token_ids) for seen, completion in self._calls] or [([], [])])
        return Sample(
            **vars(replace(self.start.draw, prompt=self.prompt, tools=self.tools)),
            **ids._asdict(),
            origin="sampled",
            k=self.start.k,
            seed=self.start.seed,
            response=self.response,
            transcript=self.transcript,
            logprobs=None if None in logprobs else [each for own in logprobs for each in own or ()],
            finish_reason="broken" if fault else self.ending or ("length" if is_cut_off else "stop"),
            tool_calls=self.tool_calls,
            tool_errors=self.tool_errors,
            environment_reward=self.reward,
            fault=fault,
        )
