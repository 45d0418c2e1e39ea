"""A run for each value of a setting, one after another. Each is an ordinary run or rerun, and so resumes by itself."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import combinations

from ratchet.errors import DamagedError, InputError, RatchetError, first_line
from ratchet.evaluate.conditions import sampling_conditions
from ratchet.flows import launch
from ratchet.history.invalidation import under
from ratchet.history.sharing import HELD_OUT_KEYS, Sharing, job_sharing, run_sharing
from ratchet.loop.dry_run import dry_run
from ratchet.preflight.fit import phases_of
from ratchet.preflight.unused import unused_keys
from ratchet.recipe import Recipe
from ratchet.recipe.changes import differing_keys
from ratchet.recipe.sweep import Point, points_of
from ratchet.store.jobs import read_job
from ratchet.store.journal import entry_key, run_folder
from ratchet.store.objects import Store

log = logging.getLogger(__name__)


@dataclass
class Trial:
    point: Point
    name: str
    recipe: Recipe
    runs: list[Recipe]
    """The recipe, or each of its phases. Those of all trials are resolved under one name, so that they compare."""
    error: str | None = None


def sweep(
    recipe: str,
    over: Sequence[str],
    name: str | None,
    store: Store,
    overrides: Sequence[str],
    attach: Callable[[Recipe], Recipe],
) -> list[Trial]:
    """Returns when each has ended or failed. `attach` fills in endpoint blocks."""
    trials = [_trial(recipe, point, name, store, overrides) for point in points_of(over, overrides)]
    _require_differences(trials)
    if warning := _evaluated_unlike(trials):
        log.warning("%s", warning)
    left = [trial for trial in trials if _has_work(trial, store, attach)]
    if not left:
        return trials

    from ratchet.flows import server

    with server.prefect_api():
        # Those that have begun go first, since the others may inherit from them.
        for number, trial in enumerate(sorted(left, key=lambda trial: not _has_begun(trial, store)), 1):
            log.info("Sweep, %d of %d: %s", number, len(left), trial.point.label)
            with _failure_noted(trial):
                if shared := None if _has_begun(trial, store) else _most_shared(trial, trials, store):
                    log.info("It reuses the work of '%s' before %s.", shared.parent, shared.start)
                    launch.rerun(
                        shared.parent, shared.start, name=trial.name, store=store.url, overrides=shared.overrides
                    )
                else:
                    own = [*overrides, *trial.point.overrides]
                    launch.run_recipe(recipe, name=trial.name, store=store.url, overrides=own)
    return trials


def _trial(recipe: str, point: Point, name: str | None, store: Store, overrides: Sequence[str]) -> Trial:
    with _with(point):
        loaded = launch.recipe_from(recipe, [*overrides, *point.overrides])
        run = run_folder(store, point.run_name(name := name or loaded.name or "")).name
        runs = [phase.recipe for phase in phases_of(loaded, name)] if loaded.phases else [loaded]
    return Trial(point, run, loaded, runs)


def _differences(first: Trial, second: Trial) -> list[str]:
    if len(first.runs) != len(second.runs):
        return ["phases"]
    return [key for pair in zip(first.runs, second.runs, strict=True) for key in differing_keys(*pair)]


def _require_differences(trials: Sequence[Trial]) -> None:
    """A setting that only some trials ignore may be meant, as in a sweep over the loss and over one loss's weight."""
    for key in trials[0].point.values:
        ignored = [
            next((why for each, why in unused_keys(run, typed=[f"{key}=0"]).items() if under([key], each)), None)
            for trial in trials
            for run in trial.runs
        ]
        if all(ignored):
            raise InputError(f"{key} is ignored {ignored[0]}, so all of its values would give the same run.")
    for first, second in combinations(trials, 2):
        if not _differences(first, second):
            raise InputError(f"{first.point.label} and {second.point.label} give the same recipe. Leave one out.")


def _evaluated_unlike(trials: Sequence[Trial]) -> str | None:
    """From the recipes alone. The verdict goes by what was stored."""
    first, *others = (trial.runs[-1] for trial in trials)
    changed = [key for other in others for key in differing_keys(first, other)]
    keys = [key for key in HELD_OUT_KEYS if under(changed, key) and key != "evaluate.test"]
    if first.evaluation_rewards:
        ours = sampling_conditions(first)
        keys += [key for each in others for key, value in sampling_conditions(each).items() if ours.get(key) != value]
    if any(each.evaluation_rewards != first.evaluation_rewards for each in others):
        keys.append("evaluate.rewards")
    if not (keys := list(dict.fromkeys(keys))):
        return None
    unset = [key for key in keys if key.startswith("evaluate.") and not under(changed, key)]
    advice = f" To evaluate them alike, stop now and set {' and '.join(unset)}." * (unset == keys)
    return f"These values change the evaluation itself ({', '.join(keys)}), so no winner can be named.{advice}"


def _has_work(trial: Trial, store: Store, attach: Callable[[Recipe], Recipe]) -> bool:
    log.info("Checking %s.", trial.point.label)
    try:
        with _with(trial.point):
            return dry_run(trial.recipe, trial.name, store, attach)
    except DamagedError as error:
        trial.error = str(error)
        return False


def _has_begun(trial: Trial, store: Store) -> bool:
    return bool((store / trial.name).read([entry_key(1)])[0] or read_job(store / trial.name))


def _most_shared(trial: Trial, trials: Sequence[Trial], store: Store) -> Sharing | None:
    """Of parents that give as much, the first."""
    found = []
    for other in (each for each in trials if each is not trial and len(each.runs) == len(trial.runs)):
        try:
            if trial.recipe.phases:
                found.append(
                    job_sharing(store, other.name, trial.recipe, list(zip(other.runs, trial.runs, strict=True)))
                )
            elif not other.recipe.phases:
                found.append(run_sharing(store, other.name, trial.recipe))
        except (InputError, DamagedError):  # it has not got that far, or cannot be read
            continue
    return max(filter(None, found), key=lambda each: each.reach, default=None)


@contextmanager
def _with(point: Point) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"With {point.label}: {error}") from None


@contextmanager
def _failure_noted(trial: Trial) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        is_explained = isinstance(error, RatchetError)
        trial.error = str(error) if is_explained else f"{type(error).__name__}: {first_line(error)}."
        log.warning("%s has failed, and the sweep goes on. %s", trial.point.label, trial.error)
