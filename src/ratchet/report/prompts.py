"""Which held-out and test prompts a run answered, read from its stored answers."""

import hashlib
import json
from collections.abc import Iterator
from typing import NamedTuple

from ratchet.files.columns import identity
from ratchet.history.state import State
from ratchet.records import Image, Prompt
from ratchet.report.samples import read_columns
from ratchet.store.entries import Split
from ratchet.store.objects import Store
from ratchet.store.tables import SPLITS

_COLUMNS = ["draw", "prompt_id", "source", "prompt", "messages", "images", "tools", "answer", "row", "row_digest"]


class Overlap(NamedTuple):
    shared: int
    """Test prompts that the gate also decided on."""
    prompts: int

    def __str__(self) -> str:
        return f"The gate's prompts include {self.shared:,} of the {self.prompts:,} test prompts"


class Digests(NamedTuple):
    """Of one prompt. Names of files and sources do not count."""

    prompt: str
    """With its reference."""
    row: str


def digests(state: State, folder: Store, split: Split) -> dict[int, Digests]:
    """By draw."""
    return {
        draw: Digests(digest([identity(prompt).hex(), prompt.answer]), digest(prompt.row))
        for draw, prompt in _answered(state, folder, split, 0)
    }


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def overlap(state: State, folder: Store) -> Overlap | None:
    """None if there is no test, or if some prompts that the gate had may no longer be known."""
    if ("test", 0) not in state.evaluated:
        return None
    # A rerun's ancestors may have had other prompts, but each had only one set.
    judged = [iteration for split, iteration in reversed(state.evaluated) if split == "eval"]
    judged.sort(key=lambda each: state.covered(each, "eval_samples"))  # the last counts, and a partial one has fewer
    by_run = {shard.file.run: each for each in judged for shard in state.shards(each, "eval_samples")[:1]}
    seen = {
        identity(prompt, loosely=True)
        for iteration in by_run.values()
        for _, prompt in _answered(state, folder, "eval", iteration)
    }
    shared = [identity(prompt, loosely=True) in seen for _, prompt in _answered(state, folder, "test", 0)]
    has_replaced_answers = state.evaluated["eval", 0].again and state.first_own > 1
    return None if has_replaced_answers and not any(shared) else Overlap(sum(shared), len(shared))


def _answered(state: State, folder: Store, split: Split, iteration: int) -> Iterator[tuple[int, Prompt]]:
    for shard in state.shards(iteration, SPLITS[split][0]):
        one_for_each = {row.pop("draw"): row for row in read_columns(folder, shard.file, _COLUMNS).to_pylist()}
        for draw, row in one_for_each.items():
            parsed = {key: json.loads(row.pop(key, None) or "null") for key in ("messages", "tools", "row")}
            row["prompt"] = parsed.pop("messages") or row["prompt"]
            row["images"] = [Image(sha256, read=bytes) for sha256 in row.get("images") or ()]
            yield draw, Prompt(**row, **parsed)
