"""A job with phases, for people to read."""

from ratchet.cli import show
from ratchet.cli.show import line
from ratchet.report import words
from ratchet.report.status import Status, figure, held_out


def job(status: Status, store: str | None, stages: bool = False) -> None:
    """With `stages`, each phase in full comes first."""
    for phase in status["phases"] if stages else ():
        if "iterations" in phase:
            show.run(phase, store, stages)
            line()
    line(f"Job {status['run']}: {status['state']}" + (f". {status['message']}" if status["message"] else ""))
    if status["parent"]:
        line("Branched from {run} at {start}.".format(**status["parent"]))
    headers = ["phase", "run", "state", "starts from", "iterations", "best", "held out, start → best"]
    show.print_table(headers, list(map(_row, status["phases"])))
    if best := status["best"]:
        line(f"Best: {words.model(best['iteration'])} of {best['run']}. {words.job_gain(status)}".rstrip())
    for warning in status["warnings"]:
        line(f"Warning: {warning}")


def next_step(status: Status, store: str | None) -> None:
    if not any(phase.get("best") for phase in status["phases"]):
        line(f"\nTo see why: {show.command(store, 'report', status['run'], '-o', status['run'] + '.html')}")
    elif best := status["best"]:
        lead = "To export it all the same" if best["setbacks"] else "Next"
        line(f"\n{lead}: {show.command(store, *words.job_export(status))}")


def _row(phase: Status) -> list[str]:
    if "iterations" not in phase:
        return [phase["phase"], phase["run"], phase["state"], *"----"]
    start, best = (words.number(figure(held_out(phase, each))) for each in (0, phase["best"]))
    figures = f"{phase['measure']} {start} → {best}"
    return [phase["phase"], phase["run"], phase["state"], words.start(phase), *show.summary(phase)[:2], figures]
