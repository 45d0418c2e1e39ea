"""The figures in which a checkpoint is below the starting model, told in sentences."""

from ratchet.report.status import Status, held_out, is_comparable
from ratchet.report.text import counted
from ratchet.report.words import SPLIT_NAMES
from ratchet.store.entries import Split

MOST_SOURCES = 5
_ROUNDING = 1e-9


def falls(status: Status, iteration: int) -> list[str]:
    """`status` has that iteration's gain."""
    return [*(fall_on_test(status) if iteration == status["best"] else ()), *falls_by_source(status, iteration)]


def fall_on_test(status: Status) -> list[str]:
    start, best = status["test"]["baseline"], status["test"]["best"]
    return [f"The test reward {_told(start, best)}."] if start and best and _is_below(best, start["reward"]) else []


def falls_by_source(status: Status, iteration: int) -> list[str]:
    """Only clear ones. Among many sources, some fall a little by chance."""
    pairs: dict[Split, tuple[Status | None, Status | None]] = {}
    if is_comparable(status, iteration):
        pairs["eval"] = status["baseline"], held_out(status, iteration)
    if iteration == status["best"]:
        pairs["test"] = status["test"]["baseline"], status["test"]["best"]
    found = [
        f"The {SPLIT_NAMES[split]} reward on the source '{name}' {_told(start, after['sources'][name])}."
        for split, (before, after) in pairs.items()
        if iteration and before and after and len(before["sources"]) > 1
        for name, start in before["sources"].items()
        if name in after["sources"] and _is_clear(start, after["sources"][name], _gains(status, split).get(name))
        if not (split == "eval" and _is_allowed(start, after["sources"][name], status["guards"].get(name)))
    ]
    more = len(found) - MOST_SOURCES
    return found[:MOST_SOURCES] + [f"It also fell on {counted(more, 'more source')}."] * (more > 0)


def _gains(status: Status, split: str) -> Status:
    return status["gain"][split]["sources"] if status["gain"] and status["gain"][split] else {}


def _is_clear(before: Status, after: Status, gain: Status | None) -> bool:
    """Pairing finds a steady fall among prompts whose rewards differ widely, but needs more than a few of them."""
    if gain and gain["mean"] < 0 and not gain["within_noise"]:
        return _is_below(after, before["reward"])
    return _is_below(after, (before["interval"] or [before["reward"]])[0])


def _is_allowed(before: Status, after: Status, max_drop: float | None) -> bool:
    return max_drop is not None and not _is_below(after, before["reward"] - max_drop)


def _is_below(figures: Status, limit: float | None) -> bool:
    return limit is not None and figures["reward"] is not None and figures["reward"] < limit - _ROUNDING


def _told(before: Status, after: Status) -> str:
    return f"fell from {before['reward']:.3f} to {after['reward']:.3f}, over {counted(before['prompts'], 'prompt')}"
