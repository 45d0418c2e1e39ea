"""`rerun --from best` goes on from the best checkpoint, wherever the parent's training has got to."""

from ratchet import open_run, run_recipe
from tests.support.stand_in import BEST_THIRD_OF_FIVE


def test_it_branches_after_best_and_keeps_that_place_when_best_moves(stand_in_recipe, cli):
    early = run_recipe(stand_in_recipe, overrides=[*BEST_THIRD_OF_FIVE, "iterations=2"]).status()["best"]
    cli("rerun", "demo", "--from", "best", "--name", "early", "--set", "iterations=3")
    run_recipe(stand_in_recipe, overrides=BEST_THIRD_OF_FIVE)
    cli("rerun", "demo", "--from", "best", "--name", "early")
    cli("rerun", "demo", "--from", "best", "--name", "late", "--set", "iterations=4")
    assert open_run("early").status()["parent"] == {"run": "demo", "iteration": early + 1, "stage": "blend"}
    assert open_run("late").lineage(4)["training"][0].items() >= {"iteration": 4, "trained_from": 3}.items()


def test_in_a_job_it_means_the_last_phase(stand_in_recipe, cli):
    phases = "phases=[{name: warm, iterations: 1}, {name: rl, iterations: 1}]"
    best = run_recipe(stand_in_recipe, overrides=[phases]).status()["phases"][1]["best"]
    cli("rerun", "demo", "--from", "best", "--name", "more", "--set", "phases.rl.iterations=2")
    warm, rl = open_run("more").status()["phases"]
    assert (warm["run"], rl["parent"]) == ("demo.warm", {"run": "demo.rl", "iteration": best + 1, "stage": "blend"})
