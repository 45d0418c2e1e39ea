"""Advancing a run a little at a time, with sources that grow meanwhile."""

from datetime import UTC, datetime
from pathlib import Path

import pytest

from ratchet import InputError, open_run, run_recipe
from ratchet.flows.loop import advance
from ratchet.loop.schedule import NothingToDo, recipe_to_advance
from ratchet.store.journal import Journal
from ratchet.store.location import open_store
from tests.support.data import snapshot, write_rows
from tests.support.runs import weights

pytestmark = pytest.mark.usefixtures("prefect", "inline")


@pytest.mark.slow
def test_ticks_add_up_to_the_unbroken_run_and_those_with_nothing_to_do_write_nothing(recipe):
    queued = datetime.now(UTC)
    recipe.write_text(recipe.read_text().replace("evaluate:", "evaluate:\n  test: [test.jsonl]"))
    advance("demo", recipe=str(recipe))
    status = open_run("demo").status()
    assert (status["state"], len(status["iterations"]), status["test"]["best"]) == ("interrupted", 1, None)
    with pytest.raises(NothingToDo, match="since this tick was due"):
        recipe_to_advance(Journal(open_store(None) / "demo"), None, queued)
    advance("demo", iterations=5)
    assert open_run("demo").status()["test"]["best"]["reward"] == 1
    before = snapshot("runs")
    assert advance("demo", return_state=True).message == "The run 'demo' is complete, after iteration 2."
    assert snapshot("runs") == before
    assert weights(open_run("demo")) == weights(run_recipe(recipe, name="unbroken"))
    with pytest.raises(InputError, match="Did you mean 'demo'"):
        advance("dmeo")


def test_a_tick_of_an_online_run_ends_on_a_checkpoint(recipe):
    recipe.write_text(recipe.read_text().replace("iterations: 2", "iterations: 9\ncheckpoint_every: 5"))
    advance("demo", iterations=2, recipe=str(recipe))
    assert [each is not None for each in weights(open_run("demo"))] == [False, True]


@pytest.mark.usefixtures("bare")
def test_new_files_join_at_the_next_iteration_and_the_journal_says_which(recipe):
    def add(name, numbers):
        Path("new", name).parent.mkdir(exist_ok=True)
        write_rows(Path("new", name), [{"prompt": f"Pick {number}", "answer": "2"} for number in numbers])

    overrides = ["data.sources=[{path: 'new/*.jsonl', growing: true}]", "select.min_reward=0"]
    add("b.jsonl", range(100, 116))
    run_recipe(recipe, overrides=[*overrides, "iterations=1"])
    add("a.jsonl", [*range(400, 408), 200])
    add(".unfinished.jsonl", range(500, 508))
    prompts = run_recipe(recipe, overrides=overrides).table("prompts")
    joined = [entry for entry in Journal(open_store("runs") / "demo").entries if entry.kind == "joined"]
    assert [(each.iteration, each.files[0].file, each.files[0].rows) for each in joined] == [
        (1, "b.jsonl", 16),
        (2, "a.jsonl", 8),
    ]
    assert sorted(prompts["prompt"].to_pylist()) == [
        f"Pick {number}" for number in [*range(100, 116), *range(400, 408)]
    ]
    assert {row["prompt"]: row["prompt_id"] for row in prompts.to_pylist()}["Pick 400"] == "new:16"
    add("b.jsonl", range(100, 117))
    with pytest.raises(InputError, match=r"b\.jsonl in .* has been edited since it joined"):
        run_recipe(recipe, overrides=[*overrides, "iterations=3"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("schedule demo", "one of --cron, --every and --remove"),
        ("schedule demo --cron nightly", "not a cron schedule"),
        ("schedule demo --every soon", "such as 6h"),
        ("schedule demo --every 1d --timezone Oslo", "not a time zone"),
        ("schedule demo --every 1d", "no Ratchet deployments"),
        ("schedule a/b --every 1d", "cannot name a run"),
        ("schedule demo --every 1d --recipe typo.yaml", "no recipe file 'typo.yaml'"),
        ("deploy --pool gpu", "prefect work-pool create gpu"),
        ("deploy --pool gpu --store runs", "A worker would not find 'runs'"),
        ("deploy --pool gpu --store s3://me:hunter2@runs", "holds credentials"),
        ("status --store block:absent", "Cannot load the block 'absent'"),
        ("check block:absent", "Cannot load the block 'absent'"),
    ],
)
def test_a_mistake_gets_one_message(cli, arguments, message):
    assert message in cli(*arguments.split(), code=2).err
