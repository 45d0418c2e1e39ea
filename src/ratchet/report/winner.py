"""Which of several runs has the best model, by the gate's own test.

The leader wins if it is proven better than each of the others. Every checkpoint of every run had a chance to lead by
luck, since the same prompts chose each run's best, so the risk is shared among them all.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from ratchet.errors import DamagedError
from ratchet.evaluate.compare import ROUNDING, Scale, Scores, compare
from ratchet.history.references import start_of
from ratchet.measures import Measure, merit
from ratchet.report.comparable import Differences, conditions, differences
from ratchet.report.overview import MeasuredRun
from ratchet.report.samples import read_columns
from ratchet.report.status import figure, merit_in
from ratchet.report.text import counted


@dataclass
class Entrant:
    """A run's best model. The last four fields are of the leader against it, and None for the leader itself."""

    label: str
    run: str
    iteration: int
    figure: float | None
    """Its held-out reward, loss or accuracy."""
    behind: float | None = None
    interval: tuple[float, float] | None = None
    proven: bool | None = None
    more_prompts: int | None = None
    """About how many more would prove the lead."""


@dataclass
class Ranking:
    entrants: list[Entrant]
    """The leader first. In the order given, if they cannot be compared."""
    left_out: dict[str, str]
    """By label, why."""
    unlike: Differences = field(default_factory=dict)
    """What differs in how the entrants were measured. Then nothing is tested."""
    winner: str | None = None
    """Its label."""
    measure: Measure = "reward"
    prompts: int = 0
    risk: float = 0.0
    checkpoints: int = 0
    """Those that share the risk."""

    @property
    def verdict(self) -> str:
        """Who won, or why nobody did, in a few sentences."""
        if len(self.entrants) < 2:
            return "No winner: fewer than two runs have held-out figures to compare."
        if self.unlike:
            return f"No winner: the runs were not evaluated alike. They differ in {', '.join(self.unlike)}."
        leader, *others = self.entrants
        if self.winner:
            rivals = others[0].label if len(others) == 1 else "each of the others"
            untrained = "" if leader.iteration else " That is its starting model, though."
            return f"Winner: {leader.label}. Its best model is proven better than that of {rivals}.{untrained}"
        close = [each for each in others if not each.proven]
        beaten = [each.label for each in others if each.proven]
        is_beaten = f" {_listed(beaten)} {'are' if beaten[1:] else 'is'} proven worse." if beaten else ""
        if tied := [each.label for each in close if abs(each.behind or 0) <= ROUNDING]:
            return f"No winner: {_listed([leader.label, *tied])} tie.{is_beaten}"
        needed = [each.more_prompts or 0 for each in close]
        outlook = f" If the lead holds, about {counted(max(needed), 'more prompt')} would prove it." * all(needed)
        unbeaten = _listed([each.label for each in close], "or")
        return f"No winner: {leader.label} leads, but is not proven better than {unbeaten}.{outlook}{is_beaten}"

    @property
    def method(self) -> str:
        """Empty if nothing was tested."""
        return (
            f"This is the gate's test on {counted(self.prompts, 'held-out prompt')}, with a risk of {self.risk:g} "
            f"shared among {counted(self.checkpoints, 'checkpoint')}. It compares these models: with another seed, "
            "the same settings may rank differently."
        ) * bool(self.prompts)


def rank(runs: Mapping[str, MeasuredRun]) -> Ranking:
    """The runs are by the label that the verdict is to call them."""
    scores, left_out = dict[str, Scores](), dict[str, str]()
    for label, run in runs.items():
        if merit_in(run.best) is None or {0, run.state.best} & run.state.outdated:
            left_out[label] = "it has no current held-out figures"
        elif found := _scores(run):
            scores[label] = found
        else:
            left_out[label] = "its held-out tables are damaged"
    runs = {label: runs[label] for label in scores}
    entrants = [Entrant(label, run.name, run.state.best, figure(run.best)) for label, run in runs.items()]
    ranking = Ranking(entrants, left_out, differences([_conditions(run) for run in runs.values()]))
    ranking.measure = next((run.state.measure for run in runs.values()), "reward")
    if len(runs) < 2 or ranking.unlike:
        return ranking

    entrants.sort(key=lambda each: -(merit_in(runs[each.label].best) or 0.0))
    leader, *others = entrants
    ranking.prompts = len(scores[leader.label].answered)
    ranking.risk = min(run.recipe.evaluate.risk for run in runs.values())
    ranking.checkpoints = sum(max(len(run.state.trained), 1) for run in runs.values())
    risk = ranking.risk / ranking.checkpoints
    starts = ((run.recipe.evaluation_rewards, run.state.evaluated["eval", 0].evaluation) for run in runs.values())
    scale = max(Scale.of(*each) for each in starts)
    for each in others:
        lead = compare(scores[leader.label], scores[each.label], scale)
        assert lead
        each.behind, each.interval = lead.gain, lead.interval
        each.proven, each.more_prompts = lead.is_proven(risk), lead.more_prompts(risk)
    ranking.winner = leader.label if all(each.proven for each in others) else None
    return ranking


def _conditions(run: MeasuredRun) -> dict[str, str]:
    """A loss is per token, so it compares only under one tokenizer. Only a common starting model vouches for that."""
    assert run.state.opened
    root = start.root if (start := start_of(run.state)) and start.root else run.state.opened.fingerprints["model"]
    tokens = {"the model whose tokens the loss counts": root.digest[:12]} if run.state.measure == "loss" else {}
    return conditions(run, "eval") | tokens


def _scores(run: MeasuredRun) -> Scores | None:
    """Best's, in an order that depends on the prompts and not on their places in a file. None if they are damaged."""
    known, columns = run.prompts["eval"], ["draw", "k", "reward", "loss", "accuracy"]
    places = {draw: place for place, draw in enumerate(sorted(known, key=lambda draw: (known[draw].prompt, draw)))}
    try:
        tables = [
            read_columns(run.folder, each.file, columns) for each in run.state.shards(run.state.best, "eval_scores")
        ]
    except DamagedError:
        return None
    if not (rows := [row for table in tables for row in table.to_pylist() if row["draw"] in places]):
        return None
    scores = Scores(np.full((len(places), 1 + max(row["k"] for row in rows)), np.nan), np.zeros(len(places), bool))
    for row in rows:
        found = merit(row["reward"], row.get("loss"), row.get("accuracy"))
        scores.rewards[places[row["draw"]], row["k"]] = np.nan if found is None else found
        scores.answered[places[row["draw"]]] = True
    return scores


def _listed(labels: list[str], word: str = "and") -> str:
    return f" {word} ".join(filter(None, [", ".join(labels[:-1]), labels[-1]]))
