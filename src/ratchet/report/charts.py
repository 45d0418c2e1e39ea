"""The report's plots, as SVG images. Titles and legends are the page's, so no user's text is ever drawn here."""

import base64
import io
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from ratchet.report.overview import Results
from ratchet.report.theme import LIGHT, themed
from ratchet.report.words import gate_of, is_doubtful, unproven_leader

COLOURS = [colour for name, colour in LIGHT.items() if name.startswith("series-")]
EARLY, REJECTED = LIGHT["faint"], LIGHT["bad"]
MOST_POINTS = 200
WIDE, MEDIUM, NARROW = 11.2, 7.2, 3.8
"""Widths in inches: for a desktop, for a tablet or paper, and for a phone."""

Item = TypeVar("Item")
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "ratchet",
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": LIGHT["axis"],
    "axes.labelcolor": LIGHT["soft"],
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": LIGHT["grid"],
    "xtick.color": LIGHT["soft"],
    "ytick.color": LIGHT["soft"],
}


class Line(NamedTuple):
    colour: str
    x: Sequence[float]
    y: Sequence[float]
    is_dashed: bool = False


class Images(NamedTuple):
    widest: str
    narrower: dict[int, str]
    """By the widest window that each is for, in pixels."""


def at_each_width(draw: Callable[..., str]) -> Images:
    return Images(draw(width=WIDE), {520: draw(width=NARROW), 880: draw(width=MEDIUM)})


def thinned(items: Sequence[Item], most: int) -> list[Item]:
    """Evenly spaced ones, the first and the last among them."""
    if len(items) <= most:
        return list(items)
    return [items[round(index * (len(items) - 1) / (most - 1))] for index in range(most)]


def reward(
    runs: Sequence[Results],
    places: Sequence[Sequence[int]],
    x_label: str,
    measure: str = "reward",
    colours: Sequence[str] = COLOURS,
    width: float = WIDE,
) -> str:
    """The held-out figures of the runs that have this measure, with intervals and verdicts.

    `places` has each run's position on the x axis, by iteration.
    """
    with _axes(x_label, width, height=3.1 if width == WIDE else 2.6) as axes:
        axes.set_ylabel(f"held-out {measure}{' (lower is better)' * (measure == 'loss')}")
        # Side by side, so that runs with the same start or the same schedule do not hide each other's intervals.
        nudge = max(each[-1] for each in places) * 0.045 / width
        for index, (run, colour, place) in enumerate(zip(runs, colours, places, strict=False)):
            if run.state.measure == measure:
                _draw_checkpoints(axes, run, colour, [x + nudge * (index - (len(runs) - 1) / 2) for x in place])
        return _image(axes)


def marks(runs: Sequence[Results]) -> dict[str, str]:
    """The legend of `reward`, with only those marks that these runs have."""
    gates = [(each["gate"], each["index"] == run.state.best) for run in runs for each in run.checkpoints]
    whole = [gate for gate, is_best in gates if not (gate["partial"] or is_best)]
    early = [gate for gate, _ in gates if gate["partial"]]
    found = {
        ("★", "best"): True,
        ("●", "a new best at the time"): any(gate["best"] and not is_doubtful(gate) for gate in whole),
        ("◐", "half filled: a new best that is not proven"): any(is_doubtful(gate) for gate, _ in gates),
        ("◇", "leads, not proven"): any(unproven_leader(run.status) for run in runs),
        ("○", "the start, or not best"): any(run.state.best for run in runs) or any(gate["accepted"] for gate in whole),
        ("✖", "rejected"): any(not gate["accepted"] for gate in whole),
        ("▽", "judged early, on some of the prompts"): any(gate["accepted"] for gate in early),
        ("▼", "rejected early, on some of the prompts"): any(not gate["accepted"] for gate in early),
    }
    return dict(each for each, is_drawn in found.items() if is_drawn)


def lines(series: Sequence[Line], x_label: str, share: bool = False) -> str:
    with _axes(x_label) as axes:
        for colour, x, y, is_dashed in series:
            parts = min(len(x), MOST_POINTS)
            means = ([part.mean() for part in np.array_split(np.asarray(each), parts)] for each in (x, y))
            style = ("o" if len(x) <= 24 else "") + ("--" if is_dashed else "-")
            axes.plot(*means, style, color=colour, linewidth=1.4, markersize=3)
        if share:
            axes.set_ylim(-0.03, 1.03)
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        elif min(min(line.y) for line in series) >= 0:  # from zero, or noise looks like a trend
            axes.set_ylim(0, axes.dataLim.ymax * 1.08 or 1)
        return _image(axes)


def histogram(
    counts: Sequence[tuple[str, Counter[float]]], x_label: str, whole: bool = False, narrow: bool = False
) -> str:
    """Shares of answers, with a bar of each colour in every bin. `whole` values are never split between bins."""
    values = sorted({value for _, each in counts for value in each})
    low, high = values[0], values[-1]
    few = len(values) <= 6 and not whole
    if few:
        width = min(np.diff(values), default=1.0)
        centres = np.array(values)
        few = width >= (high - low) / 20
    if not few:
        width = np.ceil((high - low + 1) / 20) if whole else (high - low) / 20
        edges = np.arange(low - 0.5, high + width, width) if whole else np.linspace(low, high, 21)
        centres = edges[:-1] + width / 2
    with _axes(x_label, width=2.7 if narrow else 3.6) as axes:
        for index, (colour, each) in enumerate(counts):
            heights: Any = [each[value] for value in values]
            heights = np.array(heights) if few else np.histogram(values, edges, weights=heights)[0]
            bar = width * (0.5 if few else 0.86) / len(counts)
            axes.bar(centres + bar * (index - (len(counts) - 1) / 2), heights / each.total(), bar, color=colour)
        if few:
            axes.set_xticks(values, [f"{value:zg}" for value in values])
            axes.set_xlim(low - width / 2, high + width / 2)
        elif not whole:
            axes.xaxis.set_major_locator(MaxNLocator(6))
            axes.xaxis.set_major_formatter("{x:zg}")
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        return _image(axes)


def _draw_checkpoints(axes: Axes, run: Results, colour: str, place: Sequence[float]) -> None:
    judged = [0, *(each["index"] for each in run.checkpoints)]
    leader, name = unproven_leader(run.status), run.state.measure
    drawn = sorted({*thinned(judged, 60), run.state.best, leader or 0} - run.state.outdated)
    figures = {each: found for each in drawn if (found := run.held_out(each))}
    for each in (each for each, found in figures.items() if found["partial"]):
        on_axis = axes.get_xaxis_transform()  # a height would rank it
        face = REJECTED if each in run.state.rejected else "white"
        axes.plot(place[each], 0, "v", color=colour, mfc=face, ms=9, transform=on_axis, clip_on=False, zorder=3)
    scored = {each: found for each, found in figures.items() if not found["partial"] and found[name] is not None}
    kept = [each for each in scored if each not in run.state.rejected]
    axes.plot([place[each] for each in kept], [scored[each][name] for each in kept], color=colour, linewidth=1.6)
    for each, found in scored.items():
        if found["interval"]:
            axes.vlines(place[each], *found["interval"], color=colour, alpha=0.35, linewidth=2.5)
        verdict = run.state.evaluated["eval", each].verdict
        mark: dict[str, Any] = {"marker": "o", "color": colour, "markersize": 6}
        if each == run.state.best:
            mark |= {"marker": "*", "markersize": 14}
        elif each == leader:
            mark |= {"marker": "D", "markerfacecolor": "white", "markersize": 8, "markeredgewidth": 1.6}
        elif verdict and not verdict.accepted:
            mark |= {"marker": "X", "markerfacecolor": REJECTED, "markersize": 8}
        elif not (verdict and verdict.best):
            mark["markerfacecolor"] = "white"
        if (gate := gate_of(run.status, each)) and is_doubtful(gate):
            mark |= {"fillstyle": "left", "markerfacecoloralt": "white"}
        axes.plot(place[each], found[name], **mark)
    if 0 in scored:
        axes.hlines(scored[0][name], place[0], place[-1], colour, alpha=0.5, linewidth=0.8, linestyle=(0, (4, 4)))


@contextmanager
def _axes(x_label: str, width: float = 3.6, height: float = 2.1) -> Iterator[Axes]:
    """Without pyplot, which would look for a screen and keep the figure. Fixed margins line the plots up."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(width, height))
        figure.subplots_adjust(0.62 / width, 0.46 / height, 1 - 0.16 / width, 1 - 0.08 / height)
        axes = figure.add_subplot(xlabel=x_label)
        axes.xaxis.set_major_locator(MaxNLocator(round(width * 1.4), integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.yaxis.set_major_locator(MaxNLocator(round(height * 2.5), steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(lambda value, _: _in_full(value, axes))
        yield axes


def _in_full(tick: float, axes: Axes) -> str:
    """Matplotlib would put a common factor such as 1e-7 above the plot, where there is no room for it."""
    low, high = axes.get_ylim()
    return "0" if abs(tick) < (high - low) * 1e-9 else f"{tick:g}"


def _image(axes: Axes) -> str:
    drawing = io.StringIO()
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(drawing, format="svg", facecolor="white", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(themed(drawing.getvalue()).encode()).decode()}"
