"""Answers to the same held-out prompts, before training and after."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import pyarrow as pa
import pyarrow.compute as pc

from ratchet.records import Row
from ratchet.report import paired
from ratchet.report.comparable import conditions
from ratchet.report.overview import Overview
from ratchet.report.thumbnails import thumbnail

SHOWN = {"better": 4, "worse": 3, "the same": 2}
_SHOWS_THE_CHANGE = {"better": ("lowest", "highest"), "worse": ("highest", "lowest"), "the same": ("most typical",) * 2}
"""Which of a prompt's answers to show, before and after. The first ones may be equal although the means differ."""
_THUMBNAILS = 6
_TEXTS = ["prompt_id", "prompt", "images", "answer", "response", "transcript", "num_tokens", *paired.COLUMNS]


@dataclass
class Moves:
    """How many prompts one run answers better than before, and worse."""

    run: Overview
    gains: dict[int, float]
    """By draw, where both models have a score."""
    newly_finished: int
    """Of the better ones, those that the starting model did not finish."""

    def count(self, kind: str) -> int:
        return sum(_kind(gain) == kind for gain in self.gains.values())


@dataclass
class BeforeAndAfter:
    """The answers to one prompt."""

    kind: str
    before: list[tuple[list[Overview], Row]]
    """The starting models' answers. Runs mostly share one."""
    after: list[tuple[Overview, Row]]
    thumbnails: list[str]
    """Of the prompt's first images, as data URLs."""


@dataclass
class Comparison:
    """Of runs that are measured in the same way."""

    moves: list[Moves]
    examples: list[BeforeAndAfter]


def compare(runs: Sequence[Overview]) -> list[Comparison]:
    alike = defaultdict(list)
    for run in (run for run in runs if run.shown):
        in_order = frozenset((draw, each.prompt) for draw, each in run.prompts["eval"].items())
        alike[in_order, frozenset(conditions(run, "eval").items())].append(run)
    return [_compare(each) for each in alike.values()]


def _compare(runs: Sequence[Overview]) -> Comparison:
    moves = [_moves(run) for run in runs]
    shared = [draw for draw in moves[0].gains if all(draw in each.gains for each in moves)]
    # Runs can move a prompt both ways. The largest move of any of them is the one worth seeing.
    gains = {draw: max((each.gains[draw] for each in moves), key=abs) for draw in shared}
    ranked = sorted(shared, key=lambda draw: -abs(gains[draw]))
    picked = [draw for kind in SHOWN for draw in [each for each in ranked if _kind(gains[each]) == kind][: SHOWN[kind]]]
    before = [_answers(each, 0, picked) for each in moves]
    after = [_answers(each, each.run.shown, picked) for each in moves]
    examples = []
    for draw in picked:
        distinct: dict[tuple[str, float], tuple[list[Overview], Row]] = {}
        for run, answers in zip(runs, before, strict=True):
            distinct.setdefault((answers[draw]["response"], answers[draw]["mean"]), ([], answers[draw]))[0].append(run)
        ours = [(run, answers[draw]) for run, answers in zip(runs, after, strict=True)]
        thumbnails = [
            thumbnail(runs[0].samples.image(each)) for each in (before[0][draw]["images"] or ())[:_THUMBNAILS]
        ]
        examples.append(BeforeAndAfter(_kind(gains[draw]), list(distinct.values()), ours, thumbnails))
    return Comparison(moves, examples)


def _moves(run: Overview) -> Moves:
    before, after = (paired.results(run.samples.read("eval", each, paired.COLUMNS)) for each in (0, run.shown))
    gains = paired.gains(before, after)
    better = (draw for draw, gain in gains.items() if _kind(gain) == "better")
    return Moves(run, gains, sum(before[draw].cut_off and not after[draw].cut_off for draw in better))


def _answers(moves: Moves, iteration: int, draws: list[int]) -> dict[int, Row]:
    """One answer to each draw, with the `mean` reward of its `answers`, and `which` of them it is."""
    found = {}
    for table in moves.run.samples.read("eval", iteration, _TEXTS):
        wanted = pc.is_in(table["draw"], pa.array(draws, pa.int64()))
        for draw, rows in paired.scored_by_draw(table.filter(wanted)).items():
            before, after = _SHOWS_THE_CHANGE[_kind(moves.gains[draw])]
            found[draw] = _pick(rows, after if iteration else before)
    return found


def _pick(rows: list[Row], which: str) -> Row:
    rewards = [row["reward"] for row in rows]
    mean = fmean(rewards)
    aim = {"lowest": min(rewards), "highest": max(rewards), "most typical": mean}[which]
    chosen = min(rows, key=lambda row: (abs(row["reward"] - aim), row["reward"]))
    return chosen | {"mean": mean, "answers": len(rows), "which": which}


def _kind(gain: float) -> str:
    return "better" if gain > 1e-9 else "worse" if gain < -1e-9 else "the same"
