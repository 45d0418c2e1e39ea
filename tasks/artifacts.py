"""What the Prefect UI shows beside the logs, and the events that automations can wait for.

The UI lists a flow run's artifacts in no order, and at most 200. So each replaces the one before it, and a progress bar
goes when its task ends. Markdown there renders HTML, so users' and models' text is escaped or goes into table cells.
"""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from prefect import artifacts
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import ArtifactFilter, ArtifactFilterFlowRunId, ArtifactFilterKey
from prefect.events import emit_event
from prefect.runtime import flow_run, task_run
from rich.cells import cell_len, chop_cells

from ratchet import progress
from ratchet.loop.driver import Driver
from ratchet.loop.shards import read
from ratchet.records import Sample
from ratchet.report import outcome, words
from ratchet.report.falls import fall_on_test
from ratchet.report.overview import Results
from ratchet.report.status import Status, figure, run_status, with_gain
from ratchet.tasks.optional import optional, with_retries
from ratchet.terminal import printable
from ratchet.urls import BLOCK

SAMPLES_SHOWN = 5
CHECKPOINTS_SHOWN = 100
SECONDS_AFTER_A_FAILURE = 300
_WIDTHS = {"prompt": 24, "response": 34, "reference": 10}
"""In characters. Cells do not wrap, and on a laptop the table has about 600 pixels."""


def publish(driver: Driver, iteration: int, stage: str) -> None:
    """After a checkpoint has been evaluated, or tested."""
    from ratchet.tasks import verdict  # matplotlib takes long to import

    status = run_status(driver.recipe.name or "", driver.state, alive=True)
    entry, store = driver.state.evaluated["eval", iteration], driver.folder.parent.url
    with optional():
        if stage == "evaluate" and entry.verdict and not entry.again:
            _emit(status, status["iterations"][iteration - 1], store)
        status = with_gain(status, driver.folder, driver.state)
        shown = iteration if stage == "evaluate" else driver.state.best
        samples = read(driver, driver.state.shards(shown, "eval_scores")[:1])
        samples = [sample for sample in samples if sample.k == 0][:SAMPLES_SHOWN]

        page = verdict.markdown(Results(status, driver.state), _as_given(store), shown, samples)
        about = f"**The result.** {outcome.headline(status)}"
        _replace(artifacts.create_markdown_artifact, page, _key(status, "verdict"), about)
        about = f"Responses of {words.model(shown)}, in short. `{_key(status, 'verdict')}` has them in full."
        answers = _answers(samples, status["measure"])
        _replace(artifacts.create_table_artifact, answers, _key(status, "answers"), about)
        about = f"The figures of each checkpoint. {words.gain_line(status)}"
        _replace(artifacts.create_table_artifact, _results(status), _key(status, "results"), about.rstrip())


@contextmanager
def progress_shown() -> Iterator[None]:
    """A progress artifact for each part of a task that lasts a while."""
    shown: dict[str, Any] = {}
    last, task = time.monotonic(), task_run.id

    def show(label: str, share: float) -> None:
        nonlocal last
        is_due = time.monotonic() - last >= progress.SECONDS_BETWEEN_LINES or (share == 1 and label in shown)
        if is_due and task_run.id == task:  # another task may be at work in another thread
            last = time.monotonic() + SECONDS_AFTER_A_FAILURE
            with optional():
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
        if shown:
            with optional(), get_client(sync_client=True) as client:
                for each in shown.values():
                    with_retries(client.delete_artifact)(each)


def _as_given(store: str) -> str:
    """A block also has the keys to its store."""
    given = str(flow_run.parameters.get("store") or "").strip()
    return given if given.startswith(BLOCK) else store


def _replace(create: Callable[..., Any], data: Any, key: str, description: str) -> None:
    """Those of other flow runs stay. It is made anew and not updated, since automations may wait for that event."""
    new = with_retries(create)(data, key, description)
    if not flow_run.id:
        return
    ours = ArtifactFilter(key=ArtifactFilterKey(any_=[key]), flow_run_id=ArtifactFilterFlowRunId(any_=[flow_run.id]))
    with get_client(sync_client=True) as client:
        for each in with_retries(client.read_artifacts)(artifact_filter=ours):
            if each.id != new:
                with_retries(client.delete_artifact)(each.id)


def _emit(status: Status, iteration: Status, store: str) -> None:
    gate, index = iteration["gate"], iteration["index"]
    outcome = "promoted" if gate["best"] else "accepted" if gate["accepted"] else "rejected"
    resource = {"prefect.resource.id": f"ratchet.run.{status['run']}", "prefect.resource.name": status["run"]}
    about = {"run": status["run"], "store": store, "iteration": index, "weights": iteration["weights"]}
    about[status["measure"]] = figure(iteration["eval"])
    emit_event(f"ratchet.checkpoint.{outcome}", resource, payload=about | gate)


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


def _answers(samples: Sequence[Sample], measure: str) -> list[dict[str, str]]:
    rows = []
    for each in samples:
        texts = {"prompt": each.question, "response": each.response, "reference": each.answer or ""}
        cells = {name: _fitted(text, _WIDTHS[name]) for name, text in texts.items()}
        rows.append(cells | {measure: words.number(getattr(each, measure))})
    return rows


def _fitted(text: str, width: int) -> str:
    """Without its middle: a question, and an answer's verdict, are usually at the end."""
    if cell_len(line := printable(" ".join(text.split()))) <= width:
        return line
    start, end = chop_cells(line[:width], width // 2 - 1)[0], chop_cells(line[: -width - 1 : -1], width // 2 - 2)[0]
    return f"{start} … {end[::-1]}"


def _key(status: Status, what: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", f"{status['run']}-{what}".lower()).strip("-")
