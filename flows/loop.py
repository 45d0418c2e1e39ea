"""The loop, and the flows that run it."""

from prefect import flow
from prefect.runtime import flow_run

from ratchet.blocks.endpoint import attach_endpoint
from ratchet.recipe import load_recipe
from ratchet.run.driver import Driver, drive
from ratchet.run.reruns import plan_rerun
from ratchet.tasks.reporting import logs_to_prefect
from ratchet.tasks.stages import blend, evaluate, generate, score, select, test, train


def loop(driver: Driver) -> None:
    """Each task skips what the run's journal already holds."""
    for iteration in driver.unevaluated():
        evaluate(driver, iteration)
    for iteration in driver.iterations():
        while wave := driver.next_wave(iteration):
            blend(driver, iteration, wave)
            generate(driver, iteration)
            score(driver, iteration)
            select(driver, iteration)
        train(driver, iteration)
        if driver.has_checkpoint(iteration):
            evaluate(driver, iteration)
    for iteration in driver.untested():
        test(driver, iteration)


@flow(name="ratchet", flow_run_name=lambda: flow_run.parameters["name"] or flow_run.name or "", persist_result=False)
def post_train(
    recipe: str, name: str | None = None, store: str | None = None, overrides: list[str] | None = None
) -> None:
    """Start a run, or resume it.

    Args:
        recipe: A recipe's path or URL, a shipped recipe's name, or a recipe's YAML text.
        name: The run's name. Defaults to the recipe's.
        store: A folder or s3:// URL. Defaults to RATCHET_STORE, else ./runs.
        overrides: Changes to the recipe, each as key=value.
    """
    loaded = attach_endpoint(load_recipe(recipe, overrides or ()))
    with logs_to_prefect(), drive(loaded, name, store) as driver:
        loop(driver)


@flow(name="ratchet-rerun", flow_run_name="{name}", persist_result=False)
def post_train_again(
    run: str, start: str, name: str, store: str | None = None, overrides: list[str] | None = None
) -> None:
    """Branch a new run from a stage of another, or resume that branch. Nothing before the stage is copied or redone.

    Args:
        run: The name of the run to branch from.
        start: The iteration and stage to do first, such as 2:select.
        name: The new run's name.
        store: A folder or s3:// URL. Defaults to RATCHET_STORE, else ./runs.
        overrides: Changes to the recipe, each as key=value.
    """
    recipe, branch = plan_rerun(run, start, name, store, overrides or ())
    with logs_to_prefect(), drive(attach_endpoint(recipe), name, store, branch) as driver:
        loop(driver)
