"""The HTML report of a job: its phases at a glance, and then each phase's own report."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from importlib.metadata import version
from itertools import accumulate, cycle
from typing import NamedTuple

from markupsafe import Markup

from ratchet.history.guards import measurement
from ratchet.report import charts, page, theme
from ratchet.report.chain import first_model, method
from ratchet.report.checks import check
from ratchet.report.overview import Overview
from ratchet.report.status import Status


class _Chart(NamedTuple):
    measure: str
    runs: list[str]
    images: charts.Images


def render(job: Status, runs: Sequence[Overview]) -> str:
    """`runs` are the phases that have begun."""
    colours = {run.name: colour for run, colour in zip(runs, cycle(charts.COLOURS))}
    sections = {run.name: Markup(page.render([run], [colours[run.name]], as_section=True)) for run in runs}
    return page.template("job.html.jinja").render(
        job=job,
        model=first_model(runs[0].state),
        runs={run.name: run for run in runs},
        colours={run: theme.variable(colour) for run, colour in colours.items()},
        method=method,
        warnings={run.name: [each.warning for each in check(run) if each.warning] for run in runs},
        charts=list(_charts(runs, colours)),
        sections=sections,
        version=version("ratchet-llm"),
    )


def _charts(runs: Sequence[Overview], colours: Mapping[str, str]) -> Iterator[_Chart]:
    """One for each way of measuring that several phases share. A phase's own chart is in its section."""
    measured = [(run, measurement(run.state.opened)) for run in runs if run.state.opened and run.status["baseline"]]
    for first, way in measured:
        alike = [run for run, other in measured if other == way]
        if len(alike) > 1 and alike[0] is first:
            starts = accumulate((len(run.sampled) - 1 for run in alike), initial=0)
            places = [range(start, start + len(run.sampled)) for run, start in zip(alike, starts, strict=False)]
            measure, own = first.state.measure, [colours[run.name] for run in alike]
            draw = partial(charts.reward, alike, places, "iterations, one phase after another", measure, own)
            yield _Chart(measure, [run.name for run in alike], charts.at_each_width(draw))
