"""Deployments on a real server, with a process worker, a store on S3 and a browser."""

import os
import subprocess
import sys
from datetime import UTC, datetime
from unittest.mock import patch

import httpx
import pytest
import yaml
from playwright.sync_api import expect
from prefect.events.worker import EventsWorker
from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings

from ratchet import open_run
from ratchet.blocks.recipe import StoredRecipe
from ratchet.blocks.store import ArtifactStore, resolve_store
from ratchet.store.journal import Journal
from ratchet.store.location import open_store
from ratchet.urls import credentials
from tests.support import s3
from tests.support.browser import browser_page
from tests.support.data import snapshot, write_recipe, write_rows
from tests.support.processes import running
from tests.support.service import FINAL, PASSWORD, service

pytestmark = pytest.mark.slow

MARKUP = "<b id=x>[a](b)</b>"

# It waits while a file `hold` exists, and fails while `down` does. Only training prompts are affected.
REWARD = """
import pathlib, subprocess, time
HERE = pathlib.Path(__file__).parent
GRANDCHILD = subprocess.Popen(["sleep", "600"])

def reward(prompt, response, answer):
    while prompt.startswith("Pick 1") and (HERE / "hold").exists():
        (HERE / "held").touch()
        time.sleep(0.1)
    return None if prompt.startswith("Pick 1") and (HERE / "down").exists() else response == answer
"""


@pytest.fixture(scope="module")
def shared(tmp_path_factory, tiny_model, s3_server):
    folder = tmp_path_factory.mktemp("service")
    recipe = yaml.safe_load(write_recipe(folder, tiny_model).read_text())
    write_rows(folder / "valid.jsonl", [{"prompt": text, "answer": "2"} for text in (MARKUP, "Pick 200", "Pick 201")])
    (folder / "reward.py").write_text(REWARD)
    recipe["score"] = {"rewards": [{"kind": "python", "function": f"{folder}/reward.py:reward", "timeout": 600}]}
    recipe["data"]["sources"], recipe["evaluate"]["sources"] = [f"{folder}/train.jsonl"], [f"{folder}/valid.jsonl"]
    with (
        service(folder, "block:team") as up,
        temporary_settings({PREFECT_API_URL: up.api, PREFECT_API_AUTH_STRING: PASSWORD}),
        patch.dict(credentials),
    ):
        keys = {"access_key_id": s3.KEY, "secret_access_key": s3.SECRET}
        ArtifactStore(url=f"s3://{s3.BUCKET}/{folder.name}", endpoint_url=s3_server, **keys).save("team")
        StoredRecipe(text=yaml.safe_dump(recipe)).save("demo")
        up.store = resolve_store("block:team")
        yield up
        EventsWorker.drain_all(timeout=5, at_exit=False)  # else later tests' events would go to this server


@pytest.fixture
def up(shared, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", shared.api)
    monkeypatch.setenv("PREFECT_API_AUTH_STRING", PASSWORD)
    for name in ("hold", "held", "down"):
        (shared.folder / name).unlink(missing_ok=True)
    return shared


def entries(up, name, kind):
    return [entry for entry in Journal(open_store(up.store) / name).entries if entry.kind == kind]


def sampled(up, name):
    return [(shard.iteration, shard.start) for shard in entries(up, name, "shard") if shard.table == "samples"]


def said(up, flow_run):
    return "\n".join(each["message"] for each in up.post("logs/filter", logs={"flow_run_id": {"any_": [flow_run]}}))


def held(up, deployment, **parameters):
    (up.folder / "held").unlink(missing_ok=True)
    (up.folder / "hold").touch()
    flow_run = up.start(deployment, **parameters)
    up.until(lambda: (up.folder / "held").exists() or up.state(flow_run)["type"] in FINAL)
    assert up.state(flow_run)["type"] == "RUNNING", up.logs()
    return flow_run


def test_a_run_outlives_cancel_a_kill_an_overlapping_tick_and_a_server_restart(up, cli):
    [advance] = up.post("deployments/filter", deployments={"name": {"any_": ["advance"]}})
    up.patch(f"deployments/{advance['id']}", concurrency_limit=3)
    cancelled = held(up, "run", recipe="block:demo", name="tough", overrides=["iterations=1"])
    workers, [grandchild] = up.named("ratchet.workers.child"), up.named("sleep")
    assert not any(PASSWORD in str(each.cmdline()) for each in [*workers, grandchild])
    up.post(f"flow_runs/{cancelled}/set_state", state={"type": "CANCELLING"})
    assert up.end_of(cancelled)["type"] == "CANCELLED"
    up.until(lambda: not running([*workers, grandchild]))
    assert len(workers) == 2 and open_run("tough", up.store).status()["state"] == "interrupted"
    # The shard could not be finished, and the run has closed itself before Prefect's SIGKILL.
    assert "could not be saved in 20 s" in entries(up, "tough", "closed")[0].message

    killed = held(up, "advance", run="tough")
    os.kill(entries(up, "tough", "opened")[-1].writer.pid, 9)
    assert up.end_of(killed)["type"] == "CRASHED"

    last = held(up, "advance", run="tough")
    overlapping = up.end_of(up.start("advance", run="tough"))
    assert overlapping["name"] == "NothingToDo" and "being written" in overlapping["message"]
    [server] = up.named("uvicorn")
    server.kill()
    assert list((up.folder / ".ratchet/concurrency_leases").glob("*-*.json")), "a restart would lose the run's slot"
    (up.folder / "hold").unlink()
    assert up.end_of(last)["name"] == "Completed" and "started again" in up.logs()
    assert "Run tough: complete" in cli("status", "tough", "--store", "block:team").out
    assert sampled(up, "tough") == [(1, 0), (1, 4), (1, 8)]


def test_each_tick_of_a_schedule_adds_an_iteration(up, cli):
    cli("schedule", "nightly", "--cron", "0 2 * * *", "--timezone", "Europe/Oslo")
    cli("schedule", "nightly", "--every", "30s", "--recipe", "block:demo")
    # With no working_dir, flows now run in a temporary folder, as on a team's worker.
    for deployment in up.post("deployments/filter"):
        up.patch(f"deployments/{deployment['id']}", job_variables={"env": {"TEAM": "ours"}, "labels": {"a": "b"}})
    # Deploying again keeps that, and the schedule.
    assert "ratchet-advance/advance" in cli("deploy", "--pool", "ratchet-local", "--store", "block:team").out
    for variables in [each["job_variables"] for each in up.post("deployments/filter")]:
        assert [variables["env"]["TEAM"], variables["env"]["DO_NOT_TRACK"]] == ["ours", "1"]
        assert variables["labels"] == {"a": "b"} and "working_dir" not in variables
    up.until(lambda: len(entries(up, "nightly", "closed")) == 2)
    cli("schedule", "nightly", "--remove")
    assert "has no schedule" in cli("schedule", "nightly", "--remove", code=2).err
    assert [each.state for each in entries(up, "nightly", "closed")] == ["interrupted", "complete"]
    assert len({each.writer_id for each in entries(up, "nightly", "trained")}) == 2
    assert "Did you mean 'ratchet-local'" in cli("deploy", "--pool", "ratchet-locl", code=2).err

    up.post("work_pools/", name="other", type="process")
    for pool in ("other", "ratchet-local"):  # and back, for the tests that follow
        cli("deploy", "--pool", pool, "--store", "block:team")
        for deployment in up.post("deployments/filter"):
            assert "TEAM" not in deployment["job_variables"]["env"] and "labels" not in deployment["job_variables"]


@pytest.fixture
def page(up):
    with browser_page(base_url=up.ui, viewport={"width": 1400, "height": 1000}) as page:
        page.goto("/v2/")
        page.get_by_placeholder("admin:pass").fill(PASSWORD)
        page.get_by_role("button", name="Login").click()
        page.get_by_role("link", name="Deployments").first.wait_for()
        yield page


def press(page, flow_run, action, timeout=None):
    page.goto(f"/v2/runs/flow-run/{flow_run}")
    page.get_by_role("button", name="Open menu").first.click()
    page.get_by_role("menuitem", name=action).click()
    if timeout:
        page.get_by_label("Timeout").fill(str(timeout))
    with page.expect_response(lambda response: response.url.endswith(("/set_state", "/resume"))) as sent:
        page.get_by_role("alertdialog").or_(page.get_by_role("dialog")).get_by_role("button", name=action).last.click()
    return sent.value.json()["state"]


def test_in_the_browser_retry_and_the_rerun_form_complete_without_sampling_again(up, page):
    (up.folder / "down").touch()
    parameters = ["-p", "recipe=block:demo", "-p", 'overrides=["iterations=1"]']
    subprocess.run([sys.executable, "-m", "prefect", "deployment", "run", "ratchet/run", *parameters], check=True)
    [flow_run] = up.until(lambda: [each["id"] for each in up.flow_runs("demo")])
    assert "48 of 48 responses are unscored" in up.end_of(flow_run)["message"]
    up.until(lambda: "48 of 48 responses are unscored" in said(up, flow_run))
    assert not any(noise in said(up, flow_run) for noise in ("Traceback", "exception", "Finished in state", "\\n"))
    (up.folder / "down").unlink()

    press(page, flow_run, "Retry")
    up.until(lambda: up.state(flow_run)["type"] == "COMPLETED")
    assert sampled(up, "demo") == [(1, 0), (1, 4), (1, 8)]

    [rerun] = up.post("deployments/filter", deployments={"name": {"any_": ["rerun"]}})
    page.goto(f"/v2/deployments/deployment/{rerun['id']}/run")
    for name, value in {"run": "demo", "start": "1:train", "name": "still"}.items():
        page.get_by_role("textbox", name=name, exact=True).fill(f"{value}\n")
    page.get_by_role("textbox", name="store").fill("block:team\n")
    page.get_by_role("textbox", name="Run Name").fill("my label")
    page.get_by_role("button", name="Add item").click()
    page.get_by_role("tabpanel", name="Form").get_by_role("textbox").last.fill("train.learning_rate=0\n")
    page.get_by_role("button", name="Submit").click()
    [branched] = up.until(lambda: up.flow_runs("still"))
    assert up.end_of(branched["id"])["type"] == "COMPLETED"
    assert (sampled(up, "still"), open_run("still", up.store).status()["best"]) == ([], 0)
    assert "The Run Name 'my label' is replaced by 'still'" in said(up, branched["id"])

    def show(key):
        artifact = up.post("artifacts/filter", artifacts={"key": {"any_": [key]}}, sort="CREATED_DESC")[0]
        page.goto(f"/v2/artifacts/artifact/{artifact['id']}")

    show("demo-answers")
    expect(page.get_by_role("cell", name=MARKUP, exact=True)).to_be_visible(timeout=60_000)
    expect(page.get_by_role("columnheader", name="reward")).to_be_in_viewport(ratio=0.9)
    show("demo-verdict")
    expect(page.get_by_role("cell", name=MARKUP, exact=True)).to_be_visible(timeout=60_000)
    expect(page.get_by_role("img", name="Held-out reward by checkpoint")).to_be_visible(timeout=60_000)
    events = up.post("events/filter", filter={"event": {"prefix": ["ratchet."]}})["events"]
    assert {("demo", "ratchet.checkpoint.promoted"), ("still", "ratchet.checkpoint.accepted")} <= {
        (event["payload"]["run"], event["event"]) for event in events
    }


def test_in_the_browser_cancel_in_training_saves_a_snapshot_before_prefect_kills_the_run(up, page):
    flow_run = up.start("run", recipe="block:demo", name="endless", overrides=["train.epochs=10000"])
    up.until(lambda: "iteration 1 select" in said(up, flow_run))
    press(page, flow_run, "Cancel")
    assert up.end_of(flow_run)["type"] == "CANCELLED"
    [closed], [saved] = up.until(lambda: entries(up, "endless", "closed")), entries(up, "endless", "snapshot")
    assert closed.state == "interrupted" and f"step {saved.steps:,}" in closed.message
    up.until(lambda: closed.message.replace("Run the same command", "Press Retry") in said(up, flow_run))
    up.until(lambda: not up.named("ratchet.workers.child"))


def test_in_the_browser_a_pause_outlasts_its_timeout_and_resume_goes_on_even_in_mid_stage(up, page):
    longer = StoredRecipe.load("demo", _sync=True).text.replace("iterations: 2", "iterations: 3")
    flow_run = held(up, "advance", run="paused", recipe=longer, iterations=2)
    up.patch(f"flow_runs/{flow_run}", tags=["ratchet", "auto-scheduled"])  # as a tick of a schedule has
    timeout = datetime.fromisoformat(press(page, flow_run, "Pause", timeout=5)["state_details"]["pause_timeout"])
    up.until(lambda: datetime.now(UTC) > timeout)
    press(page, flow_run, "Resume")
    up.until(lambda: "Resuming after a pause" in said(up, flow_run) or up.state(flow_run)["type"] in FINAL)
    assert up.state(flow_run)["type"] == "RUNNING"

    (up.folder / "hold").unlink()
    up.until(lambda: entries(up, "paused", "trained"))
    (up.folder / "hold").touch()
    press(page, flow_run, "Pause")
    up.until(lambda: up.state(flow_run)["message"])
    (up.folder / "hold").unlink()
    up.until(lambda: "has stopped" in up.state(flow_run)["message"])
    assert not up.named("ratchet.workers.child")

    press(page, flow_run, "Resume")
    assert up.end_of(flow_run)["name"] == "Completed"
    assert sampled(up, "paused") == [(iteration, start) for iteration in (1, 2) for start in (0, 4, 8)]


def test_a_jobs_phases_are_subflows_and_it_outlives_pause_cancel_and_retry(up):
    """Only the second phase can be held, so that is the first subflow of every later attempt."""
    recipe = yaml.safe_load(StoredRecipe.load("demo", _sync=True).text)
    first = {"name": "warm", "iterations": 1, "score": {"rewards": [{"kind": "regex", "pattern": "2"}]}}
    job = yaml.safe_dump(recipe | {"phases": [first, {"name": "rl", "select": {"min_reward": 0}}]})
    flow_run = held(up, "run", recipe=job, name="job")
    paused = {"type": "PAUSED", "name": "Suspended", "state_details": {"pause_reschedule": True}}
    up.post(f"flow_runs/{flow_run}/set_state", state=paused)
    up.until(lambda: up.state(flow_run)["message"])
    (up.folder / "hold").unlink()
    up.until(lambda: "has stopped" in up.state(flow_run)["message"])

    (up.folder / "held").unlink()
    (up.folder / "hold").touch()
    up.post(f"flow_runs/{flow_run}/resume")
    up.until(lambda: (up.folder / "held").exists() or up.state(flow_run)["type"] in FINAL)
    up.post(f"flow_runs/{flow_run}/set_state", state={"type": "CANCELLING"})
    assert up.end_of(flow_run)["type"] == "CANCELLED"
    up.until(lambda: not up.named("ratchet.workers.child"))
    assert open_run("job", up.store).status()["state"] == "interrupted"

    (up.folder / "hold").unlink()
    up.post(f"flow_runs/{flow_run}/set_state", state={"type": "SCHEDULED", "name": "AwaitingRetry"}, force=True)
    up.until(lambda: up.state(flow_run)["type"] == "COMPLETED")
    assert sampled(up, "job.rl") == [(iteration, start) for iteration in (1, 2) for start in (0, 4, 8)]
    subflows = up.post(
        "flow_runs/filter", flow_runs={"parent_flow_run_id": {"any_": [flow_run]}}, sort="START_TIME_ASC"
    )
    assert [(each["name"], each["state_name"]) for each in subflows] == [
        ("job.warm", "Completed"),
        ("job.rl", "Interrupted"),
        ("job.rl", "Cancelled"),
        ("job.rl", "Completed"),
    ]
    assert all("ratchet" in each["tags"] for each in subflows)  # so that a silent one is marked as crashed


def test_in_the_browser_a_block_keeps_its_keys_through_two_edits(up, page):
    keys = {"access_key_id": "id", "secret_access_key": "key"}
    block = ArtifactStore(url="s3://b/0", endpoint_url="http://127.0.0.1:1", region=None, **keys)
    saved = block.save("edited", _sync=True)  # in Playwright's event loop, Prefect would return a coroutine
    page.goto(f"/v2/blocks/block/{saved}")
    for url in ("s3://b/1", "s3://b/2"):
        page.get_by_role("button", name="Open menu").click()
        page.get_by_role("menuitem", name="Edit").click()
        page.get_by_role("textbox", name="URL", exact=True).fill(url)
        page.get_by_role("button", name="Save").click()
        page.wait_for_url(f"**/block/{saved}")
    block = ArtifactStore.load("edited", _sync=True)
    assert (block.url, block.endpoint_url, block.region) == ("s3://b/2", "http://127.0.0.1:1", None)
    assert {name: getattr(block, name).get_secret_value() for name in keys} == keys


def test_no_key_is_in_the_store_the_logs_or_anything_that_prefect_shows(up):
    if not up.post("flow_runs/filter"):
        up.end_of(up.start("run", recipe="block:demo"))
    shown = [up.logs()]
    for kind in ("flow_runs", "deployments", "artifacts", "logs"):
        offset = 0
        while found := up.post(f"{kind}/filter", offset=offset):
            shown.append(str(found))
            offset += len(found)
        assert offset
    store = open_store(up.store)._fs
    stored = store.cat(store.find(up.store))
    assert len(stored) > 20 and not any(s3.SECRET.encode() in content for content in stored.values())
    assert not any(secret in text for secret in (s3.SECRET, s3.KEY, PASSWORD) for text in shown)
    assert not any(PASSWORD.encode() in content for content in [*stored.values(), *snapshot(up.folder).values()])
    assert {each.stat().st_mode & 0o077 for each in up.folder.glob(".ratchet/prefect.db*")} == {0}
    assert httpx.post(f"{up.api}/flow_runs/filter").status_code == 401
    listening = {
        each.laddr.ip for member in up.family() for each in member.net_connections() if each.status == "LISTEN"
    }
    assert listening == {"127.0.0.1"}


def test_stopping_the_service_leaves_its_run_resumable_and_nothing_running(up):
    held(up, "run", recipe="block:demo", name="last")
    up.stop()
    assert [each.state for each in entries(up, "last", "closed")] == ["interrupted"]
