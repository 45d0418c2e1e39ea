"""Puts together the workers of one job, on this machine or on a cluster."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec

from ratchet.errors import InputError
from ratchet.models.locate import ModelFolder
from ratchet.recipe import Recipe
from ratchet.recipe.base import is_code
from ratchet.recipe.hardware import Role
from ratchet.recipe.rewards import AnyReward
from ratchet.runtime.adapters import MergedModels
from ratchet.runtime.direct import require_gpus_to_fit
from ratchet.runtime.gpus import assign_gpus, visible_gpus
from ratchet.runtime.launcher import LocalLauncher, without_cluster
from ratchet.runtime.pool import WorkerPool, trainer_samples
from ratchet.runtime.sampler_client import SamplerClient
from ratchet.runtime.scorer_client import ScorerClient
from ratchet.runtime.teacher_client import TeacherClient
from ratchet.runtime.turns import GpuTurns
from ratchet.runtime.weights import WeightSync
from ratchet.select.stage import Selection, SelectSamples
from ratchet.store.objects import Store
from ratchet.workers import early
from ratchet.workers.lifetime import scratch_folder


class Workers:
    def __init__(
        self, recipe: Recipe, models: Mapping[str, ModelFolder], roles: Collection[Role], launcher: LocalLauncher
    ) -> None:
        self.gpus, turns = launcher.gpus, GpuTurns(launcher.gpus)
        self.busy, self._turns = launcher.busy, turns
        self.pool = WorkerPool(recipe, models, roles, launcher)
        self.weights = WeightSync(self.pool, turns, launcher)
        self.sampler = SamplerClient(self.pool, self.weights)
        self.teacher = TeacherClient(recipe, self.pool, turns)
        self.scorer = ScorerClient(self.pool, turns, launcher.gpus)

    def hand_gpus_to_trainer(self) -> None:
        """Once sampling is over. It takes seconds, which then pass while the responses are scored and selected."""
        if self.gpus.sharing_with("trainer") == ["sampler"] and not self.pool.trainer_samples:
            self._turns.take_soon("trainer", self.pool.trainer)

    def prepare(self, rewards: Sequence[AnyReward], weights: bool) -> None:
        """Start every worker at once, so that their imports overlap, and have each refuse what cannot work."""
        pool, checks = self.pool, []
        if "sampler" in pool.roles and not pool.trainer_samples:
            checks.append(pool.sampler.submit(lambda sampler: sampler.check(bool(self.gpus.gpus["sampler"]))))
        if "trainer" in pool.roles:
            checks.append(pool.trainer.submit(lambda trainer: trainer.check(bool(self.gpus.gpus["trainer"]))))
        self.scorer.prepare(rewards, weights)
        for check in checks:
            check.result()


@contextmanager
def start_workers(
    recipe: Recipe, models: Mapping[str, ModelFolder], roles: Collection[Role], handover: Store | None = None
) -> Iterator[Workers]:
    """`handover` is an empty folder of the store, through which files reach a cluster. Without it, none is used."""
    roles = [role for role in roles if role != "teacher" or recipe.teacher]
    with ExitStack() as stack:
        scratch = stack.enter_context(scratch_folder())
        launcher: LocalLauncher
        if recipe.ray.address and handover:
            if not find_spec("ray"):
                raise InputError(
                    "ray.address is set, but Ray is not installed. In Ratchet's folder: pip install '.[ray]'"
                )
            from ratchet.runtime.cluster import cluster

            launcher = stack.enter_context(cluster(recipe, roles, scratch, handover))
        else:
            recipe = without_cluster(recipe)
            launcher = LocalLauncher(assign_gpus(recipe, roles, visible_gpus()), scratch)
        if {"sampler", "trainer"} <= set(roles):
            require_gpus_to_fit(recipe, launcher.gpus)
        workers = Workers(recipe, MergedModels(models, recipe, scratch), roles, launcher)
        stack.callback(workers.pool.stop)
        yield workers


@contextmanager
def importing_early(recipe: Recipe, roles: Collection[Role]) -> Iterator[None]:
    """Around something slow that comes before `start_workers`. Mistakes in the recipe are left for that to report."""
    with ExitStack() as stack:
        with suppress(InputError):
            if not (recipe.ray.address or recipe.phases):
                gpus = assign_gpus(recipe, roles, visible_gpus())
                ranks: dict[Role, int] = {"trainer": gpus.ranks, "sampler": not trainer_samples(recipe, roles, gpus)}
                for role in (role for role in roles if ranks.get(role)):
                    module = f"ratchet.roles.{role}"
                    stack.enter_context(early.started(role, module, int(ranks[role]), gpus.environment(role)))
        yield


@contextmanager
def start_selector(recipe: Recipe) -> Iterator[SelectSamples]:
    """For a job that only selects. A built-in selector needs no worker."""
    if is_code(recipe.select.method):
        with start_workers(recipe, {}, ["scorer"]) as workers:
            yield workers.pool.select
    else:
        yield Selection(recipe.select, recipe.seed).select
