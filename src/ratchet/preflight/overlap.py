"""Overlap among a recipe's training, gate and test prompts, as warnings and as rows. It changes no run."""

from collections.abc import Iterator

from ratchet.blend.overlap import Overlap
from ratchet.preflight.inputs import Inputs
from ratchet.records import Row


def find_overlap(inputs: Inputs) -> Overlap:
    return Overlap(
        {
            "train": [pool.prompts for pool in (*inputs.training, *inputs.fixed)],
            "gate": [pool.prompts for pool in inputs.held_out["eval"]],
            "test": [pool.prompts for pool in inputs.held_out["test"]],
        }
    )


def overlap_warnings(overlap: Overlap, measure: str = "reward") -> Iterator[str]:
    distort = "lower" if measure == "loss" else "inflate"
    for (use, source, other_use), count in overlap.counts().items():
        where, effect = (
            ("evaluate.sources", f"The gate chooses on them, so they {distort}")
            if other_use == "gate"
            else ("the training data", f"They are still trained on, which can {distort}")
        )
        yield (
            f"{count:,} of the {use} prompts of '{source}' are also in {where}, or nearly so. {effect} the "
            f"{'test' if use == 'test' else 'held-out'} {measure}. `ratchet check --overlap FILE` lists the pairs."
        )


def overlap_rows(overlap: Overlap) -> Iterator[Row]:
    for pair in overlap.pairs():
        row: Row = {"kind": pair.kind}
        for prefix, use, prompt in (("", pair.use, pair.prompt), ("other_", pair.other_use, pair.other)):
            row |= {f"{prefix}use": use, f"{prefix}prompt_id": prompt.prompt_id, f"{prefix}prompt": prompt.question}
        yield row
