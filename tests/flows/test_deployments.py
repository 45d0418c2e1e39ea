"""What deploying again, and scheduling, do to that which a user has set in Prefect's UI."""

import pytest

from ratchet.flows.deployments import deploy
from tests.support.service import ask_prefect

pytestmark = pytest.mark.slow

NIGHTLY = {"cron": "0 2 * * *", "timezone": "UTC"}


@pytest.fixture
def api(prefect, cli):
    """Makes the requests that the UI makes, and leaves the shared server with no pool or deployment."""

    def ask(method, path, body=None):
        reply = ask_prefect(method, f"{prefect}/{path}", body)
        return reply.json() if reply.content else None

    ask("POST", "work_pools/", {"name": "gpu", "type": "process"})
    cli("deploy", "--pool", "gpu", "--store", "/first")
    yield ask
    for kind in ("deployments", "automations"):
        for each in ask("POST", f"{kind}/filter"):
            ask("DELETE", f"{kind}/{each['id']}")
    ask("DELETE", "work_pools/gpu")


def deployment(api, name):
    [found] = api("POST", "deployments/filter", {"deployments": {"name": {"any_": [name]}}})
    return found


def add_schedule(api, to, **parameters):
    route = f"deployments/{deployment(api, to)['id']}/schedules"
    return api("POST", route, [{"schedule": NIGHTLY, "parameters": parameters}])[0]["id"]


def schedules(api):
    return {each["id"]: each for found in api("POST", "deployments/filter") for each in found["schedules"]}


def test_deploying_again_keeps_all_that_was_changed_in_the_ui(api, cli):
    cli("schedule", "nightly", "--every", "1d")
    add_schedule(api, "advance", run="other")
    changes = {
        "parameters": {"store": "/mine", "iterations": 3},
        "concurrency_limit": 2,
        "concurrency_options": {"collision_strategy": "CANCEL_NEW"},
        "paused": True,
        "tags": ["ratchet", "team-a"],
        "description": "Ask before you start one.",
        "enforce_parameter_schema": False,
        "work_pool_name": "gpu",
        "work_queue_name": "urgent",
        "job_variables": {"env": {"PREFECT_FLOWS_HEARTBEAT_FREQUENCY": "60"}},
    }
    route = f"deployments/{deployment(api, 'advance')['id']}"
    api("PATCH", route, changes | {"entrypoint": "an.older.place"})
    [automation] = api("POST", "automations/filter")
    core = {key: automation[key] for key in ("trigger", "actions")}
    api("PUT", f"automations/{automation['id']}", core | {"name": "Ours now"})
    before = api("GET", route)

    cli("deploy", "--pool", "gpu")
    after = api("GET", route)
    for key in [*changes.keys() - {"job_variables"}, "schedules", "global_concurrency_limit", "work_queue_id"]:
        assert after[key] == before[key], key
    assert len(after["schedules"]) == 2 and after["entrypoint"] == "ratchet.flows.loop.advance"
    assert after["job_variables"]["env"]["PREFECT_FLOWS_HEARTBEAT_FREQUENCY"] == "60"
    assert [each["name"] for each in api("POST", "automations/filter")] == ["Ours now"]

    assert "from /mine to /second" in cli("deploy", "--pool", "gpu", "--store", "/second").err
    assert api("GET", route)["parameters"] == {"store": "/second", "iterations": 3}
    assert "is paused" in cli("schedule", "nightly", "--every", "2d").err


def test_the_default_store_follows_a_project_that_has_moved_and_a_chosen_one_stays(api):
    deploy("gpu", "/old/runs", "/old")
    api("PATCH", f"deployments/{deployment(api, 'advance')['id']}", {"parameters": {"store": "/mine"}})
    assert list(deploy("gpu", None, "/new").values()) == ["/new/runs", "/mine", "/new/runs"]


def test_a_runs_schedules_are_replaced_and_removed_wherever_they_were_made(api, cli, recipe):
    others = {add_schedule(api, "advance", run="other"), add_schedule(api, "run", recipe=str(recipe), name="other")}
    add_schedule(api, "advance", run="demo\n")
    cli("schedule", "demo", "--every", "1d")
    [own] = [each for key, each in schedules(api).items() if key not in others]
    assert own["schedule"]["interval"] == 86400

    api("PATCH", f"deployments/{deployment(api, 'advance')['id']}", {"parameters": {"run": "demo", "store": "/first"}})
    add_schedule(api, "advance")
    add_schedule(api, "run", recipe=str(recipe))
    add_schedule(api, "rerun", run="other", start="1:train", name="demo")
    copy = {key: deployment(api, "advance")[key] for key in ("flow_id", "parameters")}
    api("POST", "deployments/", copy | {"name": "copy", "schedules": [{"schedule": NIGHTLY}]})
    others |= {add_schedule(api, "advance", store="/elsewhere"), add_schedule(api, "run", recipe="/on/the/worker.yaml")}
    assert "/on/the/worker.yaml" in cli("schedule", "demo", "--remove", "--store", "/first").err
    assert schedules(api).keys() == others


def test_a_schedule_that_was_pointed_at_another_run_is_that_runs(api, cli):
    cli("schedule", "demo", "--every", "1d")
    [moved] = schedules(api)
    api("PATCH", f"deployments/{deployment(api, 'advance')['id']}/schedules/{moved}", {"parameters": {"run": "other"}})
    cli("schedule", "demo", "--every", "2d")
    assert sorted(each["parameters"]["run"] for each in schedules(api).values()) == ["demo", "other"]


def test_schedules_and_their_coming_ticks_name_their_runs(api, cli):
    def description():
        return deployment(api, "advance")["description"]

    def coming():
        ours = {"deployments": {"id": {"any_": [deployment(api, "advance")["id"]]}}}
        return {(each["name"], each["created_by"]["display_value"]) for each in api("POST", "flow_runs/filter", ours)}

    api("PATCH", f"deployments/{deployment(api, 'advance')['id']}", {"description": "Ours."})
    cli("schedule", "my-run", "--cron", "0 2 * * *", "--iterations", "2")
    cli("schedule", "other", "--every", "6h")
    assert (
        description() == "Ours.\n\n#### Scheduled runs\n\n- `my-run +2`: at `0 2 * * *` (UTC)\n- `other +1`: every 6h"
    )
    assert coming() == {("my-run +2", "my-run"), ("other +1", "other")}
    for run in ("my-run", "other"):
        cli("schedule", run, "--remove")
    assert description() == "Ours."
