"""The figures in which a checkpoint is below the starting model, told in sentences."""

from ratchet.report.status import Status, figure, held_out, is_comparable, measure_in, merit_in
from ratchet.report.text import counted
from ratchet.report.words import SPLIT_NAMES, fell
from ratchet.store.entries import Split

MOST_SOURCES = 5
_ROUNDING = 1e-9


def falls(status: Status, iteration: int) -> list[str]:
    """`status` has that iteration's gain."""
    return [*(fall_on_test(status) if iteration == status["best"] else ()), *falls_by_source(status, iteration)]


def fall_on_test(status: Status) -> list[str]:
    start, best = status["test"]["baseline"], status["test"]["best"]
    if not (start and best and _is_below(best, merit_in(start))):
        return []
    return [f"The test {status['measure']} {_told(start, best)}."]


def falls_by_source(status: Status, iteration: int) -> list[str]:
    """Only clear ones. Among many sources, some fall a little by chance."""
    pairs: dict[Split, tuple[Status | None, Status | None]] = {}
    if is_comparable(status, iteration):
        pairs["eval"] = status["baseline"], held_out(status, iteration)
    if iteration == status["best"]:
        pairs["test"] = status["test"]["baseline"], status["test"]["best"]
    found = [
        f"The {SPLIT_NAMES[split]} {status['measure']} on the source '{name}' {_told(start, after['sources'][name])}."
        for split, (before, after) in pairs.items()
        if iteration and before and after and len(before["sources"]) > 1
        for name, start in before["sources"].items()
        if name in after["sources"] and _is_clear(start, after["sources"][name], _gains(status, split).get(name))
        if not (split == "eval" and _is_allowed(start, after["sources"][name], status["guards"].get(name)))
    ]
    more = len(found) - MOST_SOURCES
    return found[:MOST_SOURCES] + [f"It also {fell(status['measure'])} on {counted(more, 'more source')}."] * (more > 0)


def _gains(status: Status, split: str) -> Status:
    return status["gain"][split]["sources"] if status["gain"] and status["gain"][split] else {}


def _is_clear(before: Status, after: Status, gain: Status | None) -> bool:
    """Pairing finds a steady fall among prompts whose rewards differ widely, but needs more than a few of them."""
    if gain and gain["mean"] < 0 and not gain["within_noise"]:
        return _is_below(after, merit_in(before))
    if not before["interval"]:
        return _is_below(after, merit_in(before))
    return _is_below(after, -before["interval"][1] if measure_in(before) == "loss" else before["interval"][0])


def _is_allowed(before: Status, after: Status, max_drop: float | None) -> bool:
    return max_drop is not None and not _is_below(after, (merit_in(before) or 0.0) - max_drop)


def _is_below(figures: Status, limit: float | None) -> bool:
    return limit is not None and (found := merit_in(figures)) is not None and found < limit - _ROUNDING


def _told(before: Status, after: Status) -> str:
    prompts = counted(before["prompts"], "prompt")
    return f"{fell(measure_in(before))} from {figure(before):.3f} to {figure(after):.3f}, over {prompts}"
