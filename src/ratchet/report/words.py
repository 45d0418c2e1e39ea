"""Status in words, for log lines and table cells."""

from ratchet.progress import tally
from ratchet.report.status import Status


def number(value: float | None, form: str = ".3f") -> str:
    return "-" if value is None else format(value, form)


def interval(figures: Status) -> str:
    return "{:.2f} to {:.2f}".format(*figures["interval"]) if figures["interval"] else "-"


def verdict(iteration: Status) -> str:
    if gate := iteration["gate"]:
        word = "new best" if gate["best"] else "accepted" if gate["accepted"] else "rejected"
        return f"{word} (more unscored)" if gate["more_unscored"] else f"{word} ({gate['gain']:+.3f})"
    return "nothing to train on" if iteration["stages"]["train"]["state"] == "skipped" else "unfinished"


def figures_line(figures: Status) -> str:
    return f"reward {number(figures['reward'])} ({interval(figures)}), {figures['finished']:.0%} finished"


def stage_line(iteration: Status, name: str) -> str:
    """What a stage did, without its time."""
    stage = iteration["stages"][name]
    rows, dropped = f"{stage['rows']:,}", f"; dropped {tally(stage['dropped'])}" if stage["dropped"] else ""
    if stage["state"] in ("pending", "skipped"):
        return stage.get("reason", stage["state"])
    match name:
        case "blend":
            return f"{rows} prompts"
        case "generate":
            return f"{rows} answers, {stage['tokens']:,} tokens, {number(stage['finished'], '.0%')} finished{dropped}"
        case "score":
            unscored = f", {stage['unscored']:,} unscored" if stage["unscored"] else ""
            return f"mean reward {number(stage['reward'])}{unscored}"
        case "select":
            return f"kept {rows}{dropped}"
        case "train":
            return f"{rows} examples, mean loss {stage['loss']:.3f}"
    return f"{figures_line(iteration['eval'])}: {verdict(iteration)}" if iteration["eval"] else f"{rows} answers so far"
