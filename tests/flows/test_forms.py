"""Parameters as a form sends them, and what the UI then shows."""

from pathlib import Path

import pytest
from prefect.client.orchestration import get_client

from ratchet import InputError, open_run, run_recipe
from ratchet.flows import loop


def test_white_space_around_a_field_and_a_blank_override_change_nothing(stand_in_recipe):
    recipe, before = f" {stand_in_recipe}\n", set(Path().iterdir())
    loop.post_train(recipe, "one\n", "runs\n", ["", "iterations=1\n", " \n"])
    loop.advance(" one\n", recipe="\n", store="\n")
    loop.advance("one", recipe=recipe, store=" runs ")
    loop.rerun("one\n", "1:train\n", "two\r\n", "runs\xa0", ["\n", "iterations=1"])
    assert set(Path().iterdir()) - before == {Path("runs")}
    done = {run.name: len(open_run(run.name).status()["iterations"]) for run in Path("runs").iterdir()}
    assert done == {"one": 2, "two": 1}
    with pytest.raises(InputError, match="store has a line break"):
        loop.post_train(recipe, store="runs\nruns")


def test_a_callers_own_values_stay_exact(stand_in_recipe):
    run = run_recipe(stand_in_recipe, store="runs ", overrides=["iterations=1", "data.system=Q: "])
    assert Path("runs ", run.status()["run"]).is_dir() and not Path("runs").exists()


def test_a_flow_run_has_its_runs_name_and_says_when_it_had_nothing_to_do(prefect, inline, recipe):
    recipe.write_text(f"name: stated\n{recipe.read_text()}")
    first, second = (loop.post_train(str(recipe), overrides=["iterations=1"], return_state=True) for _ in range(2))
    assert (first.name, second.name) == ("Completed", "NothingToDo")
    assert second.message.startswith("The run 'stated' is complete, after iteration 1.")
    with get_client(sync_client=True) as client:
        assert client.read_flow_run(first.state_details.flow_run_id).name == "stated"
