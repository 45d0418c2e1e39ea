"""Has the teacher write responses."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from itertools import tee
from typing import Literal

from ratchet import progress
from ratchet.engines.chat.endpoint import ChatEndpoint, ChatRequest
from ratchet.engines.chat.paid import PaidEndpoint
from ratchet.engines.chat.replies import Reply
from ratchet.engines.shards import run_shards
from ratchet.generate.teacher import Question, chat_request, teachers_sampling
from ratchet.recipe import Recipe
from ratchet.records import Row, batched
from ratchet.runtime.pool import WorkerPool
from ratchet.runtime.turns import GpuTurns
from ratchet.store.reply_log import ReplyLog

_SHARDS_AT_ONCE = 512


@dataclass
class _ChatSettings:
    """The teacher's keys, with what they default to filled in."""

    model: str
    url: str | None
    block: str | None
    api_key_variable: str
    request_timeout: float
    temperature: float | Literal["omit"] | None
    concurrency: int
    max_new_tokens: int
    sampling_temperature: float
    api_key: str | None = field(repr=False)


class TeacherClient:
    """An endpoint is asked from this process, where a reply can be stored as it arrives."""

    def __init__(self, recipe: Recipe, pool: WorkerPool, turns: GpuTurns) -> None:
        self._recipe, self._pool, self._turns = recipe, pool, turns
        self._endpoint: PaidEndpoint | None = None

    def check(self, sources: Iterable[Sequence[Question]]) -> None:
        """With the first questions of each source. No weights are loaded."""
        if self._is_remote:
            ChatEndpoint(self._settings(), "teacher", self._fields()).check()
        else:
            for first in sources:
                self._pool.teacher_sampler.remote.check(first)

    def answer(
        self, shards: Iterable[Sequence[Question]], replies: ReplyLog, checkpoint: Callable[[], None]
    ) -> Generator[list[Reply], None, None]:
        """Each shard's replies, in order. The teacher gets only what the log lacks, and is not started before that.

        `checkpoint` raises if no more is to be asked. Call `drain` afterwards.
        """
        split = ((shard, [each for each in shard if each.key not in replies.replies]) for shard in shards)
        upcoming, for_teacher = tee(split)
        unanswered = (new for _, new in for_teacher if new)
        ask = self._ask_endpoint(unanswered, replies, checkpoint) if self._is_remote else self._ask(unanswered, replies)
        with closing(ask):
            for shard, new in upcoming:
                fresh = dict(zip((each.key for each in new), next(ask) if new else (), strict=True))
                progress.advance(len(shard) - len(new))
                yield [fresh.get(each.key) or Reply(**replies.replies[each.key]) for each in shard]

    def drain(self) -> None:
        """Wait until the replies that are under way are in the log."""
        if self._endpoint:
            self._endpoint.drain()

    @property
    def _is_remote(self) -> bool:
        return bool(self._recipe.teacher and self._recipe.teacher.is_remote)

    def _ask(self, shards: Iterable[list[Question]], replies: ReplyLog) -> Generator[list[Reply], None, None]:
        for some in batched(shards, _SHARDS_AT_ONCE):
            self._turns.take("teacher", teacher := self._pool.teacher_sampler)
            for shard, found in zip(some, teacher.remote.answer(some), strict=True):
                pairs = zip(shard, found, strict=True)
                replies.add_all({each.key: asdict(reply) for each, reply in pairs if not reply.failure})
                yield found

    def _ask_endpoint(
        self, shards: Iterable[list[Question]], replies: ReplyLog, checkpoint: Callable[[], None]
    ) -> Generator[list[Reply], None, None]:
        def save(request: ChatRequest, reply: Reply) -> None:
            replies.add(request.key, asdict(reply))

        endpoint = self._endpoint = PaidEndpoint(self._settings(), "teacher", self._fields(), save, checkpoint)
        endpoint.check()
        requests = (list(map(chat_request, shard)) for shard in shards)
        with closing(run_shards(endpoint, requests, progress.advance)) as results:
            for found in results:
                replies.pack()
                yield found

    def _settings(self) -> _ChatSettings:
        teacher = self._recipe.teacher
        assert teacher
        sampling = teachers_sampling(self._recipe)
        return _ChatSettings(
            **teacher.model_dump(
                include={"model", "url", "block", "api_key_variable", "request_timeout", "temperature"}
            ),
            concurrency=teacher.at_once,
            max_new_tokens=sampling.max_new_tokens,
            sampling_temperature=sampling.temperature,
            api_key=teacher.api_key,
        )

    def _fields(self) -> Row:
        assert self._recipe.teacher
        standard = teachers_sampling(self._recipe).model_dump(include={"top_p", "stop"}, exclude_defaults=True)
        return standard | self._recipe.teacher.extra_body
