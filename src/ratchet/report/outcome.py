"""What has come of a run or a job so far, in a few sentences."""

from ratchet.report import words
from ratchet.report.falls import fall_on_test
from ratchet.report.status import Status, figure, held_out, is_comparable
from ratchet.store.entries import ENDED


def outcome(status: Status) -> str:
    return _of_job(status) if "phases" in status else _of_run(status)


def headline(status: Status) -> str:
    best, measure = status["best"], status["measure"]
    before, after = (words.number(figure(held_out(status, each))) for each in (0, best))
    if is_comparable(status, best):
        return f"Best is iteration {best}: the held-out {measure} went from {before} to {after}."
    return f"Best is {words.model(best)}, with a held-out {measure} of {after}."


def doubts(status: Status) -> list[str]:
    """Like the headline, they hold no text of a user's."""
    return fall_on_test(status) or ["The test data does not confirm a gain."] * words.is_unconfirmed(status)


def _of_run(status: Status) -> str:
    return _joined(_progress(status), headline(status), words.gain_line(status), *doubts(status), words.lead(status))


def _progress(status: Status) -> str:
    run, done = f"The run '{status['run']}'", len(status["iterations"])
    if status["state"] not in ENDED:
        return f"{run} has done {done:,} of {status['planned_iterations']:,} iterations."
    return f"{run} {'stopped early' if status['state'] == 'stopped' else 'is complete'}, after iteration {done}."


def _of_job(job: Status) -> str:
    state = "is complete" if job["state"] == "complete" else "is not complete yet"
    best = job["best"] and f"Its best model is {words.model(job['best']['iteration'])} of {job['best']['run']}."
    return _joined(f"The job '{job['run']}' {state}.", best, words.job_gain(job), *job["warnings"])


def _joined(*sentences: str | None) -> str:
    return " ".join(filter(None, sentences))
