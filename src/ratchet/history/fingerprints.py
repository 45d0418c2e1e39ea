"""Fingerprints of rewards and of users' code."""

import hashlib
from collections.abc import Mapping

from ratchet.errors import InputError
from ratchet.functions import freeze
from ratchet.models.locate import ModelFolder
from ratchet.recipe import Recipe
from ratchet.recipe.base import LOCATION, is_code
from ratchet.recipe.rewards import AnyReward, JudgeReward, PythonReward
from ratchet.roles.teaching import teacher_of
from ratchet.store.entries import Fingerprint, Opened

GRADING_RULES = {"math": 2}
"""By kind, raised whenever a reward of ours comes to score some answer differently. Every kind began at 1."""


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
            found |= function_fingerprints(key, reward.function)
        elif reward.kind in GRADING_RULES:
            found[key] = Fingerprint(location=reward.kind, digest=reward.kind)
        if key in found:
            found[key].rules = GRADING_RULES.get(reward.kind, 1)
    return found


def teacher_fingerprint(recipe: Recipe, models: Mapping[str, ModelFolder]) -> dict[str, Fingerprint]:
    """Nothing, unless a stage uses the teacher."""
    if not (teacher := teacher_of(recipe)):
        return {}
    if teacher.is_remote:
        return {"teacher": Fingerprint(location=f"the endpoint's {teacher.model}", digest=teacher.model)}
    return {"teacher": Fingerprint(location=teacher.model, digest=models[teacher.model].digest())}


def class_fingerprints(recipe: Recipe) -> dict[str, Fingerprint]:
    found: dict[str, Fingerprint] = {}
    for key, location in {"select.method": recipe.select.method, "train.loss": recipe.train.loss}.items():
        found |= function_fingerprints(key, location) if is_code(location) else {}
    return found


def episode_fingerprints(recipe: Recipe) -> dict[str, Fingerprint]:
    found: dict[str, Fingerprint] = {}
    for key, section, name, declared in recipe.generate.walk("generate."):
        if LOCATION in declared.metadata and is_code(location := getattr(section, name) or ""):
            found |= function_fingerprints(key, location)
    return found


def function_fingerprints(key: str, function: str) -> dict[str, Fingerprint]:
    """Of its file, and of each file beside that which it imports."""
    frozen = freeze(function)
    digests = {name: hashlib.sha256(source).hexdigest() for name, source in frozen.sources.items()}
    own = Fingerprint(location=str(function), digest=f"{digests.pop(frozen.file.name)}:{frozen.name}")
    return {key: own} | {
        f"{key}.imports.{name}": Fingerprint(location=str(frozen.file.parent / name), digest=digest)
        for name, digest in digests.items()
    }


def with_frozen_functions(recipe: Recipe) -> Recipe:
    """A copy whose functions stay the code that is fingerprinted, whatever becomes of their files."""
    recipe = recipe.model_copy(deep=True)
    for key, section, name, declared in recipe.walk():
        if LOCATION in declared.metadata and is_code(location := getattr(section, name) or ""):
            try:
                setattr(section, name, freeze(location))
            except InputError as error:
                raise InputError(f"{key}: {error}") from None
    return recipe


def graded_differently(before: Opened, now: Opened) -> bool:
    """Whether a reward that scores the held-out answers has other rules now."""
    section = "evaluate" if now.recipe["evaluate"].get("rewards") else "score"
    return any(
        each.rules != (before.fingerprints[key].rules if key in before.fingerprints else 1)
        for key, each in now.fingerprints.items()
        if key.startswith(f"{section}.rewards.")
    )
