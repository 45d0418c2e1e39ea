"""The HTML report: one file with no scripts, which loads nothing."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from importlib.metadata import version
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from ratchet.progress import tally
from ratchet.report import changes, charts, comparable, origin, text, theme, timeline, words
from ratchet.report.checks import check
from ratchet.report.commands import command
from ratchet.report.differences import Value, chosen_differences
from ratchet.report.drop_counts import REASONS
from ratchet.report.lineage import Lineage
from ratchet.report.overview import Overview
from ratchet.report.periods import Period
from ratchet.report.status import Status
from ratchet.report.winner import rank
from ratchet.terminal import printable

MOST_RUNS = len(charts.COLOURS)
_MOST_SCORES = 24

_CURVES = {
    "loss": ("Loss", "On each step's own examples."),
    "entropy": ("Entropy", "In nats a token. Near 0, responses are all alike."),
    "grad_norm": ("Gradient norm", "Before clipping. Spikes are unstable steps."),
    "margin": ("Margin", "How far chosen responses lead rejected ones."),
    "accuracy": ("Pair accuracy", "The share of pairs that it orders rightly."),
    "kl": ("KL divergence", "How far it has moved from the reference."),
    "clipped": ("Clipped tokens", "The share whose update was limited."),
    "sampler_gap": ("Sampler gap", "In log-probs. Stale responses widen it."),
}


class Chart(NamedTuple):
    title: str
    note: str
    image: str
    value: str = ""
    """In place of a plot of one point."""


def render(runs: Sequence[Overview], colours: Sequence[str] = charts.COLOURS, as_section: bool = False) -> str:
    """`as_section`, it is one run's part of a job's page."""
    # An iteration is no common measure: one method takes 3 large ones, and another 200 small ones.
    responses = "responses" if any(run.recipe.generate.by == "data" for run in runs) else "responses sampled"
    x_label = "iteration" if len(runs) == 1 else responses
    places = [range(len(run.sampled)) if len(runs) == 1 else run.sampled for run in runs]
    evaluated = dict.fromkeys(run.state.measure for run in runs if run.status["baseline"])
    unlike, conditions = comparable.unlike(runs)
    names = list(dict.fromkeys(name for run in runs for name in run.score_names))
    comparisons = changes.compare(runs)  # before the checks, since it may find damage
    return template("report.html.jinja").render(
        as_section=as_section,
        at=f"{runs[0].name}-" * as_section,
        runs=runs,
        colours={run.name: theme.variable(colour) for run, colour in zip(runs, colours, strict=False)},
        early_colour=theme.variable(charts.EARLY),
        checks={run.name: check(run) for run in runs},
        unlike=unlike,
        unlike_conditions={key: list(map(Value, values)) for key, values in conditions.items()},
        differences=chosen_differences(runs),
        ranking=rank({run.name: run for run in runs}) if len(runs) > 1 else None,
        held_out_charts={
            measure: charts.at_each_width(partial(charts.reward, runs, places, x_label, measure, colours))
            for measure in evaluated
        },
        marks=charts.marks(runs),
        measure=" or ".join(dict.fromkeys(run.state.measure for run in runs)),
        from_data=all(run.recipe.generate.by == "data" for run in runs),
        sampling_charts=list(_sampling_charts(runs, colours, places, x_label)),
        score_names=names,
        score_charts=list(_score_charts(names[:_MOST_SCORES], runs, colours, places, x_label)),
        training_charts=list(_training_charts(runs, colours)),
        spreads={
            run.name: list(_spreads(run, colour, narrow=len(runs) > 1))
            for run, colour in zip(runs, colours, strict=False)
        },
        timelines={run.name: timeline.images(run.state, colour) for run, colour in zip(runs, colours, strict=False)},
        comparisons=comparisons,
        lineages={run.name: Lineage(run.state, run.state.best).summary() for run in runs},
        reasons=REASONS,
        version=version("ratchet-llm"),
    )


@cache
def template(name: str) -> Any:
    environment = Environment(
        loader=PackageLoader("ratchet.report"),
        autoescape=True,
        finalize=lambda value: type(value)(printable(value)) if type(value) in (str, Markup) else value,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"words": words, "origin": origin, "tally": tally, "endings": text.ENDINGS}
    environment.globals |= {"palette": theme.stylesheet(), "command": _command}
    environment.filters |= {
        "number": words.number,
        "shortened": text.shortened,
        "directed": text.directed,
        "turns": text.stored_turns,
        "counted": text.counted,
        "iterations": text.iterations,
        "duration": text.duration,
        "thinned": charts.thinned,
    }
    return environment.get_template(name)


def _command(run: Overview, *arguments: str) -> str:
    return command(run.folder.parent.url, *arguments)


def _sampling_charts(
    runs: Sequence[Overview], colours: Sequence[str], places: Sequence[Sequence[int]], x_label: str
) -> Iterator[Chart]:
    def chart(title: str, note: str, figure: Callable[[Overview, Status], Any], share: bool = False) -> list[Chart]:
        series = []
        for run, colour, place in zip(runs, colours, places, strict=False):
            points = [(place[each["index"]], figure(run, each)) for each in run.status["iterations"]]
            if known := [point for point in points if point[1] is not None]:
                series.append(charts.Line(colour, [x for x, _ in known], [y for _, y in known]))
        if len(runs) == 1 and series and len(series[0].y) == 1:
            return [Chart(title, note, "", words.number(series[0].y[0], ".0%" if share else ",.4g"))]
        return [Chart(title, note, charts.lines(series, x_label, share))] if series else []

    scored_alike = not comparable.differences([comparable.grading(run, "score") for run in runs])
    note = "On the training prompts." if scored_alike else "Not comparable: the rewards differ."
    yield from chart("Mean reward", note, lambda _, each: each["stages"]["score"]["reward"])
    yield from chart("Mean length", "In tokens.", lambda _, each: each["stages"]["generate"]["length"])
    for title, name in {"Turns": "turns", "Tool calls": "tool_calls", "Tool errors": "tool_errors"}.items():
        if any(each["stages"]["generate"].get(name) for run in runs for each in run.status["iterations"]):
            yield from chart(title, "In an episode, on average.", partial(_in_an_episode, name))
    note = "Prompts that gave something to train on."
    yield from chart("Useful groups", note, lambda run, each: run.periods.useful.get(each["index"]), share=True)


def _in_an_episode(name: str, _: Overview, iteration: Status) -> float | None:
    sampled = iteration["stages"]["generate"]
    return sampled[name] / sampled["episodes"] if sampled.get("episodes") else None


def _score_charts(
    names: Sequence[str],
    runs: Sequence[Overview],
    colours: Sequence[str],
    places: Sequence[Sequence[int]],
    x_label: str,
) -> Iterator[Chart]:
    for name in names:
        series, notes = [], []
        for run, colour, place in zip(runs, colours, places, strict=False):
            for split, label in {"eval": "held out", "train": "sampled"}.items():
                if points := {at: means[name] for at, means in run.named[split].items() if name in means}:
                    values = list(points.values())
                    series.append(charts.Line(colour, [place[at] for at in points], values, split == "train"))
                    notes.append(f"{label} {words.number(values[-1])}")
        note = f"Latest: {', '.join(notes)}." if len(runs) == 1 else ""
        yield Chart(f"{text.one_line(name):.60}", note, charts.lines(series, x_label))


def _training_charts(runs: Sequence[Overview], colours: Sequence[str]) -> Iterator[Chart]:
    losses = {run.recipe.train.loss for run in runs}
    for name, (title, note) in _CURVES.items():
        if name == "loss" and len(losses) > 1:
            note = "Not comparable between different losses."
        elif name == "loss" and losses == {"grpo"}:
            note = "Under GRPO it wanders about 0, and need not fall."
        curves = [(colour, run.curves.get(name)) for run, colour in zip(runs, colours, strict=False)]
        series = [charts.Line(colour, curve[1], curve[0]) for colour, curve in curves if curve]
        if any(any(line.y) for line in series) or (series and name == "loss"):
            yield Chart(title, note, charts.lines(series, "optimizer step", share=name == "accuracy"))


def _spreads(run: Overview, colour: str, narrow: bool) -> Iterator[Chart]:
    both: list[tuple[str, Period | None]] = [(charts.EARLY, run.periods.early), (colour, run.periods.late)]
    if rewards := [(shade, period.rewards) for shade, period in both if period and period.rewards]:
        yield Chart(
            "Responses by reward", "Of those that were scored.", charts.histogram(rewards, "reward", narrow=narrow)
        )
    if lengths := [(shade, period.lengths) for shade, period in both if period and period.lengths]:
        note = f"The limit is {text.counted(run.recipe.generate.max_new_tokens, 'token')}."
        yield Chart("Responses by length", note, charts.histogram(lengths, "tokens", whole=True, narrow=narrow))
