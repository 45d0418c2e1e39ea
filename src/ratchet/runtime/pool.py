"""The workers of one job: which weights each holds, and whose turn it is on a shared GPU.

Workers start when first needed, stay warm, and start again if they die.
"""

import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ratchet.errors import InputError, RatchetError, TransientError
from ratchet.models.locate import ModelFolder
from ratchet.recipe import Recipe
from ratchet.recipe.generate import Sampling
from ratchet.recipe.hardware import Role
from ratchet.recipe.rewards import AnyReward
from ratchet.records import Draw, Outcome, Sample
from ratchet.roles import build
from ratchet.runtime.adapters import MergedModels
from ratchet.runtime.gpus import assign_gpus, visible_gpus
from ratchet.runtime.launcher import LocalLauncher, without_cluster
from ratchet.runtime.replicas import Replicas
from ratchet.runtime.scorers import RewardWorker
from ratchet.score.stage import score
from ratchet.select.order import Order
from ratchet.store.entries import File
from ratchet.store.objects import Store
from ratchet.workers.lifetime import scratch_folder
from ratchet.workers.worker import Worker

if TYPE_CHECKING:
    from ratchet.roles.sampler import Sampler
    from ratchet.roles.trainer import Trainer

_LESS_MEMORY = " If it did, lower train.micro_batch_tokens, or set train.gradient_checkpointing or train.lora."


@dataclass(frozen=True)
class Weights:
    """An iteration's weights, and where they are stored. The default is the starting model."""

    iteration: int | None = 0
    """None for a snapshot."""
    store: Store | None = None
    """None for the starting model, and for weights between checkpoints, which only the trainer has."""
    model: Sequence[File] = ()
    resume_state: Sequence[File] = ()
    steps: int = 0


@dataclass
class _Member:
    worker: Worker | Replicas
    holds: int | None = None
    """The iteration whose weights it has loaded, if they are those of one."""


class _Ahead(NamedTuple):
    """Sampling that is under way before it is asked for."""

    worker: Worker | Replicas
    iteration: int | None
    arguments: tuple[Any, ...]
    outcomes: Iterator[Outcome[Sample]]


class WorkerPool:
    def __init__(
        self, recipe: Recipe, models: Mapping[str, ModelFolder], roles: Collection[Role], site: LocalLauncher
    ) -> None:
        self._recipe = recipe
        self._models = models
        self._roles = roles
        self._site = site
        self._patience = 60 * recipe.stuck_after_minutes
        self.layout = site.layout
        # Unmerged LoRA weights round differently from the merged model that is exported, so they are not sampled from.
        self._trainer_samples = (
            {"sampler", "trainer"} <= set(roles)
            and (recipe.generate.engine, recipe.train.backend, recipe.train.lora) == ("transformers", "single", None)
            and self.layout.shares("sampler") == self.layout.shares("trainer")
        )
        self._members: dict[Role, _Member] = {}
        self._scorers: dict[str, RewardWorker] = {}
        self._order: Worker | None = None
        self._resident: set[Role] = set()
        self._folders: dict[int, Path] = {}
        self._ahead: _Ahead | None = None

    def prepare(self, rewards: Sequence[AnyReward], weights: bool) -> None:
        """Start every worker at once, so that their imports overlap, and have each refuse what cannot work."""
        own_workers: list[Role] = ["trainer"] if self._trainer_samples else ["sampler", "trainer"]
        members = {role: self._member(role) for role in own_workers if role in self._roles}
        scorers = self._scorers_for(rewards)
        self._take_turn("scorer")
        for scorer in scorers:
            scorer.prepare(weights)
        for role, member in members.items():
            member.worker.remote.check(bool(self.layout.gpus[role]))

    @property
    def sampler(self) -> "Sampler":
        return self._member("sampler").worker.remote

    @property
    def order(self) -> "Order":
        """The recipe's `select.refill.order`."""
        assert self._recipe.select.refill
        if not (self._order and self._order.alive):
            function = self._recipe.select.refill.order
            self._order = Worker("buffer's order", partial(Order, function), stuck_after=self._patience)
        return self._order.remote

    def load_sampler(self, weights: Weights) -> None:
        if self._trainer_samples:
            self._load_trainer(weights)
            return
        member = self._member("sampler")
        # A sampler that has slept, or is restarted, reads its weights again. So their folder must still be there.
        if member.holds == weights.iteration and (not weights.iteration or weights.iteration in self._folders):
            self._take_turn("sampler")
            return
        folder = self._folder(weights)
        self._take_turn("sampler")
        member.holds = None
        self.sampler.load(folder)
        member.holds = weights.iteration

    def sample(
        self, shards: Sequence[Sequence[Draw]], sampling: Sampling, seed: int, weights: Weights, first_k: int = 0
    ) -> Iterator[Outcome[Sample]]:
        self.load_sampler(weights)
        ahead, self._ahead = self._ahead, None
        wanted = self._member("sampler").worker, weights.iteration, (arguments := (shards, sampling, seed, first_k))
        for outcome in ahead.outcomes if ahead and ahead[:3] == wanted else self.sampler.sample(*arguments):
            yield replace(outcome, kept=[replace(sample, weights_from=weights.iteration) for sample in outcome.kept])

    def sample_ahead(self, shards: Sequence[Sequence[Draw]], sampling: Sampling, seed: int, weights: Weights) -> None:
        """The sampler starts now, on what the next call of `sample` will ask for."""
        self.load_sampler(weights)
        worker, arguments = self._member("sampler").worker, (shards, sampling, seed, 0)
        self._ahead = _Ahead(worker, weights.iteration, arguments, worker.remote.sample(*arguments))

    def score(self, samples: Sequence[Sample], rewards: Sequence[AnyReward]) -> list[Sample]:
        if any(reward.local_model for reward in rewards):
            self._take_turn("scorer")
        return score(samples, self._scorers_for(rewards))

    def scores_beside_sampler(self, rewards: Sequence[AnyReward]) -> bool:
        """Whether these rewards can work while the sampler does, without taking its device."""
        has_own_gpus = bool(self.layout.gpus["scorer"]) and not self.layout.overlap("scorer", "sampler")
        return has_own_gpus or not any(reward.local_model for reward in rewards)

    def load_trainer(self, weights: Weights, to_change: bool = False) -> "Trainer":
        """Once it is given them `to_change`, its weights are no iteration's until `trained` says so."""
        self._ahead = None
        member = self._load_trainer(weights)
        if to_change:
            member.holds = None
        return member.worker.remote

    def new_folder(self) -> Path:
        """A place for a model that the sampler can read."""
        return self._site.scratch / f"model-{uuid.uuid4().hex[:8]}"

    def has_room_for_state(self, model: Path) -> bool:
        return self._site.has_room_for_state(model)

    def trainer_holds(self, iteration: int) -> bool:
        return self._member("trainer").holds == iteration

    def trained(self, iteration: int, folder: Path | None = None) -> None:
        """The trainer now holds this iteration's weights, and has saved them in `folder` if they are a checkpoint."""
        self._members["trainer"].holds = iteration
        if (sampler := self._members.get("sampler")) and sampler.holds == iteration:
            sampler.holds = None  # they are those of a try whose upload failed
        if folder:
            self._remember(iteration, folder)

    def stop(self) -> None:
        with ExitStack() as stack:
            for scorer in self._scorers.values():
                stack.callback(scorer.stop)
            if self._order:
                stack.callback(self._order.stop)
            for member in self._members.values():
                stack.callback(member.worker.stop)
            if (sampler := self._members.get("sampler")) and sampler.worker.alive and self._recipe.generate.vllm.url:
                with suppress(RatchetError):
                    sampler.worker.remote.close()

    def _load_trainer(self, weights: Weights) -> _Member:
        member = self._member("trainer")
        self._take_turn("trainer")
        if weights.iteration is None or member.holds != weights.iteration:
            member.holds = None
            trainer: Trainer = member.worker.remote
            if weights.store and weights.resume_state:
                trainer.restore(weights.store, weights.resume_state, weights.steps)
            else:
                if weights.iteration != 0 and not weights.store:
                    raise TransientError("The trainer was lost, and with it the updates since the last checkpoint.")
                trainer.reset(self._folder(weights))
            member.holds = weights.iteration
        return member

    def _member(self, role: Role) -> _Member:
        role = "trainer" if self._trainer_samples else role
        if role not in self._members or not self._members[role].worker.alive:
            self._resident.discard(role)
            self._members[role] = _Member(self._start(role))
        return self._members[role]

    def _start(self, role: Role) -> Worker | Replicas:
        def start(target: Any, *plan: Any, **options: Any) -> Worker:
            scratch = self._site.scratch / f"{role}-{uuid.uuid4().hex[:4]}"
            scratch.mkdir()
            arguments = self._recipe, self._models[self._recipe.model], scratch, *plan
            return Worker(role, partial(target, *arguments), stuck_after=self._patience, **options)

        if role == "trainer":
            target = build.sampling_trainer if self._trainer_samples else build.trainer
            return start(target, ranks=self.layout.ranks, advice=_LESS_MEMORY, **self._site.where(role))
        plan = any(self.layout.overlap(role, other) for other in self._roles), "trainer" in self._roles
        return self._site.samplers(lambda servers, where: start(build.sampler, servers, *plan, **where))

    def _scorers_for(self, rewards: Sequence[AnyReward]) -> list[RewardWorker]:
        keys = [reward.model_dump_json() for reward in rewards]
        for key, reward in zip(keys, rewards, strict=True):
            if key not in self._scorers:
                self._scorers[key] = RewardWorker(reward, self._recipe, self._models, **self._site.where("scorer"))
        return [self._scorers[key] for key in keys]

    def _take_turn(self, role: Role) -> None:
        """Clear the role's GPUs of the others, then bring it back onto them."""
        for other in [other for other in self._resident if self.layout.overlap(role, other)]:
            self._resident.remove(other)
            if other == "scorer":
                for scorer in self._scorers.values():
                    scorer.park()
            elif self._members[other].worker.alive:
                self._members[other].worker.remote.park()
        if role not in self._resident and role != "scorer":  # a scorer comes back by itself, in `prepare`
            self._members[role].worker.remote.unpark()
        self._resident.add(role)

    def _folder(self, weights: Weights) -> ModelFolder:
        iteration = weights.iteration
        if not iteration:
            return self._models[self._recipe.model]
        if (folder := self._folders.get(iteration)) is None:
            folder = self.new_folder()
            if not weights.store:
                trainer = self.load_trainer(weights)
                trainer.save_model(folder, seal=False)
                self._site.share(folder, trainer)
        if weights.store:
            self._site.fetch(folder, weights.store, weights.model)
        self._remember(iteration, folder)
        return ModelFolder(f"the model of iteration {iteration}", folder)

    def _remember(self, iteration: int, folder: Path) -> None:
        """Keep the two models last used, so that a sampler can load its own again and a rejection needs no download."""
        if (earlier := self._folders.pop(iteration, folder)) != folder:
            self._site.discard(earlier)
        self._folders[iteration] = folder
        while len(self._folders) > 2:
            self._site.discard(self._folders.pop(next(iter(self._folders))))


@contextmanager
def start_workers(
    recipe: Recipe, models: Mapping[str, ModelFolder], roles: Collection[Role], handover: Store | None = None
) -> Iterator[WorkerPool]:
    """`handover` is an empty folder of the store, through which files reach a cluster. Without it, none is used."""
    with ExitStack() as stack:
        scratch = stack.enter_context(scratch_folder())
        site: LocalLauncher
        if recipe.ray.address and handover:
            if not find_spec("ray"):
                raise InputError(
                    "ray.address is set, but Ray is not installed. In Ratchet's folder: pip install '.[ray]'"
                )
            from ratchet.runtime.cluster import cluster

            site = stack.enter_context(cluster(recipe, roles, scratch, handover))
        else:
            recipe = without_cluster(recipe)
            site = LocalLauncher(assign_gpus(recipe, roles, visible_gpus()), scratch)
        crew = WorkerPool(recipe, MergedModels(models, recipe, scratch), roles, site)
        stack.callback(crew.stop)
        yield crew
