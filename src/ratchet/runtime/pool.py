"""The workers of one job. They start when first needed, stay warm, and start again if they die."""

import threading
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from ratchet.errors import RatchetError
from ratchet.models.locate import ModelFolder
from ratchet.recipe import Recipe
from ratchet.recipe.base import is_code
from ratchet.recipe.hardware import Role
from ratchet.recipe.rewards import AnyReward
from ratchet.records import Outcome, Sample
from ratchet.roles import build
from ratchet.runtime.gpus import GpuAssignment
from ratchet.runtime.launcher import LocalLauncher
from ratchet.runtime.reward_worker import RewardWorker
from ratchet.select.order import Order
from ratchet.select.stage import Selection, select
from ratchet.workers.handle import Handle
from ratchet.workers.worker import Worker

if TYPE_CHECKING:
    from ratchet.roles.sampler import Sampler
    from ratchet.roles.teacher_sampler import TeacherSampler
    from ratchet.roles.teacher_scorer import TeacherScorer
    from ratchet.roles.trainer import Trainer

_LESS_MEMORY = " If it did, lower train.micro_batch_tokens, or set train.gradient_checkpointing or train.lora."


def trainer_samples(recipe: Recipe, roles: Collection[Role], gpus: GpuAssignment) -> bool:
    """Whether the trainer's worker is the sampler too."""
    # Unmerged LoRA weights round differently from the merged model that is exported, so they are not sampled from.
    return (
        {"sampler", "trainer"} <= set(roles)
        and not recipe.generate.lag
        and (recipe.generate.engine, recipe.train.backend, recipe.train.lora) == ("transformers", "single", None)
        and gpus.shares("sampler") == gpus.shares("trainer")
    )


class WorkerPool:
    """A worker that was started again has a new handle, so what others knew of the old one lapses by itself."""

    def __init__(
        self, recipe: Recipe, models: Mapping[str, ModelFolder], roles: Collection[Role], launcher: LocalLauncher
    ) -> None:
        self.roles = roles
        self.trainer_samples = trainer_samples(recipe, roles, launcher.gpus)
        self._recipe = recipe
        self._models = models
        self._launcher = launcher
        self._stuck_after = 60 * recipe.stuck_after_minutes
        self._workers: dict[str, Handle[Any]] = {}
        self._scorers: dict[str, RewardWorker] = {}
        self._selecting = threading.Lock()
        self._is_interrupted = False

    @property
    def start_model(self) -> ModelFolder:
        return self._models[self._recipe.model]

    @property
    def sampler(self) -> "Handle[Sampler]":
        return self._running("trainer") if self.trainer_samples else self._running("sampler")

    @property
    def trainer(self) -> "Handle[Trainer]":
        return self._running("trainer")

    @property
    def teacher_sampler(self) -> "Handle[TeacherSampler]":
        return self._running("teacher")

    @property
    def teacher_scorer(self) -> "Handle[TeacherScorer]":
        return self._running("teacher")

    @property
    def order(self) -> Handle[Order]:
        """The recipe's `select.refill.order`."""
        return self._running("order")

    def select(self, samples: Sequence[Sample]) -> Outcome[Sample]:
        """A user's selector runs in a worker, where the rewards do."""
        if is_code(self._recipe.select.method):
            with self._selecting:
                return self._running("selector").remote.select(samples)
        return select(samples, self._recipe.select, self._recipe.seed)

    def scorers(self, rewards: Sequence[AnyReward]) -> list[RewardWorker]:
        keys = [reward.model_dump_json() for reward in rewards]
        for key, reward in zip(keys, rewards, strict=True):
            if key not in self._scorers:
                self._scorers[key] = RewardWorker(reward, self._recipe, self._models, **self._launcher.where("scorer"))
        return [self._scorers[key] for key in keys]

    def interrupt(self) -> None:
        """Fail the calls that rollouts are waiting for. No worker is started after this."""
        self._is_interrupted = True
        for scorer in list(self._scorers.values()):
            scorer.stop()
        for worker in [worker for name, worker in list(self._workers.items()) if name != "trainer"]:
            worker.stop()

    def stop(self) -> None:
        with ExitStack() as stack:
            for scorer in self._scorers.values():
                stack.callback(scorer.stop)
            for worker in self._workers.values():
                stack.callback(worker.stop)
            if (sampler := self._workers.get("sampler")) and sampler.alive and self._recipe.generate.vllm.url:
                with suppress(RatchetError):
                    sampler.remote.close()

    def _running(self, name: str) -> Handle[Any]:
        if name not in self._workers or not self._workers[name].alive:
            if self._is_interrupted:
                raise RatchetError(f"The {name} has been stopped with the run.")
            starts = {"sampler": self._start_sampler, "trainer": self._start_trainer}
            starts |= {"selector": self._start_selector, "order": self._start_order, "teacher": self._start_teacher}
            self._workers[name] = starts[name]()
        return self._workers[name]

    def _start_sampler(self) -> Handle[Any]:
        launcher = self._launcher
        takes_turns = any(launcher.gpus.overlap("sampler", other) for other in self.roles)

        def sampler(servers: int) -> "partial[Sampler]":
            scratch, gets_weights = launcher.make_scratch("sampler"), "trainer" in self.roles
            return partial(build.sampler, self._recipe, self.start_model, scratch, servers, takes_turns, gets_weights)

        return launcher.start_sampler(sampler, self._stuck_after)

    def _start_trainer(self) -> Handle[Any]:
        kind = build.sampling_trainer if self.trainer_samples else build.trainer
        trainer = partial(kind, self._recipe, self.start_model, self._launcher.make_scratch("trainer"))
        return self._launcher.start_trainer(trainer, self._stuck_after, _LESS_MEMORY)

    def _start_teacher(self) -> Handle[Any]:
        launcher, recipe = self._launcher, self._recipe
        assert recipe.teacher
        gpus, scratch = len(launcher.gpus.gpus["teacher"]), launcher.make_scratch("teacher")
        takes_turns = any(launcher.gpus.overlap("teacher", other) for other in self.roles)
        folder = None if recipe.teacher.is_remote else self._models[recipe.teacher.model]
        teacher = partial(build.teacher, recipe, folder, self.start_model, scratch, gpus, takes_turns)
        return Worker("teacher", teacher, stuck_after=self._stuck_after, **launcher.where("teacher"))

    def _start_selector(self) -> Handle[Any]:
        selection = partial(Selection, self._recipe.select, self._recipe.seed)
        return Worker("selector", selection, stuck_after=self._stuck_after, **self._launcher.where("scorer"))

    def _start_order(self) -> Handle[Any]:
        assert self._recipe.select.refill and self._recipe.select.refill.order
        return Worker("buffer's order", partial(Order, self._recipe.select.refill.order), stuck_after=self._stuck_after)
