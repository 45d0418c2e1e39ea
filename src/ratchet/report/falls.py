"""The figures in which a checkpoint is below the starting model, told in sentences. They need only the journal."""

from ratchet.report.status import Status, held_out
from ratchet.report.text import counted

MOST_SOURCES = 5
_ROUNDING = 1e-9


def falls(status: Status, iteration: int) -> list[str]:
    return [*(fall_on_test(status) if iteration == status["best"] else ()), *falls_by_source(status, iteration)]


def fall_on_test(status: Status) -> list[str]:
    start, best = status["test"]["baseline"], status["test"]["best"]
    return [f"The test reward {_told(start, best)}."] if start and best and _is_below(best, start["reward"]) else []


def falls_by_source(status: Status, iteration: int) -> list[str]:
    """Those to below the starting model's 95% interval. Among many sources, some fall a little by chance."""
    pairs = {}
    if not {0, iteration} & set(status["outdated"]):
        pairs["held-out"] = status["baseline"], held_out(status, iteration)
    if iteration == status["best"]:
        pairs["test"] = status["test"]["baseline"], status["test"]["best"]
    found = [
        f"The {split} reward on the source '{name}' {_told(start, after['sources'][name])}."
        for split, (before, after) in pairs.items()
        if before and after and len(before["sources"]) > 1
        for name, start in before["sources"].items()
        if name in after["sources"] and _is_below(after["sources"][name], (start["interval"] or [start["reward"]])[0])
    ]
    more = len(found) - MOST_SOURCES
    return found[:MOST_SOURCES] + [f"It also fell on {counted(more, 'more source')}."] * (more > 0)


def _is_below(figures: Status, limit: float | None) -> bool:
    return limit is not None and figures["reward"] is not None and figures["reward"] < limit - _ROUNDING


def _told(before: Status, after: Status) -> str:
    return f"fell from {before['reward']:.3f} to {after['reward']:.3f}, over {counted(before['prompts'], 'prompt')}"
