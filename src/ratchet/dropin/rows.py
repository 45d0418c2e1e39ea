"""The rows that `--dataset` and its companions ask for, in the order in which the scripts took them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

from ratchet.blend.filter import nothing_passes, sift
from ratchet.dropin.flags import Flags
from ratchet.errors import InputError
from ratchet.files import cells, columns
from ratchet.files.cells import Line, lookup
from ratchet.files.read import read_rows
from ratchet.files.spool import Spool
from ratchet.recipe import Recipe
from ratchet.recipe.sources import Source
from ratchet.records import Prompt, Row

Found = tuple[Line, Source, int]
"""A row, its source, and its number there."""


def sources(flags: Flags) -> list[Row]:
    """The recipe's `data.sources`."""
    found = []
    for given in map(str.strip, flags.dataset.split(",")):
        is_whole = "://" in given or Path(given).exists()
        path, _, folder = (given, "", "") if is_whole else given.partition("@")
        if not path:
            raise InputError(f"--dataset has an empty name in '{flags.dataset}'. Remove the stray comma.")
        source: Row = {"path": path.strip(), "limit": flags.max_samples}
        source |= {"split": flags.dataset_split} if "dataset_split" in flags.model_fields_set else {}
        found.append(source | ({"data_dir": folder.strip()} if folder else {}))
    return found


def blended(flags: Flags, recipe: Recipe) -> Iterator[Found]:
    probabilities = _probabilities(flags, len(recipe.data.sources))
    each = [_numbered(source) for source in recipe.data.sources]
    if len(probabilities) < 2:
        return chain.from_iterable(each)
    rows = Spool[Found]()
    ends = []
    for source_rows in each:
        for row in source_rows:
            rows.append(row)
        ends.append(len(rows))
    return (rows[index] for index in _interleaved([0, *ends], probabilities, recipe.seed))


def sliced(flags: Flags, rows: Iterable[Found]) -> Iterator[tuple[int, Found]]:
    """The rows of `--iter`, each with its place in the whole blend."""
    if flags.iter is None:
        yield from enumerate(rows)
        return
    start, seen = flags.iter * flags.rollout_batch_size, 0
    for seen, row in enumerate(islice(rows, start + flags.rollout_batch_size), 1):
        if seen > start:
            yield seen - 1, row
    if seen <= start:
        raise InputError(
            f"--iter {flags.iter} starts at row {start:,}, counting from 0, and there are only {seen:,} rows. Lower it "
            f"or {flags.flag('rollout_batch_size')}, or add prompts."
        )


def read_prompt(line: Line, source: Source, index: int, name: str | None, flag: str) -> Prompt:
    """From the column that `flag` named, or else from `input`, or else as Ratchet recognises it. With no answer."""
    if name or (cells.has(line, "input") and not cells.has(line, "instruction") and not source.columns.prompt):
        name = name or "input"
        if (value := column(line, [name], flag)) in (None, ""):
            raise InputError(f"{line.place}: '{name}' is empty. Remove the row, or name another column in {flag}.")
        named = [each for role in columns.NAMED_ROLES if (each := getattr(source.columns, role))]
        beside = {each: cells.cell(line, each) for each in named}
        line = line._replace(row=beside | {"prompt": value})
    unanswered = source.model_copy(update={"columns": source.columns.model_copy(update={"answer": ""})})
    try:
        return replace(columns.to_prompt(line, unanswered, index), row={})
    except InputError as error:
        raise InputError(str(error).replace("the source's columns.prompt", flag)) from None


def column(line: Line, names: Sequence[str], flag: str) -> Any:
    """The value in the first of these columns that the row has. `flag` is the one that names another."""
    if (name := next((name for name in names if cells.has(line, name)), None)) is None:
        raise InputError(
            f"{line.place} has no '{names[0]}' column. Its columns: {', '.join(line.row)}. Name one in {flag}."
        )
    return lookup(line.row, name)


def _numbered(source: Source) -> Iterator[Found]:
    kept = 0
    for index, (line, is_wanted) in enumerate(sift(read_rows(source), source)):
        if is_wanted:
            kept += 1
            yield line, source, index
    if not kept:
        raise nothing_passes(source)


def _probabilities(flags: Flags, count: int) -> list[float]:
    if not flags.dataset_probs:
        return []
    try:
        given = [float(word) for word in flags.dataset_probs.split(",")]
    except ValueError:
        given = []
    if len(given) != count or min(given) < 0 or not math.isclose(sum(given), 1, abs_tol=1e-8):
        raise InputError(
            f"{flags.flag('dataset_probs')} is '{flags.dataset_probs}'. It should be probabilities that add up to 1, "
            f"one for each source (here {count}), with commas between them."
        )
    return given


def _interleaved(bounds: Sequence[int], probabilities: list[float], seed: int) -> Iterable[int]:
    """By the function that the scripts called, so that a loop can change commands between two iterations."""
    import datasets  # takes over a second, which a single source need not pay

    numbers = [datasets.Dataset.from_dict({"row": range(start, stop)}) for start, stop in pairwise(bounds)]
    return datasets.interleave_datasets(numbers, probabilities, seed, stopping_strategy="first_exhausted")["row"][:]
