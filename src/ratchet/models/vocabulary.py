"""The ids that a model and its tokenizer both know. Either may have some that the other lacks."""

from collections.abc import Iterable, Iterator, Sequence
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

    def doubts(self) -> Iterator[str]:
        """A little padding is usual, and so are special tokens without a row. More suggests the wrong tokenizer."""
        special = {id for id, token in self._tokenizer.added_tokens_decoder.items() if token.special}
        if len(self.padding) > self.size / 10 or not special.issuperset(range(self.size, len(self._tokenizer))):
            yield (
                f"The tokenizer of {self._name} has {len(self._tokenizer):,} tokens, and its embedding table "
                f"{self.size:,} rows. Only the ids that both have are used. Check that the two belong together."
            )

    def knows(self, ids: Sequence[int]) -> bool:
        return max(ids, default=0) < self.size and self.padding.isdisjoint(ids)

    def require_embeddings(self, ids: Iterable[int], where: str) -> None:
        if (last := max(ids, default=0)) >= self.size:
            raise UnknownToken(
                f"{where} has the token {self._tokenizer.decode([last])!r}, which {self._name} has no embedding for: "
                f"its tokenizer has {len(self._tokenizer):,} tokens, and its table {self.size:,} rows. Save the "
                "model's own tokenizer with it, or call resize_token_embeddings and save the model again."
            )
