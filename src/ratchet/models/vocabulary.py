"""The ids that a model and its tokenizer both know. Either may have some that the other lacks."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from ratchet.models.parts import Unrenderable


class UnknownToken(Unrenderable):
    reason = "unknown_token"


class Vocabulary:
    def __init__(self, name: str, tokenizer: Any, config: Any) -> None:
        self._name = name
        self._tokenizer = tokenizer
        self.size: int = getattr(config.get_text_config(), "vocab_size", None) or len(tokenizer)
        """The rows of the embedding table."""

    @cached_property
    def padding(self) -> frozenset[int]:
        """The rows that stand for no token. Many tables are padded to a round size."""
        return frozenset(range(self.size)).difference(self._tokenizer.get_vocab().values())

    def knows(self, ids: Sequence[int]) -> bool:
        return max(ids, default=0) < self.size and self.padding.isdisjoint(ids)

    def require_embeddings(self, ids: Iterable[int], where: str) -> None:
        if (last := max(ids, default=0)) >= self.size:
            raise UnknownToken(
                f"{where} has the token {self._tokenizer.decode([last])!r}, which {self._name} has no embedding for: "
                f"its tokenizer has {len(self._tokenizer):,} tokens, and its table {self.size:,} rows. Save the "
                "model's own tokenizer with it, or call resize_token_embeddings and save the model again."
            )
