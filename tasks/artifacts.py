"""What the Prefect UI shows beside the logs, and the events that automations can wait for.

Users' and models' text goes only into table cells. Those stay literal, while Markdown there renders HTML.
"""

import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from prefect import artifacts
from prefect.events import emit_event
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings

from ratchet import progress
from ratchet.errors import first_line
from ratchet.loop.driver import Driver
from ratchet.loop.shards import read
from ratchet.report import words
from ratchet.report.falls import fall_on_test
from ratchet.report.overview import Results
from ratchet.report.status import Status, figure, run_status, with_gain
from ratchet.transcripts import as_text

log = logging.getLogger(__name__)

SAMPLES_SHOWN = 5
CHARACTERS_SHOWN = 2000
CHECKPOINTS_SHOWN = 100
SECONDS_AFTER_A_FAILURE = 300


def publish(driver: Driver, iteration: int, stage: str) -> None:
    """After a checkpoint has been evaluated, or tested."""
    status = run_status(driver.recipe.name or "", driver.state, alive=True)
    entry = driver.state.evaluated["eval", iteration]
    judged = status["iterations"][iteration - 1] if stage == "evaluate" and entry.verdict and not entry.again else None
    with _optional():
        if judged:
            _emit(status, judged, store=driver.folder.url.rpartition("/")[0])
        status = with_gain(status, driver.folder, driver.state)
        if judged:
            about = f"The gate's verdict on iteration {iteration}, and the {status['measure']} curve"
            artifacts.create_markdown_artifact(
                _verdict(Results(status, driver.state), judged), _key(status, "verdict"), about
            )
        if stage == "evaluate":
            about = f"Responses to the first held-out prompts after iteration {iteration}"
            artifacts.create_table_artifact(_answers(driver, iteration), _key(status, "answers"), about)
        about = f"Held-out results by checkpoint. Best is {words.model(status['best'])}. {words.gain_line(status)}"
        artifacts.create_table_artifact(_results(status), _key(status, "results"), about.rstrip())


@contextmanager
def progress_shown() -> Iterator[None]:
    """A progress artifact for each part of a task that lasts a while."""
    shown: dict[str, Any] = {}
    last = time.monotonic()

    def show(label: str, share: float) -> None:
        nonlocal last
        if time.monotonic() - last >= progress.SECONDS_BETWEEN_LINES or (share == 1 and label in shown):
            last = time.monotonic() + SECONDS_AFTER_A_FAILURE
            with _optional():
                if label in shown:
                    artifacts.update_progress_artifact(shown[label], 100 * share)
                else:
                    shown[label] = artifacts.create_progress_artifact(100 * share, description=label)
                last = time.monotonic()

    progress.watchers.append(show)
    try:
        yield
    finally:
        progress.watchers.remove(show)


def _emit(status: Status, iteration: Status, store: str) -> None:
    gate, index = iteration["gate"], iteration["index"]
    outcome = "promoted" if gate["best"] else "accepted" if gate["accepted"] else "rejected"
    resource = {"prefect.resource.id": f"ratchet.run.{status['run']}", "prefect.resource.name": status["run"]}
    about = {"run": status["run"], "store": store, "iteration": index, "weights": iteration["weights"]}
    about[status["measure"]] = figure(iteration["eval"])
    emit_event(f"ratchet.checkpoint.{outcome}", resource, payload=about | gate)


def _verdict(run: Results, iteration: Status) -> str:
    from ratchet.report import charts  # matplotlib takes long to import

    gate, measure = iteration["gate"], run.state.measure
    curve = charts.reward([run], [range(run.state.started + 1)], "iteration", measure)
    gain = words.with_interval({"mean": gate["gain"], "interval": gate["interval"]})
    export = " ".join(words.leader_export(run.status))
    paragraphs = [
        f"## Iteration {iteration['index']}: {words.verdict(iteration, name_sources=False)}",
        f"Held-out {words.figures_line(iteration['eval'])}. Against iteration {gate['against']}, the best before it, "
        f"the gain is {gain}{' on some of the prompts' * gate['partial']}. {words.clipping(run.status)}",
        words.meaning(run.status),
        "The table of results names the source that broke its guard." * bool(gate["broken_guards"]),
        f"Training goes on from iteration {run.state.head}, and best is now iteration {run.state.best}. "
        f"{words.certainty(run.status)} {words.gain_line(run.status)}",
        words.lead(run.status) + f" To export it: `ratchet {export}`" * bool(export),
        f"![Held-out {measure} by checkpoint]({curve})",
        "The star is the best checkpoint, a diamond one that leads but is not proven, and a cross a rejected one. "
        "A triangle on the axis is one whose evaluation stopped early.",
    ]
    return "\n\n".join(each.strip() for each in paragraphs if each)


def _results(status: Status) -> list[dict[str, str]]:
    judged = [each for each in status["iterations"] if each["eval"]][-CHECKPOINTS_SHOWN:]
    earlier = dict.fromkeys(status["outdated"], "; measured in an earlier way, so not comparable")
    fell = ": below the starting model" if fall_on_test(status) else ": no clear gain" * words.is_unconfirmed(status)
    rows = [
        ("0", status["baseline"], "starting model" + earlier.get(0, "")),
        *((str(each["index"]), each["eval"], words.verdict(each) + earlier.get(each["index"], "")) for each in judged),
        ("0", status["test"]["baseline"], "starting model, on the test prompts"),
        (str(status["best"]), status["test"]["best"], f"best, on the test prompts{fell}"),
    ]
    return [
        {
            "iteration": index,
            status["measure"]: words.number(figure(figures)) + " (partial)" * figures["partial"],
            "95% interval": words.interval(figures),
            **_of_sampling(figures),
            "gate": verdict,
        }
        for index, figures, verdict in rows
        if figures
    ]


def _of_sampling(figures: Status) -> dict[str, str]:
    if figures["length"] is None:
        return {}
    return {"finished": f"{figures['finished']:.0%}", "tokens": f"{figures['length']:.1f}"}


def _answers(driver: Driver, iteration: int) -> list[dict[str, str]]:
    samples = read(driver, driver.state.shards(iteration, "eval_scores")[:1])
    return [
        {
            "prompt": sample.question[:CHARACTERS_SHOWN],
            "response": as_text(sample.transcript, sample.response)[:CHARACTERS_SHOWN],
            "reference": (sample.answer or "")[:CHARACTERS_SHOWN],
            driver.state.measure: words.number(getattr(sample, driver.state.measure)),
        }
        for sample in [sample for sample in samples if sample.k == 0][:SAMPLES_SHOWN]
    ]


def _key(status: Status, what: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", f"{status['run']}-{what}".lower()).strip("-")


@contextmanager
def _optional() -> Iterator[None]:
    """The journal has it all, so a server that is down for a while costs the run nothing."""
    try:
        # With Prefect's defaults each update would hold up the work for a minute or more.
        with temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}):
            yield
    except Exception as error:
        log.warning("Prefect's UI misses an update: %s.", first_line(error))
