"""The workers of one job. They start when first needed, stay warm, and start again if they die."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ratchet.models.locate import ModelFolder
from ratchet.recipe import Recipe
from ratchet.recipe.rewards import AnyReward
from ratchet.recipe.sections import Sampling
from ratchet.records import Draw, Outcome, Preview, Prompt, Sample
from ratchet.score.stage import Scorer
from ratchet.workers.local import Worker
from ratchet.workers.tether import scratch_folder

if TYPE_CHECKING:
    from ratchet.run.policy import Policy


class Crew:
    def __init__(self, recipe: Recipe, models: Mapping[str, ModelFolder], scratch: Path, trains: bool) -> None:
        self._recipe = recipe
        self._models = models
        self._scratch = scratch
        self._trains = trains
        self._policy: Worker | None = None
        self._scorers: dict[str, Scorer] = {}
        self._loaded: int | None = None

    def start(self, rewards: Sequence[AnyReward]) -> None:
        """Start all workers at once, so that their imports overlap."""
        _ = self.policy, self.scorers(rewards)

    @property
    def policy(self) -> "Policy":
        if self._policy is None or not self._policy.alive:
            arguments = self._recipe, self._models[self._recipe.model], self._scratch, self._trains
            self._policy = Worker("model's worker", "ratchet.run.policy:Policy", *arguments)
            self._loaded = None
        return self._policy.remote

    @property
    def loaded(self) -> int | None:
        """The iteration whose weights the policy holds, if they are those of one."""
        return self._loaded if self._policy and self._policy.alive else None

    @loaded.setter
    def loaded(self, iteration: int | None) -> None:
        self._loaded = iteration

    def preview(self, prompts: Sequence[Prompt], sampling: Sampling) -> Preview:
        return self.policy.preview(prompts, sampling)

    def sample(self, shards: Sequence[Sequence[Draw]], sampling: Sampling, seed: int) -> Generator[Outcome[Sample]]:
        with closing(self.policy.sample(shards, sampling, seed)) as outcomes:  # type: ignore[type-var]
            for outcome in outcomes:
                yield replace(outcome, kept=[replace(sample, weights_from=self._loaded) for sample in outcome.kept])

    def scorers(self, rewards: Sequence[AnyReward]) -> list[Scorer]:
        keys = [reward.model_dump_json() for reward in rewards]
        for key, reward in zip(keys, rewards, strict=True):
            if key not in self._scorers:
                self._scorers[key] = Scorer(reward, self._recipe, self._models)
        return [self._scorers[key] for key in keys]

    def stop(self) -> None:
        for member in (self._policy, *self._scorers.values()):
            if member:
                member.stop()


@contextmanager
def hire(recipe: Recipe, models: Mapping[str, ModelFolder], trains: bool = False) -> Iterator[Crew]:
    with scratch_folder() as scratch:
        crew = Crew(recipe, models, scratch, trains)
        try:
            yield crew
        finally:
            crew.stop()
