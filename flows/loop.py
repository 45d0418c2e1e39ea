"""The loop, and the flows that run it. Their parameters have plain types, which make a plain form in the UI."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Annotated

from prefect import flow
from prefect.client.schemas.objects import State
from pydantic import Field

from ratchet.blocks.endpoint import attach_endpoint
from ratchet.blocks.recipe import resolve_recipe
from ratchet.blocks.store import resolve_store
from ratchet.errors import full_disk_explained
from ratchet.flows import form
from ratchet.flows.ending import concluded, failing_plainly
from ratchet.flows.pausing import iterations_before_pause, pausable
from ratchet.flows.preemption import saved_on_notice, sigterm_as_notice
from ratchet.flows.subflows import as_subflow
from ratchet.history import plan
from ratchet.history.branch import Branch
from ratchet.history.job_reruns import plan_job_rerun
from ratchet.history.reruns import plan_rerun
from ratchet.loop.driver import Busy, Driver, Stalled, drive, open_journal
from ratchet.loop.job import JobDriver, Step
from ratchet.loop.schedule import NothingToDo, job_to_advance, recipe_to_advance
from ratchet.recipe import Recipe
from ratchet.store.entries import Phase
from ratchet.store.jobs import JobRecord, read_job
from ratchet.store.journal import Journal, TakenOver, run_folder
from ratchet.store.location import open_store
from ratchet.tasks.reporting import logs_to_prefect, nothing_to_do, time_due, title
from ratchet.tasks.stages import blend, evaluate, generate, score, select, share_weights, test, train
from ratchet.track.relay import tracked
from ratchet.workers.watch import stalls_reported


def loop(driver: Driver) -> None:
    """Each task skips what the run's journal already holds."""
    for iteration in driver.unevaluated():
        evaluate(driver, iteration)
    for iteration in driver.iterations():
        with driver.again_if_weights_are_lost():
            for upcoming in driver.upcoming():  # this one and, under generate.ahead, the next ones in the background
                if driver.lacks_weights(upcoming):
                    share_weights(driver, upcoming)
                driver.rollouts.start(upcoming, partial(roll_out, driver, upcoming))
            driver.rollouts.wait(through=iteration)
            train(driver, iteration)
            if driver.has_checkpoint(iteration):
                driver.rollouts.wait()  # the sampler finishes with older weights before it takes the checkpoint's
                evaluate(driver, iteration)
    for iteration in driver.untested():
        test(driver, iteration)


def roll_out(driver: Driver, iteration: int) -> None:
    while wave := driver.next_wave(iteration):
        blend(driver, iteration, wave)
        generate(driver, iteration)
        score(driver, iteration)
        select(driver, iteration)
    if driver.lacks_batch(iteration):
        select(driver, iteration)


@flow(name="ratchet", persist_result=False)
@failing_plainly
def post_train(recipe: str, name: str = "", store: str = "", overrides: Sequence[str] = ()) -> State[None] | None:
    """Start a run, or resume it.

    Args:
        recipe: A recipe's URL or path on the worker, a shipped recipe's name, block:NAME, or a recipe's YAML text.
        name: The run's name: give a new one for a new experiment. Defaults to the recipe's, not to Run Name above.
        store: An s3:// URL, a folder or block:NAME. Defaults to RATCHET_STORE.
        overrides: Changes to the recipe, each as key=value, such as train.learning_rate=1e-6.
    """
    with logs_to_prefect():
        loaded = resolve_recipe(form.recipe(recipe), form.overrides(overrides))
        name, url = name.strip() or loaded.name or "", resolve_store(form.line("store", store))
        return _job_to_the_end(loaded, name, url) if loaded.phases else _to_the_end(loaded, name, url)


@flow(name="ratchet-advance", persist_result=False)
@failing_plainly
def advance(
    run: str, iterations: Annotated[int, Field(ge=1)] = 1, recipe: str = "", store: str = ""
) -> State[None] | None:
    """Take a run some iterations further. If it is finished, or being written, this ends at once and says so.

    Args:
        run: The run's name.
        iterations: How many to do, of those that its recipe has left.
        recipe: A recipe to start the run from if there is none yet, or with more iterations. Defaults to the run's own.
        store: An s3:// URL, a folder or block:NAME. Defaults to RATCHET_STORE.
    """
    run, recipe, url = run.strip(), form.recipe(recipe), resolve_store(form.line("store", store))
    folder = run_folder(open_store(url), run)

    def tick(is_resumed: bool) -> None:
        given, due = resolve_recipe(recipe) if recipe else None, None if is_resumed else time_due()
        if found := job_to_advance(folder, given, due):
            loaded, journals = found
            left = iterations - sum(iterations_before_pause(each.entries) for each in journals if is_resumed)
            if not _through_phases(JobDriver(loaded, run, folder.parent, attach_endpoint), left):
                raise NothingToDo(f"The job '{run}' is complete.")
            return
        loaded = recipe_to_advance(journal := open_journal(folder), given, due)
        with _driving(loaded, run, url, journal=journal) as driver:
            driver.stop_after(iterations - iterations_before_pause(driver.entries) if is_resumed else iterations)
            loop(driver)

    with logs_to_prefect():
        title(f"{run} +{iterations}", parameter="run")
        try:
            pausable(folder, tick)
        except (NothingToDo, Busy, TakenOver) as reason:
            return nothing_to_do(str(reason))
    return concluded(folder)


@flow(name="ratchet-rerun", persist_result=False)
@failing_plainly
def rerun(run: str, start: str, name: str, store: str = "", overrides: Sequence[str] = ()) -> State[None] | None:
    """Branch a new run from a stage of another, or resume that branch. Nothing before the stage is copied or redone.

    Args:
        run: The name of the run to branch from.
        start: The iteration and stage to do first, such as 2:select. The stages are blend, generate, score, select,
            train and evaluate. For a job, put the phase first, as in rl:2:select, or give the phase alone.
        name: The new run's name. Run Name above does not set it.
        store: An s3:// URL, a folder or block:NAME. Defaults to RATCHET_STORE.
        overrides: Changes to the recipe, each as key=value, such as train.learning_rate=1e-6.
    """
    with logs_to_prefect():
        url = resolve_store(form.line("store", store))
        if read_job(run_folder(root := open_store(url), run.strip())):
            recipe, origin = plan_job_rerun(run.strip(), start.strip(), name.strip(), root, form.overrides(overrides))
            return _job_to_the_end(recipe, name.strip(), url, origin)
        recipe, branch = plan_rerun(run.strip(), start.strip(), name.strip(), url, form.overrides(overrides))
        return _to_the_end(recipe, name.strip(), url, branch)


def _to_the_end(recipe: Recipe, name: str, store: str | None, branch: Branch | None = None) -> State[None] | None:
    def write(is_resumed: bool) -> State[None] | None:
        with _driving(recipe, name, store, branch) as driver:
            state, was_over = driver.state, plan.is_over(driver.state, driver.recipe)
            loop(driver)
        if not (was_over and state.closed):
            return None
        over = f"The run '{name}' is {state.closed.state}, after iteration {state.finished}."
        return nothing_to_do(f"{over} For a new run, give the parameter `name` a new value.")

    folder = run_folder(open_store(store), name)
    title(name, parameter="name")
    return pausable(folder, write) or concluded(folder)


def _job_to_the_end(
    recipe: Recipe, name: str, store: str | None, origin: JobRecord | None = None
) -> State[None] | None:
    def write(is_resumed: bool) -> State[None] | None:
        if _through_phases(JobDriver(recipe, name, root, attach_endpoint, origin)):
            return None
        return nothing_to_do(f"The job '{name}' is complete. For a new one, give the parameter `name` a new value.")

    root = open_store(store)
    title(name, parameter="name")
    return pausable(run_folder(root, name), write) or concluded(root / name)


def _through_phases(job: JobDriver, iterations: int | None = None) -> bool:
    """To the job's end, or for so many iterations. Returns whether there was anything to do."""

    def write(step: Step) -> None:
        nonlocal iterations
        with _driving(step.recipe, step.run, job.store.url, step.branch, phase=step.phase) as driver:
            begin()
            before = max(driver.state.finished, 0)
            if iterations is not None:
                driver.stop_after(iterations)
            loop(driver)
        if iterations is not None:
            iterations -= max(driver.state.finished, 0) - before

    has_work = False
    with job.working() as begin:
        for step in job.steps():
            has_work = True
            if iterations is not None and iterations <= 0 and step.phase:
                break
            try:
                as_subflow(step.run, job.store.url, partial(write, step))
            except Stalled as error:
                raise Stalled(f"The run '{step.run}' has stalled, which stops the job. {error}") from None
    return has_work


@contextmanager
def _driving(
    recipe: Recipe,
    name: str,
    store: str | None,
    branch: Branch | None = None,
    journal: Journal | None = None,
    phase: Phase | None = None,
) -> Iterator[Driver]:
    writing = drive(attach_endpoint(recipe), name, store, branch, journal, phase)
    with (
        sigterm_as_notice() as notice,
        full_disk_explained(),
        stalls_reported(recipe.stuck_after_minutes),
        tracked(writing) as driver,
        saved_on_notice(driver, notice),
    ):
        yield driver
