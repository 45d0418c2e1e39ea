"""Texts that are far longer than a model reads. A tokenizer takes over a hundred bytes of memory for each character."""

from typing import Any

MOST_TOKENS = 2**20
"""The context of a model that states none."""

_CHUNK = 2**16
_END = 2**10
_SEAM = 32
"""More tokens than cutting a text in two can add."""


def shortened(text: str, tokenizer: Any, limit: int) -> str:
    """The text, or a shorter one that is also over `limit` tokens, begins with the same ones and ends as it does."""
    tokens = 0
    for end in range(_CHUNK, len(text) - _END, _CHUNK):
        tokens += len(tokenizer.encode(text[end - _CHUNK : end], add_special_tokens=False)) - _SEAM
        if tokens > limit:
            return text[:end] + text[-_END:]
    return text
