"""A source's prompts, read and checked once."""

import hashlib
import json
from collections.abc import Container, Iterable

from ratchet.errors import InputError
from ratchet.files.columns import to_prompt, with_system
from ratchet.files.examples import fixed_examples
from ratchet.files.read import read_rows
from ratchet.files.spool import Spool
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
        self.in_evaluation = 0
        """Rows left out because they are also held out."""
        self.tied = 0
        """Pairs left out because their answers are the same."""
        content = hashlib.sha256()
        for index, line in enumerate(read_rows(source)):
            content.update(json.dumps(line.row, sort_keys=True, default=str).encode())
            prompt = to_prompt(line, source, index)
            if loss and not fixed_examples(prompt, source, loss, line.place):
                self.tied += 1
            elif held_out and _identity(prompt) in held_out:
                self.in_evaluation += 1
            else:
                self.prompts.append(with_system(prompt, system))
                self.answered += prompt.answer is not None
        self.digest = content.hexdigest()
        """Of the rows and not the bytes, so that moving the file or changing its line ends is no edit."""
        if self.tied and not self.prompts:
            raise InputError(f"In every pair of {source.path}, the chosen answer is the rejected one.")
        if not self.prompts:
            raise InputError(f"Every prompt in {source.path} is also an evaluation prompt. Evaluate on other prompts.")


def identities(pools: Iterable[Pool]) -> set[bytes]:
    return {_identity(prompt) for pool in pools for prompt in pool.prompts}


def _identity(prompt: Prompt) -> bytes:
    """Equal for prompts that differ only in their system message or spacing."""
    turns = [message["content"].split() for message in prompt.messages if message["role"] != "system"]
    return hashlib.blake2b(json.dumps(turns).encode(), digest_size=16).digest()
