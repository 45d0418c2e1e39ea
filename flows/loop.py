"""The loop."""

from prefect import flow
from prefect.runtime import flow_run

from ratchet.blocks.endpoint import attach_endpoint
from ratchet.recipe import load_recipe
from ratchet.run.driver import drive
from ratchet.tasks.reporting import logs_to_prefect
from ratchet.tasks.stages import blend, evaluate, generate, score, select, test, train


@flow(name="ratchet", flow_run_name=lambda: flow_run.parameters["name"] or flow_run.name or "", persist_result=False)
def post_train(
    recipe: str, name: str | None = None, store: str | None = None, overrides: list[str] | None = None
) -> None:
    """Start a run, or resume it. Each task skips what the run's journal already holds.

    Args:
        recipe: A recipe's path or URL, a shipped recipe's name, or a recipe's YAML text.
        name: The run's name. Defaults to the recipe's.
        store: A folder or s3:// URL. Defaults to RATCHET_STORE, else ./runs.
        overrides: Changes to the recipe, each as key=value.
    """
    loaded = attach_endpoint(load_recipe(recipe, overrides or ()))
    with logs_to_prefect(), drive(loaded, name, store) as driver:
        evaluate(driver, 0)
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
