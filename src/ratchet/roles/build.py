"""Builds each kind of worker, inside its process.

The imports are late. So the flow's process can name these functions without torch, and each worker loads only what
it uses.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from ratchet.models.locate import ModelFolder
from ratchet.recipe import Recipe
from ratchet.recipe.rewards import AnyReward
from ratchet.recipe.sandbox import SandboxSettings
from ratchet.recipe.select import Select
from ratchet.recipe.train import Train
from ratchet.score.reward import Reward
from ratchet.select.selector import Traits
from ratchet.select.user import UserSelector
from ratchet.train.losses.base import Needs

if TYPE_CHECKING:
    from ratchet.models.chat import ChatFormat
    from ratchet.models.merge import Merger
    from ratchet.roles.probe import Probe
    from ratchet.roles.sampler import Sampler
    from ratchet.roles.teacher_sampler import TeacherSampler
    from ratchet.roles.teacher_scorer import TeacherScorer
    from ratchet.roles.trainer import SamplingTrainer, Trainer


def sampler(
    recipe: Recipe, start: ModelFolder, scratch: Path, servers: int, takes_turns: bool, gets_weights: bool
) -> "Sampler":
    from ratchet.roles.sampler import Sampler

    return Sampler(recipe, start, scratch, servers, takes_turns, gets_weights)


def trainer(recipe: Recipe, start: ModelFolder, scratch: Path) -> "Trainer":
    from ratchet.roles.trainer import Trainer

    return Trainer(recipe, start, scratch)


def sampling_trainer(recipe: Recipe, start: ModelFolder, scratch: Path) -> "SamplingTrainer":
    from ratchet.roles.trainer import SamplingTrainer

    return SamplingTrainer(recipe, start, scratch)


def teacher(
    recipe: Recipe, folder: ModelFolder | None, start: ModelFolder, scratch: Path, gpus: int, takes_turns: bool
) -> "TeacherSampler | TeacherScorer":
    if recipe.generate.by == "teacher":
        from ratchet.roles.teacher_sampler import TeacherSampler

        assert folder
        return TeacherSampler(recipe, folder, scratch, gpus, takes_turns)
    from ratchet.roles.teacher_scorer import TeacherScorer

    return TeacherScorer(recipe, folder, start, scratch, gpus, takes_turns)


def reward(
    settings: AnyReward,
    folder: ModelFolder | None = None,
    recipe: Recipe | None = None,
    iterations: int = 1,
    sandbox: SandboxSettings | None = None,
) -> Reward:
    """Only judges and reward models get the recipe, which may hold keys."""
    match settings.kind:
        case "math":
            from ratchet.score.math.reward import MathVerifier

            return MathVerifier(settings)
        case "match":
            from ratchet.score.words.match import MatchVerifier

            return MatchVerifier()
        case "choice":
            from ratchet.score.words.choice import ChoiceVerifier

            return ChoiceVerifier()
        case "json":
            from ratchet.score.json import JsonVerifier

            return JsonVerifier(settings)
        case "regex":
            from ratchet.score.regex import PatternMatcher

            return PatternMatcher(settings)
        case "code":
            from ratchet.score.code.reward import CodeVerifier

            assert sandbox
            return CodeVerifier(settings, sandbox)
        case "python":
            from ratchet.score.python import FunctionReward

            return FunctionReward(settings, iterations)
        case "length":
            from ratchet.score.length import LengthPenalty

            return LengthPenalty(settings)
        case "environment":
            from ratchet.score.environment import GivenByEnvironment

            return GivenByEnvironment()
        case "judge" if folder:
            from ratchet.score.judge.local import LocalJudge

            assert recipe
            return LocalJudge(settings, folder, recipe)
        case "judge":
            from ratchet.score.judge.remote import RemoteJudge

            assert recipe
            return RemoteJudge(settings, recipe)
        case "model":
            from ratchet.score.reward_model.reward import RewardModel

            assert recipe and folder
            return RewardModel(settings, folder, recipe)


def declarations(settings: Select | Train) -> Traits | Needs:
    """Of the user's class that these settings name."""
    if isinstance(settings, Select):
        return UserSelector(settings).traits
    from ratchet.train.losses.user import UserLoss

    return UserLoss(settings).needs


def chat_format(model: ModelFolder, recipe: Recipe) -> "ChatFormat":
    from ratchet.models.chat import ChatFormat

    return ChatFormat(model, recipe)


def merger(recipe: Recipe) -> "Merger":
    from ratchet.models.merge import Merger

    return Merger(recipe)


def probe(recipe: Recipe) -> "Probe":
    from ratchet.roles.probe import Probe

    return Probe(recipe)
