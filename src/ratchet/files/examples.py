"""Training examples as rows of users' files: answers, answers with an advantage, or pairs."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby
from typing import Any

from ratchet.errors import InputError
from ratchet.files import columns, conversations, run_examples
from ratchet.files.cells import Line, cell, has, number, spellings
from ratchet.files.layouts import SIDES, verdict
from ratchet.files.read import read_rows
from ratchet.files.reference_responses import with_its_reference
from ratchet.files.run_rows import is_runs_answer
from ratchet.recipe.sources import Source
from ratchet.recipe.train import LossName, TrainsOn, Turns
from ratchet.records import Draw, Prompt, Row, Sample

TEMPERATURE = "logprobs_temperature"
"""The column that says what the `logprobs` mean. It is null where they are not those that were sampled with."""

ABOUT_A_RESPONSE = ("token_ids", "logprobs", TEMPERATURE, "reward", "rewards", "unscored", "reasoning", "advantage")


def loss_for(source: Source) -> LossName:
    """The loss that a file's columns ask for."""
    first = next(read_rows(source))
    if is_runs_answer(first.row):
        return run_examples.loss_for(source)
    if all(has(first, side) for side in SIDES):
        if has(first, source.columns.response or "response"):
            raise InputError(
                f"{source.path} holds both responses and pairs. Set train.loss to sft or grpo for the first, or to dpo."
            )
        return "dpo"
    return "grpo" if any(cell(line, "advantage") is not None for line in read_rows(source)) else "sft"


def sampling_temperature(source: Source) -> float | None:
    first = next(read_rows(source))
    return number(first, TEMPERATURE, "") if has(first, TEMPERATURE) else None


def read_examples(
    lines: Iterable[tuple[int, Line]],
    source: Source,
    trains_on: TrainsOn,
    dropped: Counter[str],
    recognised: columns.Recognised | None = None,
    turns: Turns = "last",
    left_out: Counter[str] | None = None,
) -> Iterator[Sample]:
    """The rows are all a run's own answers, or none is. `left_out` counts the `turns` that `last` passes over."""
    first = next(rest := iter(lines))
    is_from_run = is_runs_answer(first[1].row)

    def all_alike() -> Iterator[tuple[int, Line]]:
        for index, line in chain([first], rest):
            if is_runs_answer(line.row) != is_from_run:
                raise InputError(f"{source.path} holds a run's responses and other rows. Train on them separately.")
            yield index, line

    if is_from_run:
        return run_examples.read_examples(all_alike(), source, trains_on, dropped, recognised)
    return _read(all_alike(), source, trains_on, dropped, recognised, turns, left_out)


def _read(
    lines: Iterable[tuple[int, Line]],
    source: Source,
    trains_on: TrainsOn,
    dropped: Counter[str],
    recognised: columns.Recognised | None,
    turns: Turns,
    left_out: Counter[str] | None,
) -> Iterator[Sample]:
    """Neighbouring rows with one prompt are a group, in which an answer that is in several pairs comes once."""
    temperature = sampling_temperature(source) if trains_on == "advantages" else None
    rows = ((columns.to_labelled_prompt(line, source, index, recognised), line) for index, line in lines)
    for position, (_, members) in enumerate(groupby(rows, key=lambda each: columns.identity(each[0]))):
        prompts, group = zip(*members, strict=True)
        draw = Draw(**vars(prompts[0]) | {"row": {}}, draw=position)
        if trains_on == "pairs":
            yield from _pairs(draw, group, source, dropped, turns)
            continue
        for k, line in enumerate(group):
            [fields] = conversations.answers(line, source, draw, [None], turns)
            sample = Sample(**vars(draw) | fields, k=k)
            if left_out is not None and turns == "last":
                left_out["turns"] += conversations.turns_left_out(line, source, draw)
            if trains_on == "responses" and verdict(line) is False:
                dropped["undesirable"] += 1
            elif trains_on == "responses" and run_examples.is_disadvantaged(line):
                dropped["disadvantaged"] += 1
            elif trains_on == "responses":
                yield sample
            elif (advantage := number(line, "advantage", "Run `ratchet select --method groups` first.")) is None:
                dropped["no_advantage"] += 1
            else:
                yield replace(sample, advantage=advantage, logprobs=_logprobs(line, sample, temperature))


def fixed_examples(
    prompt: Prompt, source: Source, trains_on: TrainsOn, place: str = "", turns: Turns = "last"
) -> list[Sample] | str:
    """The answer, conversation or pair that a prompt's row holds, as text, or the reason to drop it.

    An answer gets the advantage 1, under which `grpo` imitates it as `sft` does.
    """
    line, sides = Line(place, prompt.row), SIDES if trains_on == "pairs" else [None]
    if source._trained_reference:
        line = Line(place, with_its_reference(line, prompt, source, source._trained_reference))
    if trains_on != "pairs" and source.columns.rules > 1:
        if is_runs_answer(line.row) and (reason := run_examples.why_not_fixed(line)):
            return reason
        if run_examples.is_disadvantaged(line):
            return "disadvantaged"
    as_text: Row = {"prompt_token_ids": None, "token_ids": None, "calls": []}
    good, *bad = (
        Sample(**vars(prompt) | fields | as_text, k=k)
        for k, fields in enumerate(conversations.answers(line, source, prompt, sides, turns))
    )
    if not (good.finished and (good.transcript or good.response.strip())):
        return "empty" if good.finished else "cut_off"
    if not bad and verdict(line) is False:
        return "undesirable"
    if not bad:
        return [replace(good, advantage=1.0)]
    return "tied" if _are_tied(vars(good), vars(bad[0])) else [replace(good, beats=[1]), *bad]


def _are_tied(chosen: Row, rejected: Row) -> bool:
    same_response = chosen["response"].strip() == rejected["response"].strip()
    return same_response and chosen.get("transcript") == rejected.get("transcript")


def pair_row(chosen: Sample, rejected: Sample) -> Row:
    """The chosen answer's row, with what describes a response given for each side."""
    gone = spellings(chosen.row, {"response", "finish_reason", "num_tokens", *ABOUT_A_RESPONSE})
    gone = [*gone, *spellings(chosen.row, ["transcript", "calls"] if chosen.transcript else [])]
    row = {name: value for name, value in chosen.row.items() if name not in gone}
    row |= {"prompt_id": row.get("prompt_id", chosen.prompt_id), **columns.asked_columns(chosen)}
    for side, sample in zip(SIDES, (chosen, rejected), strict=True):
        row |= {side: sample.response, f"{side}_reward": sample.reward, f"{side}_finish_reason": sample.finish_reason}
        if sample.token_ids:
            row[f"{side}_token_ids"] = sample.token_ids
        if sample.transcript:
            row |= {f"{side}_transcript": sample.transcript, f"{side}_calls": [vars(call) for call in sample.calls]}
    return row


def _pairs(draw: Draw, lines: Sequence[Line], source: Source, dropped: Counter[str], turns: Turns) -> list[Sample]:
    answers: dict[str, Sample] = {}

    def answer(fields: dict[str, Any]) -> Sample:
        return answers.setdefault(repr(fields), Sample(**vars(draw) | fields, k=len(answers)))

    for line in lines:
        chosen, rejected = conversations.answers(line, source, draw, SIDES, turns)
        if _are_tied(chosen, rejected):
            dropped["tied"] += 1
        else:
            answer(chosen).beats.append(answer(rejected).k)
    return list(answers.values())


def _logprobs(line: Line, sample: Sample, temperature: float | None) -> list[float] | None:
    if temperature is None or not sample.token_ids:
        return None
    if cell(line, TEMPERATURE) != temperature:
        raise InputError(f"{line.place} was not sampled at the first row's temperature. Train on them separately.")
    logprobs = cell(line, "logprobs")
    if not (isinstance(logprobs, list) and [type(each) for each in logprobs] == [float] * len(sample.token_ids)):
        raise InputError(f"{line.place} should have a number in `logprobs` for each of its `token_ids`.")
    return logprobs
