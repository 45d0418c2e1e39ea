"""What Prefect's UI is given to show: artifacts, the log, a flow run's last message, and schedules."""

import json
import logging
from unittest.mock import Mock

import httpx
import pytest
from prefect import flow
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import ArtifactFilter, LogFilter
from prefect.logging.handlers import APILogWorker

from ratchet import InputError, progress
from ratchet.flows import loop
from ratchet.tasks import artifacts
from ratchet.tasks.artifacts import publish
from ratchet.tasks.optional import optional, with_retries
from ratchet.tasks.wording import for_the_form
from tests.report.reading import published
from tests.report.stored import store_run
from tests.support import stand_in
from tests.support.phases import with_phases
from tests.support.processes import wait_for


@pytest.fixture
def recipe(prefect, inline, monkeypatch, tmp_path):
    monkeypatch.setattr(artifacts, "publish", publish)
    monkeypatch.setattr("ratchet.report.charts.reward", lambda *_, **__: "plot")
    yield stand_in.install(monkeypatch, tmp_path)
    logging.getLogger("ratchet").handlers.clear()


def log_of(state, last):
    def read():
        APILogWorker.drain_all(timeout=10, at_exit=False)
        with get_client(sync_client=True) as client:
            found = client.read_logs(LogFilter(flow_run_id={"any_": [state.state_details.flow_run_id]}))
        return any(last in each.message for each in found) and [each.message for each in found]

    return wait_for(read)


def artifacts_of(state):
    with get_client(sync_client=True) as client:
        ours = ArtifactFilter(flow_run_id={"any_": [state.state_details.flow_run_id]})
        return sorted(client.read_artifacts(artifact_filter=ours), key=lambda each: each.key or "")


@pytest.mark.slow
def test_a_flow_run_ends_with_its_outcome_and_one_current_artifact_of_each_kind(recipe, monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    first, last = (loop.advance("demo", 1, str(recipe), return_state=True) for _ in range(2))
    assert first.message.startswith("The run 'demo' has done 1 of 2 iterations. Best is ")
    assert last.message.startswith("The run 'demo' is complete, after iteration 2. Best is ")
    lines = log_of(last, last.message)
    assert lines[-1] == last.message and not any("Finished in state" in each for each in lines)
    for state, iteration in ((first, 1), (last, 2)):
        answers, results, verdict = artifacts_of(state)
        assert [answers.key, results.key, verdict.key] == ["demo-answers", "demo-results", "demo-verdict"]
        assert json.loads(results.data)[-1]["iteration"] == str(iteration)
        assert f"### Iteration {iteration}: " in verdict.data and verdict.description.startswith("**The result.**")


@pytest.mark.slow
def test_a_deployments_error_is_told_once_in_the_forms_terms_and_a_jobs_outcome_names_its_best(recipe, monkeypatch):
    monkeypatch.setattr(artifacts, "publish", lambda *_: None)
    job = with_phases(recipe, {"name": "only", "iterations": 1})
    assert "The job 'job' is complete. Its best model is " in loop.post_train(str(job), return_state=True).message
    loop.post_train(str(recipe), overrides=["iterations=1"])
    with pytest.raises(InputError, match="give another --name"):
        loop.post_train(str(recipe), overrides=["train.learning_rate=0.5"])

    for module in ("flows.ending", "tasks.wording"):
        monkeypatch.setattr(f"ratchet.{module}.is_deployed", lambda: True)
    state = loop.post_train(str(recipe), overrides=["train.learning_rate=0.5"], return_state=True)
    assert state.is_failed() and state.message.startswith("The run 'demo' cannot be resumed")
    assert "\n    overrides: train.learning_rate=0.5" in state.message and "--" not in state.message
    assert log_of(state, state.message)[1:] == [state.message]


@pytest.mark.slow
def test_the_log_of_a_users_own_flow_is_left_alone(prefect):
    assert log_of(flow(name="theirs")(lambda: None)(return_state=True), "Finished in state Completed()")


@pytest.mark.parametrize(
    ("message", "worded"),
    [
        ("There is a run 'a' already. Give another --name.", "There is a run 'a' already. Give another `name`."),
        ("It holds no runs; is --store right?", "It holds no runs; is `store` right?"),
        ("--set takes KEY=VALUE.", "An override takes KEY=VALUE."),
        ("It ends early. Add --set iterations=3.", "It ends early. Add the override iterations=3."),
        ("It is full. Run the same command again.", "It is full. Press Retry."),
        ("Nothing is left. `ratchet rerun` can go on.", "Nothing is left. The deployment `rerun` can go on."),
        (
            "To go on:\n  ratchet rerun a --from 2:train --name b --set 'x=[1, 2]'",
            "To go on:\n  Start the deployment `rerun` with\n    run: a\n    start: 2:train\n    name: b\n"
            "    overrides: x=[1, 2]",
        ),
        ("Run `ratchet repair a --store b`, or add --served-model-name.\n  tool --name c", None),
    ],
)
def test_flags_become_the_forms_parameters(message, worded):
    assert for_the_form(message) == (worded or message)


def test_an_update_is_tried_again_while_the_servers_database_is_locked_and_not_when_it_is_down():
    request = httpx.Request("DELETE", "http://127.0.0.1/api")
    locked = httpx.HTTPStatusError("locked", request=request, response=httpx.Response(503))
    call = Mock(side_effect=[locked, httpx.ConnectError("down"), None])
    with optional():
        with_retries(lambda: call())()
    assert call.call_count == 2


def test_long_texts_are_whole_and_escaped_in_the_result_and_short_in_the_table():
    prompt = f"It begins {'and goes on ' * 40}to its question?"
    turns = [("assistant", "<b>Hm</b>\n\n# [a](b)"), ("user", "שלום"), ("assistant", "漢" * 99)]
    transcript = [{"role": role, "content": text} for role, text in turns]
    fields = {"reward": 1.0, "prompt": prompt, "response": "漢" * 99, "transcript": transcript}
    prefect = published(store_run(held_out=lambda *_: dict(fields), entropy=(1,)), 1)
    [row, *_] = prefect.create_table_artifact.call_args_list[0].args[0]
    assert row["prompt"].startswith("It begins")
    assert row["prompt"].endswith("question?") and len(row["prompt"]) <= 24 and len(row["response"]) <= 19
    html = prefect.create_markdown_artifact.call_args.args[0].splitlines()[-1]
    for whole in (prompt, "&lt;b&gt;Hm&lt;/b&gt;<br><br># [a](b)", '<div dir="rtl">שלום', "漢" * 99):
        assert html.startswith("<table>") and whole in html
