"""The worker that turns draws into samples, with whichever engine the recipe names."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from ratchet.engines.embedded import EmbeddedEngine
from ratchet.engines.protocol import Engine
from ratchet.engines.vllm.attached import AttachedServer
from ratchet.engines.vllm.engine import VllmEngine
from ratchet.engines.vllm.managed import ManagedServer
from ratchet.generate.stage import generate, preview
from ratchet.models.chat import ChatFormat
from ratchet.models.device import choose_placement
from ratchet.models.hybrid import warn_of_missing_kernels, warn_of_unlimited_sequences
from ratchet.models.load import require_language_model
from ratchet.models.locate import ModelFolder
from ratchet.recipe import Recipe
from ratchet.recipe.generate import Sampling
from ratchet.records import Draw, Outcome, Preview, Prompt, Sample


class Sampler:
    def __init__(
        self, recipe: Recipe, start: ModelFolder, scratch: Path, replicas: int, takes_turns: bool, gets_weights: bool
    ) -> None:
        self._recipe, self._name = recipe, start.name
        self._chat = ChatFormat(start, recipe)
        require_language_model(start, self._chat.config)
        placement = self._placement = choose_placement(recipe)
        self._engine: Engine
        if recipe.generate.engine == "transformers":
            self._engine = EmbeddedEngine(None, self._chat, placement, recipe)
        elif recipe.generate.vllm.url:
            attached = AttachedServer(recipe.generate.vllm, start, self._chat.probe(), gets_weights)
            self._engine = VllmEngine([attached], self._chat)
        else:
            servers = [
                ManagedServer(recipe, start, placement, scratch, index, takes_turns, gets_weights)
                for index in range(replicas)
            ]
            self._engine = VllmEngine(servers, self._chat)

    def check(self, given_gpus: bool) -> None:
        generate, config = self._recipe.generate, self._chat.config
        if generate.engine == "transformers":
            warn_of_missing_kernels(self._name, config)
        elif generate.vllm.url:
            return
        else:
            warn_of_unlimited_sequences(self._name, config, generate.vllm.args, "generate.vllm.args")
        self._placement.warn_if_unplanned(given_gpus)

    def preview(self, prompts: Sequence[Prompt], sampling: Sampling) -> Preview:
        return preview(prompts, self._chat, sampling)

    def load(self, model: ModelFolder) -> None:
        self._engine.load(model)

    def sample(
        self, shards: Sequence[Sequence[Draw]], sampling: Sampling, seed: int, first_k: int = 0
    ) -> Iterator[Outcome[Sample]]:
        return generate(shards, self._engine, self._chat, sampling, seed, first_k)

    def park(self) -> None:
        self._engine.park()

    def unpark(self) -> None:
        self._engine.unpark()

    def close(self) -> None:
        self._engine.close()
