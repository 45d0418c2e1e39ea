"""A source's prompts, read and checked once."""

import hashlib
import json
from collections import Counter
from collections.abc import Container, Iterable

from ratchet.errors import InputError
from ratchet.files.columns import to_prompt, with_system
from ratchet.files.examples import fixed_examples
from ratchet.files.read import read_rows
from ratchet.files.spool import Spool
from ratchet.progress import tally
from ratchet.recipe.sources import Source
from ratchet.records import Prompt


class Pool:
    def __init__(
        self, source: Source, system: str | None, held_out: Container[bytes] = (), loss: str | None = None
    ) -> None:
        """With a `loss`, each row must also hold an example for it."""
        self.source = source
        self.prompts: Spool[Prompt] = Spool()
        self.answered = 0
        self.dropped = Counter[str]()
        content = hashlib.sha256()
        for index, line in enumerate(read_rows(source)):
            content.update(json.dumps(line.row, sort_keys=True, default=str).encode())
            prompt = to_prompt(line, source, index)
            if loss and isinstance(reason := fixed_examples(prompt, source, loss, line.place), str):
                self.dropped[reason] += 1
            elif held_out and _identity(prompt) in held_out:
                self.dropped["in_evaluation"] += 1
            else:
                self.prompts.append(with_system(prompt, system))
                self.answered += prompt.answer is not None
        self.digest = content.hexdigest()
        """Of the rows and not the bytes, so that moving the file or changing its line ends is no edit."""
        if not self.prompts and self.dropped.keys() != {"in_evaluation"}:
            raise InputError(f"No row of {source.path} can be trained on: {tally(self.dropped)}.")
        if not self.prompts:
            raise InputError(f"Every prompt in {source.path} is also an evaluation prompt. Evaluate on other prompts.")


def identities(pools: Iterable[Pool]) -> set[bytes]:
    return {_identity(prompt) for pool in pools for prompt in pool.prompts}


def _identity(prompt: Prompt) -> bytes:
    """Equal for prompts that differ only in their system message or spacing."""
    turns = [message["content"].split() for message in prompt.messages if message["role"] != "system"]
    return hashlib.blake2b(json.dumps(turns).encode(), digest_size=16).digest()
