"""Keeps text from becoming control tokens, with which a tool's output could end its turn and forge the next."""

from functools import cached_property
from typing import Any, TypeVar

from transformers.utils import chat_template_utils as marks

from ratchet.models.template import ChatTemplate
from ratchet.records import THINK, THINK_END

END_MARK: str = marks._CONTROL_TOKEN_END
"""Follows a control token that is to be spelt out."""

Value = TypeVar("Value")


class ControlTokens:
    """transformers' `sanitize_control_tokens`, for chosen messages rather than a whole conversation."""

    def __init__(self, tokenizer: Any, template: ChatTemplate) -> None:
        self._tokenizer, self._template = tokenizer, template

    def as_text(self, value: Value, but_thinking: bool = False) -> Value:
        """A text or a message, marked so that `ChatFormat.encode` spells out the control tokens in it."""
        return marks.mark_control_tokens(value, self._patterns[but_thinking])

    def encode(self, marked: str) -> list[int]:
        return marks.encode_marked_chat(self._tokenizer, marked)

    @cached_property
    def _patterns(self) -> list[Any]:
        every = self._tokenizer._get_control_tokens(self._template.source)
        others = tuple(token for token in every if token not in (THINK, THINK_END))
        return [marks._get_control_token_patterns(tokens)[0] for tokens in (every, others)]
