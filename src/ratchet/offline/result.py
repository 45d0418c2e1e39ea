"""What a single stage writes and reports."""

from collections import Counter
from dataclasses import dataclass

from ratchet.files import columns
from ratchet.progress import tally
from ratchet.records import Prompt, Row


@dataclass(frozen=True)
class Result:
    rows: int
    dropped: Counter[str]
    remark: str = ""

    def describe(self, what: str) -> str:
        dropped = f"; dropped {tally(self.dropped)}" if self.dropped else ""
        return f"{self.rows:,} {'row' if self.rows == 1 else 'rows'} {what}{dropped}. {self.remark}".rstrip()


def prompt_columns(prompt: Prompt) -> Row:
    return {
        "prompt_id": prompt.prompt_id,
        **columns.asked_columns(prompt),
        "answer": prompt.answer,
        "source": prompt.source,
    }
