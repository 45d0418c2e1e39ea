"""Everything that a recipe points to, read and fingerprinted."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from ratchet.blend.pool import Pool, identities
from ratchet.errors import InputError
from ratchet.models.locate import ModelFolder, locate_model
from ratchet.recipe import Recipe
from ratchet.recipe.rewards import AnyReward, PythonReward
from ratchet.store.entries import Fingerprint, Split
from ratchet.store.objects import digest


class Inputs:
    def __init__(self, recipe: Recipe, known: Mapping[str, Fingerprint], weights: bool = True) -> None:
        """A hub model stays at the commit in `known`, so that an upload there does not disturb a run."""
        self._recipe = recipe
        system = recipe.data.system
        self.held_out: dict[Split, list[Pool]] = {
            "eval": [Pool(source, system) for source in recipe.evaluate.sources],
            "test": [Pool(source, system) for source in recipe.evaluate.test],
        }
        reserved = identities([*self.held_out["eval"], *self.held_out["test"]])
        self.training = [Pool(source, system, reserved) for source in recipe.data.sources]
        self.fixed = [Pool(source, system, reserved, recipe.train.loss) for source in recipe.select.fixed]
        commits = {fingerprint.location: fingerprint.digest for fingerprint in known.values()}
        self.models = locate_models(recipe.model, (reward for _, reward in self._rewards()), commits, weights)

    def pools(self) -> Iterator[tuple[str, Pool]]:
        """Each pool of prompts to answer, with its key in the recipe."""
        lists = {"data.sources": self.training, "evaluate.sources": self.held_out["eval"]}
        for key, pools in (lists | {"evaluate.test": self.held_out["test"]}).items():
            yield from ((f"{key}.{index}", pool) for index, pool in enumerate(pools))

    def fingerprints(self) -> dict[str, Fingerprint]:
        found = {"model": Fingerprint(location=self._recipe.model, digest=self.models[self._recipe.model].digest())}
        for key, pool in [*self.pools(), *((f"select.fixed.{index}", pool) for index, pool in enumerate(self.fixed))]:
            found[key] = Fingerprint(
                location=pool.source.path, digest=pool.digest, rows=len(pool.prompts), dropped=pool.dropped
            )
        for key, reward in self._rewards():
            if model := reward.local_model:
                found[key] = Fingerprint(location=model, digest=self.models[model].digest())
            elif isinstance(reward, PythonReward):
                found[key] = _function_fingerprint(key, reward.function)
        return found

    def _rewards(self) -> Iterator[tuple[str, AnyReward]]:
        for key, rewards in {"score": self._recipe.score.rewards, "evaluate": self._recipe.evaluate.rewards}.items():
            yield from ((f"{key}.rewards.{index}", reward) for index, reward in enumerate(rewards or ()))


def locate_models(
    policy: str, rewards: Iterable[AnyReward], commits: Mapping[str, str], weights: bool = True
) -> dict[str, ModelFolder]:
    names = [policy, *(reward.local_model for reward in rewards)]
    return {name: locate_model(name, commits.get(name), weights) for name in names if name}


def _function_fingerprint(key: str, function: str) -> Fingerprint:
    file, _, name = function.rpartition(":")
    if not Path(file).is_file():
        raise InputError(f"{key}: {file} is not a file on this machine. Correct the path.")
    return Fingerprint(location=function, digest=f"{digest(Path(file))}:{name}")
