"""A tokenizer's chat template. It is applied here and nowhere else."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

import jinja2
from transformers.utils.chat_template_utils import _compile_jinja_template

from ratchet.records import Message

REFUSALS = (jinja2.TemplateError, TypeError, ValueError)
"""What a template raises for a conversation that it cannot express."""


class ChatTemplate:
    def __init__(self, tokenizer: Any, clock: datetime | None, arguments: Mapping[str, Any] | None = None) -> None:
        """`clock` is what the template takes for the present; by default, this moment."""
        self._tokenizer = tokenizer
        self._clock = clock or datetime.now()
        self.arguments = dict(arguments or {})

    def __call__(self, messages: list[Message], **options: Any) -> str:
        arguments = self.arguments | {name: value for name, value in options.items() if value}
        # transformers passes no function to a template, but it renders with this very object, which it caches.
        source = self._tokenizer.get_chat_template(arguments.get("chat_template"), arguments.get("tools"))
        own_globals = _compile_jinja_template(source).globals
        own_globals["strftime_now"] = self._clock.strftime
        try:
            return self._tokenizer.apply_chat_template(messages, **arguments | {"tokenize": False})
        finally:
            own_globals.pop("strftime_now", None)

    @property
    def source(self) -> str:
        """Its Jinja text, or that of each if the tokenizer has several."""
        given = self._tokenizer.chat_template
        return "\n".join(given.values()) if isinstance(given, dict) else given
