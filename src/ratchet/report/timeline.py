"""The report's timeline: when each role worked, and when it waited."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ratchet.history.busy import Interval, Timeline, timeline
from ratchet.history.state import State
from ratchet.report import charts

MOST_BARS = 300
"""In a lane. Beyond that they would be thinner than a line, so a column's height shows the share of its time."""
LATEST_ITERATIONS = 8
_HEIGHT = 0.7


def images(state: State, colour: str) -> dict[str, charts.Images]:
    """By title. A long run's end is also shown enlarged."""
    whole = timeline(state)
    if not whole.lanes:
        return {}
    found = {"The whole run": charts.at_each_width(partial(_draw, whole, 0, colour))}
    if len(ends := sorted(whole.iterations.values())) > 2 * LATEST_ITERATIONS:
        latest = partial(_draw, whole, ends[-LATEST_ITERATIONS - 1], colour)
        found[f"The last {LATEST_ITERATIONS} iterations"] = charts.at_each_width(latest)
    return found


def _draw(whole: Timeline, start: float, colour: str, width: float) -> str:
    units = {"hours": 3600, "minutes": 60}
    name, unit = next((each for each in units.items() if whole.seconds - start > 5 * each[1]), ("seconds", 1))
    with charts._axes(name, width, height=0.8 + 0.34 * len(whole.lanes)) as axes:
        for place, lane in enumerate(reversed(whole.lanes.values())):
            calls, model = ([each for each in kind if each[1] > start] for kind in (lane.calls, lane.model))
            for intervals, shade in ((calls, charts.EARLY), (model, colour)):
                if max(len(calls), len(model)) <= MOST_BARS:
                    bars = [(first / unit, (last - first) / unit) for first, last in intervals]
                    axes.broken_barh(bars, (place, _HEIGHT), color=shade, linewidth=0)
                else:
                    edges = np.linspace(start, whole.seconds, MOST_BARS + 1)
                    tops = place + _HEIGHT * shares(intervals, edges.tolist())
                    axes.stairs(tops, edges / unit, baseline=place, fill=True, color=shade, linewidth=0)
        for resume in charts.thinned(whole.resumes, MOST_BARS):
            axes.axvline(resume / unit, color=charts.REJECTED, linewidth=1, linestyle=(0, (3, 2)))
        trained = charts.thinned(
            [each for each in sorted(whole.iterations.items()) if each[1] > start], round(width * 1.8)
        )
        above = axes.secondary_xaxis("top")
        above.set_xticks([at / unit for _, at in trained], [str(index) for index, _ in trained])
        above.spines["top"].set_visible(False)
        axes.figure.subplots_adjust(top=1 - 0.26 / (0.8 + 0.34 * len(whole.lanes)))
        axes.set_yticks([place + _HEIGHT / 2 for place in range(len(whole.lanes))], list(reversed(whole.lanes)))
        axes.set(xlim=(start / unit, whole.seconds / unit), ylim=(-0.15, len(whole.lanes) - 0.15))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.tick_params(axis="y", length=0)
        axes.grid(False)
        return charts._image(axes)


def shares(intervals: Sequence[Interval], edges: Sequence[float]) -> "np.ndarray[tuple[int], np.dtype[np.float64]]":
    """How much of the time between each two edges is covered by these intervals, which are in order and apart."""
    if not intervals:
        return np.zeros(len(edges) - 1)
    lengths = np.diff(intervals).ravel()
    covered = np.column_stack([lengths.cumsum() - lengths, lengths.cumsum()])
    return np.diff(np.interp(edges, np.ravel(intervals), covered.ravel())) / np.diff(edges)
