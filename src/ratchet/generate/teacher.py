"""What a teacher is asked under `generate.by: teacher`, and how its replies become samples. It needs no torch."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ratchet.engines.chat.endpoint import ChatRequest
from ratchet.engines.chat.replies import Reply
from ratchet.models.parts import in_parts
from ratchet.models.pixels import data_url
from ratchet.recipe import Recipe
from ratchet.recipe.generate import Sampling
from ratchet.recipe.teacher import Teacher
from ratchet.records import IMAGE_MARK, REASONING_KEYS, THINK, THINK_END, Draw, Drop, Message, Outcome, Row, Sample
from ratchet.seeds import derive_seed

_OF_SAMPLING = {"temperature", "top_p", "top_k", "repetition_penalty", "max_new_tokens", "stop", "skip_special_tokens"}


@dataclass(frozen=True)
class Question:
    """For one response."""

    draw: Draw
    """As the teacher sees it."""
    k: int
    seed: int
    conditions: str
    """All else that shapes the reply."""

    @cached_property
    def key(self) -> str:
        draw = self.draw
        asked = [self.conditions, self.seed, draw.messages, draw.tools, [image.sha256 for image in draw.images]]
        return hashlib.sha256(json.dumps(asked, sort_keys=True, default=str).encode()).hexdigest()


def teachers_sampling(recipe: Recipe) -> Sampling:
    teacher = recipe.teacher
    assert teacher
    own = {"temperature": teacher.temperature, "max_new_tokens": teacher.max_new_tokens}
    shared = recipe.generate.model_dump(include=_OF_SAMPLING)
    return Sampling.model_validate(shared | {name: each for name, each in own.items() if each not in (None, "omit")})


def questions(draws: Iterable[Draw], ks: range, recipe: Recipe, identity: str) -> list[Question]:
    """`identity` tells the teacher from any other."""
    teacher = recipe.teacher
    assert teacher
    settings = teacher.model_dump(include={"temperature", "extra_body", "chat_template_args"})
    conditions = json.dumps([identity, settings, teachers_sampling(recipe).model_dump(include=_OF_SAMPLING)])
    return [
        Question(shown, k, derive_seed(recipe.seed, "sample", shown.iteration, shown.draw, k), conditions)
        for shown in (as_shown(draw, teacher) for draw in draws)
        for k in ks
    ]


def as_shown(draw: Draw, teacher: Teacher) -> Draw:
    if teacher.system is None and not teacher.examples:
        return replace(draw, row={})
    start = int(draw.messages[0]["role"] == "system")
    opening, turns = draw.messages[:start], draw.messages[start:]
    if teacher.system is not None:
        opening = [{"role": "system", "content": teacher.system}] * bool(teacher.system)
    for each in teacher.examples:
        opening += [{"role": "user", "content": each.prompt}, {"role": "assistant", "content": each.response}]
    if teacher.examples and draw.images and not any(IMAGE_MARK.search(each["content"]) for each in draw.messages):
        # Images without marks go to the first user turn, which is now an example's.
        first = [each["role"] for each in turns].index("user")
        turns[first] = turns[first] | {"content": "<image>" * len(draw.images) + turns[first]["content"]}
    return replace(draw, row={}, prompt=opening + turns)


def chat_request(question: Question) -> ChatRequest:
    draw = question.draw
    messages, images = in_parts(draw) if draw.images else (draw.messages, [])
    urls = (data_url(image.read()) for image in images)
    for part in (part for message in (messages if images else ()) for part in message["content"]):
        if part["type"] == "image":
            part |= {"type": "image_url", "image_url": {"url": next(urls)}}
    return ChatRequest(_on_the_wire(messages), question.seed, draw.tools, question.key)


def _on_the_wire(messages: Sequence[Message]) -> list[Message]:
    """Endpoints want a call's arguments as text, and an id that its result repeats. Chat templates want neither."""
    sent, unanswered = [], list[str]()
    for turn, message in enumerate(messages):
        message = {name: value for name, value in message.items() if name not in (*REASONING_KEYS, "weight")}
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [_call(call, f"c{turn:04d}{place:04d}") for place, call in enumerate(calls)]
            unanswered = [call["id"] for call in message["tool_calls"]]
        elif message["role"] == "tool" and unanswered:
            message.setdefault("tool_call_id", unanswered.pop(0))
        sent.append(message)
    return sent


def _call(call: Row, id: str) -> Row:
    function = call.get("function", call)
    arguments = function.get("arguments", {})
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"id": call.get("id") or id, "type": "function", "function": {"name": function["name"], "arguments": text}}


def to_samples(
    draws: Iterable[Draw], asked: Sequence[Question], replies: Sequence[Reply], keep_reasoning: bool
) -> Outcome[Sample]:
    """As text, and under the prompts that the student sees."""
    outcome, by_number = Outcome[Sample](), {draw.draw: draw for draw in draws}
    for question, reply in zip(asked, replies, strict=True):
        draw = by_number[question.draw.draw]
        thought, content = _reasoning_and_content(reply.text)
        response = reply.text if keep_reasoning else content
        if reply.failure or not (content.strip() or reply.tool_calls or (reply.cut_off and response)):
            reason = reply.failure.partition(":")[0] if reply.failure else "empty"
            outcome.dropped.append(Drop(draw.prompt_id, draw.draw, question.k, f"teacher_{reason}"))
            continue
        turn: Message = {"role": "assistant", "content": content, "tool_calls": reply.tool_calls}
        turn |= {"reasoning_content": thought} if thought and keep_reasoning else {}
        sample = Sample(
            **vars(draw),
            k=question.k,
            seed=question.seed,
            origin="teacher",
            response=response,
            transcript=[turn] if reply.tool_calls else None,
            finish_reason="length" if reply.cut_off else "stop",
        )
        outcome.kept.append(sample)
    return outcome


def _reasoning_and_content(text: str) -> tuple[str, str]:
    if not text.lstrip().startswith(THINK):
        return "", text
    thought, _, content = text.lstrip().removeprefix(THINK).partition(THINK_END)
    return thought.strip("\n"), content.lstrip("\n")


def tokens_used(replies: Iterable[Reply]) -> dict[str, int]:
    """A shard's counts. Dropped replies have been paid for too."""
    counts = Counter[str]()
    for reply in replies:
        counts.update(teacher_prompt_tokens=reply.prompt_tokens, teacher_completion_tokens=reply.completion_tokens)
        counts["teacher_uncounted"] += not (reply.prompt_tokens or reply.failure)
    return dict(+counts)
