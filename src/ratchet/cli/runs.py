"""Commands for whole runs."""

import gc
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ratchet.cli.blocks import with_endpoint
from ratchet.cli.options import AsJson, Overrides, RecipeName, Store, StoreAsGiven
from ratchet.errors import DamagedError, InputError, RatchetError, TransientError
from ratchet.flows.stores import store_from

if TYPE_CHECKING:
    from ratchet.recipe import Recipe
    from ratchet.recipe.sources import Source
    from ratchet.report.run import Run
    from ratchet.store.objects import Store as ObjectStore

app = typer.Typer()


@app.command()
def run(
    recipe: RecipeName,
    name: Annotated[str | None, typer.Option(metavar="RUN", help="The run's name. Default: the recipe's.")] = None,
    store: StoreAsGiven = None,
    overrides: Overrides = None,
) -> None:
    """Start a run, or resume it where it stopped."""
    from ratchet.flows.launch import run_recipe

    _see_through(lambda: run_recipe(recipe, name=name, store=store, overrides=overrides or ()), store)


@app.command()
def rerun(
    parent: Annotated[str, typer.Argument(metavar="RUN", help="The run to branch from.")],
    start: Annotated[
        str,
        typer.Option(
            "--from",
            metavar="N:STAGE",
            help="What to do first, such as 2:select, or best to go on from the best checkpoint. In a job, also rl, "
            "rl:2:select or rl:best.",
        ),
    ],
    name: Annotated[str, typer.Option(metavar="NEW", help="The new run's name.")],
    store: StoreAsGiven = None,
    overrides: Overrides = None,
) -> None:
    """Branch a new run from any stage of another, reusing all before it."""
    from ratchet.flows import launch

    _see_through(lambda: launch.rerun(parent, start, name=name, store=store, overrides=overrides or ()), store)


@app.command()
def check(
    recipe: RecipeName,
    overrides: Overrides = None,
    overlap: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write every pair of overlapping prompts to this .jsonl or .parquet file."),
    ] = None,
    name: Annotated[
        str | None, typer.Option(metavar="JOB", help="With phases, the job's name. Default: the recipe's.")
    ] = None,
    store: Store = None,
    tries: Annotated[
        int | None,
        typer.Option(
            "--try", metavar="N", min=1, help="Also load the model, score responses to N prompts, and time them."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Find what would fail later, without loading weights, and show a prompt and what the job needs."""
    from ratchet.cli import show_check, show_rehearsal
    from ratchet.cli.check_job import check_job
    from ratchet.files.write import Output
    from ratchet.flows.launch import recipe_from
    from ratchet.history.measure import roles_of
    from ratchet.history.state import State
    from ratchet.loop.job import JobDriver
    from ratchet.preflight.check import check
    from ratchet.preflight.fit import require_fit, with_user_code
    from ratchet.preflight.inputs import Inputs
    from ratchet.preflight.overlap import overlap_rows
    from ratchet.preflight.references import fetched
    from ratchet.preflight.sizes import data_of, gather_facts, size_up
    from ratchet.recipe.limits import require_workable_sizes
    from ratchet.runtime.workers import start_workers
    from ratchet.store.location import open_store

    loaded = recipe_from(recipe, overrides or ())
    if loaded.phases:
        job = JobDriver(loaded, name or loaded.name or "", open_store(store), with_endpoint)
        check_job(
            job, Output(overlap, _sources(each.recipe for each in job.phases)) if overlap else None, as_json, tries
        )
        return
    loaded = with_user_code(with_endpoint(loaded)).model_copy(update={"name": name or loaded.name})
    require_fit(loaded)
    require_workable_sizes(loaded)
    output = overlap and Output(overlap, _sources([loaded]))
    with fetched(unfetched := loaded, store, weights=False) as (loaded, _):
        inputs = Inputs(loaded, State(), weights=False)
        with start_workers(loaded, inputs.models, roles_of(loaded)) as workers:
            found = check(loaded, inputs, workers, weights=False, calls_functions=True)
            facts = gather_facts(loaded, inputs.models, workers, data_of(inputs, found.previews))
    sized = size_up(loaded, facts, store)
    pairs = output.write(overlap_rows(found.overlap)) if output else 0
    if as_json:
        print(json.dumps(show_rehearsal.added_to(show_check.as_json(found, sized), unfetched, tries, store), indent=2))
        return
    if output:
        print(f"Pairs of overlapping prompts written to {overlap}: {pairs:,}\n")
    show_check.findings(loaded, inputs, found, sized)
    threat = show_rehearsal.show(unfetched, tries, store)
    show_check.conclusion("the last warning" if found.may_fail or sized.warnings else threat)


@app.command()
def status(
    name: Annotated[str | None, typer.Argument(metavar="[RUN]", help="A run's name. Default: list all.")] = None,
    store: StoreAsGiven = None,
    watch: Annotated[
        bool, typer.Option("--watch", "-w", help="Show each stage as it ends, until the run does.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """List the store's runs and how they differ, or show one run's iterations and stages."""
    if watch:
        _watch(name, store, as_json)
        return
    with _no_collecting():
        from ratchet.cli import show, show_job
        from ratchet.store.location import open_store

        root = open_store(store_from(store))
        statuses = _list(root) if name is None else [_status(root, name, gain=True)[0]]
    if as_json:
        print(json.dumps(statuses if name is None else statuses[0], indent=2))
    elif name is None:
        show.runs(statuses, root.url)
    elif "phases" in statuses[0]:
        show_job.job(statuses[0], store, stages=True)
    else:
        show.run(statuses[0], store, stages=True)


def _sources(recipes: "Iterable[Recipe]") -> "list[Source]":
    lists = ((each.data.sources, each.select.fixed, each.evaluate.sources, each.evaluate.test) for each in recipes)
    return [source for of_one in lists for sources in of_one for source in sources]


def _watch(name: str | None, store: str | None, as_json: bool) -> None:
    from ratchet.cli import show, show_job, watch
    from ratchet.report.live import statuses
    from ratchet.store.location import open_store

    if name is None:
        raise InputError("--watch needs a run's name. `ratchet status` lists them.")
    changes = statuses(open_store(store_from(store)), name)
    if as_json:
        watch.as_json(changes)
    else:
        watch.as_text(changes, lambda status: (show_job.job if "phases" in status else show.run)(status, store))


def _list(root: "ObjectStore") -> list[dict[str, Any]]:
    """Jobs are told from jobs, and runs from runs."""
    from ratchet.report.distinctions import distinctions
    from ratchet.store.journal import job_names, run_names

    listed = [each for run in sorted({*run_names(root), *job_names(root)}) for each in _listed(root, run)]
    differs: dict[str, dict[str, str | None]] = {}
    for kind in ("phases", "iterations"):
        differs |= distinctions({status["run"]: settings for status, settings in listed if kind in status})
    return [status | {"differs": differs.get(status["run"], {})} for status, _ in listed]


def _status(root: "ObjectStore", name: str, gain: bool = False) -> tuple[dict[str, Any], dict[str, str]]:
    """With its settings."""
    from ratchet.history.state import State
    from ratchet.report import distinctions
    from ratchet.report.job import begun_phases, job_status
    from ratchet.report.status import current_status, with_gain
    from ratchet.store.jobs import read_job
    from ratchet.store.journal import existing_journal, run_folder

    if record := read_job(folder := run_folder(root, name)):
        return job_status(folder, record, begun_phases(record, root), gain), distinctions.of_job(record)
    journal = existing_journal(root, name)
    status = current_status(journal.folder, state := State().apply(journal.entries))
    return with_gain(status, journal.folder, state) if gain else status, distinctions.of_run(state)


def _listed(root: "ObjectStore", name: str) -> Iterator[tuple[dict[str, Any], dict[str, str]]]:
    """A run that cannot be read must not hide the others."""
    from ratchet.store.journal import NoSuchRun

    try:
        yield _status(root, name)
    except NoSuchRun:  # its only entry was broken, and has been set aside
        pass
    except TransientError:
        raise
    except RatchetError as error:
        state = "damaged" if isinstance(error, DamagedError) else "unreadable"
        yield {"run": name, "state": state, "message": str(error)}, {}


@contextmanager
def _no_collecting() -> Iterator[None]:
    """Imports and a long journal make many objects and no cycles. Looking for some takes a fifth of the time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _see_through(launch: "Callable[[], Run]", store: str | None) -> None:
    from ratchet.cli import show, show_job

    try:
        status = launch().status()
    except KeyboardInterrupt:
        print("Interrupted. Finished work is saved: run the same command to go on.", file=sys.stderr)
        raise
    if "phases" in status:
        show_job.job(status, store)
        show_job.next_step(status, store)
    else:
        show.run(status, store)
        show.next_step(status, store)
