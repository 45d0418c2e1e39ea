"""The text that a reward model reads. Scoring and training both take it from here."""

from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import Any

from ratchet.models import replies
from ratchet.models.long_text import shortened
from ratchet.models.template import REFUSALS, ChatTemplate
from ratchet.records import THINK, Message, Sample
from ratchet.transcripts import as_text


class RewardText:
    def __init__(
        self, tokenizer: Any, clock: datetime | None, reads: str = "conversation", family: str = "classifier"
    ) -> None:
        """`reads` is the reward's setting, and `family` the checkpoint's."""
        self._tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer, clock)
        self._reads = reads
        self._family = family

    def tokenize(self, sample: Sample, longest: int) -> Any:
        """Of a text that is far over `longest` tokens, part of the rest is left out."""
        tokenizer, family = self._tokenizer, self._family
        sample = replace(sample, transcript=sample.transcript and list(map(self._as_text, sample.transcript)))
        templated = self._reads == "conversation" and bool(tokenizer.chat_template)
        said = as_text(sample.transcript, sample.response)
        if templated:
            text = self._conversation(sample)
        elif self._reads == "response":
            text = sample.response
        elif self._reads == "rendered":
            text = sample.question + said
        elif tokenizer.sep_token and family == "classifier":
            pair = tuple(shortened(each, tokenizer, longest) for each in (sample.question, said))
            return {name: rows[0] for name, rows in tokenizer([pair]).items()}
        else:
            text = f"{sample.question}\n\n{said}"
        text = shortened(text, tokenizer, longest)
        if family == "athene":  # as its makers' pipeline does, though a start token may then come twice
            return tokenizer(text + tokenizer.cls_token)
        if family == "openrlhf":  # as it ends the texts that it trains on
            text = text.rstrip("\n")
            text += "" if text.endswith(tokenizer.eos_token) else f" {tokenizer.eos_token}"
        started = self._reads == "rendered" and tokenizer.bos_token and text.startswith(tokenizer.bos_token)
        return tokenizer(text, add_special_tokens=not (templated or started))

    def _as_text(self, message: Message) -> Message:
        """A space within each special token keeps what a tool or an environment wrote from passing for a turn."""
        text = message["content"]
        for token in self._tokenizer.added_tokens_decoder.values() if message["role"] != "assistant" else ():
            text = text.replace(token.content, f"{token.content[0]} {token.content[1:]}") if token.special else text
        return message | {"content": text}

    def _conversation(self, sample: Sample) -> str:
        """A template that strips reasoning is left to, since the model was trained so. None adds a second block."""
        if sample.transcript:
            return self._episode(sample, sample.transcript)
        text = self._template([*sample.messages, replies.turn(sample.response)])
        reasoning, content = replies.split_reasoning(sample.response)
        if reasoning is None:
            return text
        apart = self._template([*sample.messages, replies.turn(content, reasoning)])
        return (
            apart if text.count(THINK) > apart.count(THINK) and reasoning.strip() in apart and THINK in apart else text
        )

    def _episode(self, sample: Sample, transcript: list[Message]) -> str:
        """Where the template refuses it, or leaves out its tool calls, it is all one reply."""
        calls = [call["function"]["name"] for message in transcript for call in message.get("tool_calls", ())]
        with suppress(*REFUSALS):
            text = self._template([*sample.messages, *transcript])
            if all(text.count(name) > self._template(sample.messages).count(name) for name in set(calls)):
                return text
        return self._template([*sample.messages, replies.turn(as_text(transcript, sample.response))])


def up_to_padding(ids: list[int], pad_id: int | None) -> list[int]:
    """transformers reads a decoder at its last token that is not padding."""
    while len(ids) > 1 and ids[-1] == pad_id:
        ids = ids[:-1]
    return ids
