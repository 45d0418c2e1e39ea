"""Fingerprints of rewards and of users' functions."""

from collections.abc import Mapping
from pathlib import Path

from ratchet.errors import InputError
from ratchet.models.locate import ModelFolder
from ratchet.recipe import Recipe
from ratchet.recipe.rewards import AnyReward, JudgeReward, PythonReward
from ratchet.store.entries import Fingerprint
from ratchet.store.objects import digest


def rewards_by_key(recipe: Recipe) -> dict[str, AnyReward]:
    lists = {"score": recipe.score.rewards, "evaluate": recipe.evaluate.rewards or []}
    return {f"{key}.rewards.{index}": each for key, rewards in lists.items() for index, each in enumerate(rewards)}


def reward_fingerprints(recipe: Recipe, models: Mapping[str, ModelFolder]) -> dict[str, Fingerprint]:
    found = {}
    for key, reward in rewards_by_key(recipe).items():
        if model := reward.local_model:
            found[key] = Fingerprint(location=model, digest=models[model].digest())
        elif isinstance(reward, JudgeReward):
            found[key] = Fingerprint(location=f"the endpoint's {reward.model}", digest=reward.model)
        elif isinstance(reward, PythonReward):
            found[key] = function_fingerprint(key, reward.function)
    return found


def function_fingerprint(key: str, function: str) -> Fingerprint:
    file, _, name = function.rpartition(":")
    if not Path(file).is_file():
        raise InputError(f"{key}: {file} is not a file on this machine. Correct the path.")
    return Fingerprint(location=function, digest=f"{digest(Path(file))}:{name}")
