"""What a trial works with. It lives in a process of its own, which is killed if the trial hangs."""

import random
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import safe_open

from ratchet.models.locate import ModelFolder
from ratchet.models.machine import Machine
from ratchet.recipe import Recipe, load_settings
from ratchet.records import Draw, Sample
from ratchet.roles import build
from ratchet.runtime.workers import Workers, start_workers
from ratchet.workers.worker import Worker

if TYPE_CHECKING:
    from ratchet.roles.probe import Probe

PROMPT_TOKENS = 32


@dataclass(frozen=True)
class Options:
    overrides: Sequence[str]
    store: str | None
    scratch: Path
    seconds: float
    """For one trial."""


@dataclass(frozen=True)
class Passed:
    """What a trial returns. One that fails raises an error."""

    summary: str
    figures: dict[str, float] = field(default_factory=dict)
    advice: list[str] = field(default_factory=list)


Trial = Callable[["Bench"], Passed]


@dataclass(frozen=True)
class RandomModel:
    folder: ModelFolder
    width: int
    layers: int

    @property
    def parameters(self) -> int:
        files = (safe_open(path, "numpy") for path in self.folder.path.glob("*.safetensors"))
        return sum(prod(file.get_slice(key).get_shape()) for file in files for key in file.keys())  # noqa: SIM118

    def ids(self, seed: int, count: int) -> list[int]:
        return random.Random(seed).choices(range(3, 4 * self.width), k=count)


class Bench:
    """Trials that follow each other with the same settings share their workers."""

    machine: Machine
    recipe: Recipe

    def __init__(self, options: Options) -> None:
        self.options = options
        self._settings: list[str] | None = None
        self._running = ExitStack()

    def run(self, trial: Trial, settings: Sequence[str], machine: Machine | None) -> Passed:
        if machine:
            self.machine = machine
        if list(settings) != self._settings:
            self._stop_workers()
            self._settings, self.recipe = list(settings), load_settings({}, [*self.options.overrides, *settings])
        return trial(self)

    def measure_machine(self) -> Machine:
        return self.probe.machine()

    @cached_property
    def probe(self) -> "Probe":
        return Worker("probe", partial(build.probe, load_settings({}, self.options.overrides))).remote

    @cached_property
    def model(self) -> RandomModel:
        return self.make_model(256 if not self.machine.gpus else 2048 if self.machine.gpu_bytes > 20e9 else 1024, 2)

    def make_model(self, width: int, layers: int) -> RandomModel:
        if not (path := self.options.scratch / f"{width}x{layers}").exists():
            self.probe.save_model(draft := path.with_suffix(".part"), width, layers)
            draft.rename(path)
        return RandomModel(ModelFolder("the random model", path), width, layers)

    @cached_property
    def workers(self) -> Workers:
        return self.start_workers(self.model)

    def start_workers(self, model: RandomModel) -> Workers:
        """A run's own, on `grpo`, whose steps record how far the trainer's log-probs are from the sampler's."""
        self._stop_workers()
        recipe, seconds = self.recipe, self.options.seconds
        recipe.model = model.folder.name
        recipe.stuck_after_minutes = 0.6 * seconds / 60  # early enough for a worker to say where it is stuck
        recipe.generate.vllm.start_timeout = 0.9 * seconds
        recipe.generate.max_new_tokens = self.response_tokens // 4
        recipe.train.loss, recipe.train.grpo.importance_cap, recipe.train.batch_size = "grpo", None, 1024
        recipe.train.learning_rate = 0.005 if recipe.train.lora else 0.2 / model.width
        return self._running.enter_context(start_workers(recipe, {recipe.model: model.folder}, ["sampler", "trainer"]))

    @property
    def response_tokens(self) -> int:
        return (512 if self.machine.gpus else 128) - PROMPT_TOKENS

    def draws(self, count: int) -> list[Draw]:
        prompts = (" ".join(f"w{id}" for id in self.model.ids(number, PROMPT_TOKENS)) for number in range(count))
        return [Draw(prompt_id=str(n), source="doctor", prompt=prompt, draw=n) for n, prompt in enumerate(prompts)]

    def random_responses(self, count: int) -> list[Sample]:
        return [
            Sample(
                **vars(draw),
                origin="sampled",
                response="",
                prompt_token_ids=self.model.ids(draw.draw, PROMPT_TOKENS),
                token_ids=self.model.ids(1000 + draw.draw, self.response_tokens),
                advantage=1.0,
            )
            for draw in self.draws(count)
        ]

    @cached_property
    def examples(self) -> list[Sample]:
        """With their true log-probs under the starting model. They fill two micro-batches or more."""
        found = self.probe.logprobs(self.model.folder, made := self.random_responses(32))
        return [replace(sample, logprobs=logprobs) for sample, logprobs in zip(made, found, strict=True)]

    @cached_property
    def gradient_norm(self) -> float:
        """The true one, of a first step on `examples`."""
        return self.probe.gradient_norm(self.model.folder, self.examples)

    def _stop_workers(self) -> None:
        self._running.close()
        vars(self).pop("workers", None)
