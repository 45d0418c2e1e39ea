"""A run's own answers as training examples again: those that it kept, in the way that it trained on them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ratchet.errors import InputError
from ratchet.files import columns
from ratchet.files.cells import Line, brief, cell, has, number
from ratchet.files.read import read_rows
from ratchet.files.run_rows import CONDITIONED, draw_of
from ratchet.recipe.sources import Source
from ratchet.recipe.train import LossName, TrainsOn
from ratchet.records import Sample


def loss_for(source: Source) -> LossName:
    """Every fixed row has an advantage, whatever the run's loss, so those do not count."""
    losses: set[LossName] = set()
    unexplained_rewards = set()
    for line in filter(_was_kept, read_rows(source)):
        if _is_paired(line):
            losses.add("dpo")
        elif _is_sampled(line) and cell(line, "advantage") is not None:
            losses.add("grpo")
        elif has(line, "outcome") and not has(line, CONDITIONED):
            unexplained_rewards.add(number(line, "reward", ""))
    if len(losses) > 1:
        raise InputError(f"{source.path} holds responses that several methods selected. Train on one iteration's.")
    if len(unexplained_rewards) > 1:
        raise InputError(
            f"{source.path} has no '{CONDITIONED}' column to say if its worse responses were trained on with their "
            "reward in the prompt. Write it again with `ratchet samples`, or set train.loss to sft to imitate them all."
        )
    return next(iter(losses), "sft")


def read_examples(
    lines: Iterable[tuple[int, Line]],
    source: Source,
    trains_on: TrainsOn,
    dropped: Counter[str],
    recognised: columns.Recognised | None,
) -> Iterator[Sample]:
    """The answers to one draw are a group, wherever they stand in the file."""
    groups: dict[str, list[tuple[int, Line]]] = defaultdict(list)
    for index, line in lines:
        if _was_kept(line):
            groups[repr([_is_sampled(line), *draw_of(line.row)])].append((index, line))
        elif outcome := cell(line, "outcome"):
            dropped[f"{outcome}_in_the_run"] += 1
        else:
            raise InputError(
                f"{line.place} is a response that the run had not selected for training. Use `ratchet samples RUN "
                "--kept --json` or the table `examples`, or run `ratchet select` on this file first."
            )
    kept = [line for group in groups.values() for _, line in group]
    if kept and trains_on == "pairs" and not any(map(_is_paired, kept)):
        raise InputError(f"The run made no pairs of the responses in {source.path}. Leave train.loss unset.")
    if kept and trains_on == "advantages" and all(cell(line, "advantage") is None for line in kept):
        raise InputError(f"The run gave the responses in {source.path} no advantages. Leave train.loss unset.")
    for position, group in enumerate(groups.values()):
        members = [(_sample(line, source, index, position, recognised), line) for index, line in group]
        yield from {"responses": _imitated, "pairs": _pairs, "advantages": _weighted}[trains_on](members, dropped)


def why_not_fixed(line: Line) -> str | None:
    """Why a run's answer is no example to imitate under its plain prompt."""
    if not has(line, "outcome"):
        raise InputError(
            f"{line.place} is from a run's table, which does not say whether the response was rejected. Use the rows "
            "of `ratchet samples RUN --kept --json`."
        )
    if not _was_kept(line):
        return "not_kept_in_the_run"
    return "rejected" if _numbers(line, "beaten_by") else "conditioned" if cell(line, CONDITIONED) else None


def is_disadvantaged(line: Line) -> bool:
    """Whether the answer did worse than its group, so that imitating it would turn the lesson round."""
    try:
        return (advantage := number(line, "advantage", "")) is not None and advantage < 0
    except InputError:  # there is no such column, or it is the user's own
        return False


def _was_kept(line: Line) -> bool:
    """The tables `examples` and `fixed` hold only what was kept, and only they have a column of advantages."""
    return cell(line, "outcome") == "kept" if has(line, "outcome") else has(line, "advantage")


def _is_sampled(line: Line) -> bool:
    return cell(line, "weights_from") is not None


def _is_paired(line: Line) -> bool:
    return bool(_numbers(line, "beats") or _numbers(line, "beaten_by"))


def _numbers(line: Line, name: str) -> list[int]:
    value = cell(line, name) or []
    if not (isinstance(value, list) and all(isinstance(each, int) for each in value)):
        raise InputError(
            f"{line.place}: '{name}' should be a list of numbers, not {brief(value)}. Save a run's rows as JSON Lines "
            "or Parquet."
        )
    return value


def _sample(line: Line, source: Source, index: int, draw: int, recognised: columns.Recognised | None) -> Sample:
    if conditioned := cell(line, CONDITIONED):
        line = line._replace(row=line.row | {"prompt": conditioned})
    prompt, fields = columns.to_labelled_prompt(line, source, index, recognised), columns.answer_fields(line, source)
    # A conditioned prompt has no ids, and its answer keeps its own.
    if cell(line, "prompt_token_ids") is None and "transcript" not in fields:
        fields["token_ids"] = _numbers(line, "token_ids") or None
    return Sample(**vars(replace(prompt, row={})), **fields, draw=draw, k=line.row["k"])


def _imitated(members: Sequence[tuple[Sample, Line]], dropped: Counter[str]) -> Iterator[Sample]:
    beaten = {k for _, line in members for k in _numbers(line, "beats")}
    for sample, line in members:
        if sample.k in beaten or _numbers(line, "beaten_by"):
            dropped["rejected"] += 1
        elif is_disadvantaged(line):
            dropped["disadvantaged"] += 1
        else:
            yield sample


def _weighted(members: Sequence[tuple[Sample, Line]], dropped: Counter[str]) -> Iterator[Sample]:
    for sample, line in members:
        if (advantage := number(line, "advantage", "")) is None:
            dropped["no_advantage"] += 1
        else:
            yield replace(sample, advantage=advantage, logprobs=cell(line, "logprobs") if sample.token_ids else None)


def _pairs(members: Sequence[tuple[Sample, Line]], dropped: Counter[str]) -> Iterator[Sample]:
    present = Counter(sample.k for sample, _ in members)
    for sample, line in members:
        if present[sample.k] > 1:
            raise InputError(
                f"{line.place}: response {sample.k} of this draw is in the file twice, so its pairs are unclear. Train "
                "on one run's responses at a time."
            )
    beats = {sample.k: [k for k in _numbers(line, "beats") if k in present] for sample, line in members}
    beaten = {k for ks in beats.values() for k in ks}
    for sample, _ in members:
        if beats[sample.k] or sample.k in beaten:
            yield replace(sample, beats=beats[sample.k])
        else:
            dropped["lost_its_pair"] += 1
