"""The worker that turns draws into samples, with whichever engine the recipe names."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ratchet.engines.build import build_engine, warn_if_hybrid
from ratchet.engines.protocol import TokenEngine
from ratchet.engines.vllm.engine import VllmEngine
from ratchet.generate.episodes import Episodes
from ratchet.generate.stage import generate, preview
from ratchet.generate.trial import try_episode
from ratchet.generate.user_code import Offer
from ratchet.models.chat import ChatFormat
from ratchet.models.device import choose_placement
from ratchet.models.locate import ModelFolder
from ratchet.recipe import Recipe
from ratchet.recipe.generate import Sampling
from ratchet.records import Draw, Outcome, Preview, Prompt, Row, Sample, WeightsSeen


class BaseSampler(ABC):
    """What a worker that samples can be asked, wherever its engine comes from."""

    _chat: ChatFormat
    _episodes: Episodes | None

    @abstractmethod
    def _engine_to_sample(self) -> TokenEngine: ...

    def preview(self, prompts: Sequence[Prompt], sampling: Sampling) -> Preview:
        return preview(prompts, self._chat, sampling)

    def offer(self) -> Offer:
        assert self._episodes
        return self._episodes.offer

    def try_episode(self, draw: Draw, answer: str) -> Sample | str:
        assert self._episodes
        return try_episode(self._episodes, draw, answer)

    def sample(
        self,
        shards: Sequence[Sequence[Draw]],
        sampling: Sampling,
        seed: int,
        first_k: int = 0,
        same_seeds: bool = False,
    ) -> Iterator[Outcome[Sample]]:
        engine = self._engine_to_sample()
        if self._episodes:
            return self._episodes.play(shards, engine, sampling, seed, first_k, same_seeds)
        return generate(shards, engine, self._chat, sampling, seed, first_k, same_seeds)


class Sampler(BaseSampler):
    def __init__(
        self, recipe: Recipe, start: ModelFolder, scratch: Path, replicas: int, takes_turns: bool, gets_weights: bool
    ) -> None:
        self._chat = ChatFormat(start, recipe)
        self._episodes = Episodes(self._chat) if recipe.generate.plays_episodes else None
        self._placement = choose_placement(recipe)
        self._engine = build_engine(self._chat, self._placement, scratch, replicas, takes_turns, gets_weights)

    def check(self, given_gpus: bool) -> None:
        generate = self._chat.recipe.generate
        warn_if_hybrid(self._chat.model.name, self._chat.config, generate)
        if generate.engine == "transformers" or not generate.vllm.url:
            self._placement.warn_if_unplanned(given_gpus)

    def load(self, model: ModelFolder) -> None:
        self._engine.load(model)

    def load_adapter(self, adapter: ModelFolder) -> None:
        self._engine.load(replace(adapter, base=self._chat.model))

    def why_no_adapters(self, decoy: ModelFolder) -> str | None:
        if self._chat.images and not self._chat.recipe.train.freeze_vision:
            return "vLLM would leave out the vision encoder's part of an adapter."
        return self._vllm.why_no_adapters(decoy)

    def receivers(self) -> dict[str, int]:
        return self._vllm.receivers()

    def connect(self, init_infos: Mapping[str, Row]) -> None:
        self._vllm.update(lambda server: server.connect(init_infos[server.identity]))

    def begin_update(self) -> None:
        self._vllm.update(lambda server: server.begin_update())

    def receive_bucket(self, update_info: Row) -> None:
        self._vllm.update(lambda server: server.receive_bucket(update_info))

    def finish_update(self, version: str) -> None:
        self._vllm.update(lambda server: server.finish_update(version))

    def weights_seen(self) -> dict[str, WeightsSeen]:
        return self._vllm.weights_seen()

    def park(self) -> None:
        self._engine.park()

    def unpark(self) -> None:
        self._engine.unpark()

    def close(self) -> None:
        self._engine.close()
        if self._episodes:
            self._episodes.close()

    def _engine_to_sample(self) -> TokenEngine:
        return self._engine

    @property
    def _vllm(self) -> VllmEngine:
        assert isinstance(self._engine, VllmEngine)
        return self._engine
