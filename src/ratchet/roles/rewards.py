"""Puts together, in their workers, the rewards that need an engine.

The imports are late, so that a judge behind a URL starts without torch.
"""

from ratchet.models.locate import ModelFolder
from ratchet.recipe import Recipe
from ratchet.recipe.rewards import JudgeReward, ModelReward
from ratchet.score.judge import Judge
from ratchet.score.remote_judge import RemoteRespondent
from ratchet.score.reward import Reward


def judge(settings: JudgeReward, folder: ModelFolder | None, recipe: Recipe) -> Reward:
    if folder is None:
        return Judge(settings, RemoteRespondent(settings), recipe.seed)
    from ratchet.roles.reward_engines import local_respondent

    return Judge(settings, local_respondent(settings, folder, recipe), recipe.seed)


def classifier(settings: ModelReward, folder: ModelFolder, recipe: Recipe) -> Reward:
    from ratchet.roles.reward_engines import network
    from ratchet.score.checkpoint import Checkpoint
    from ratchet.score.model import Classifier

    checkpoint = Checkpoint(folder, recipe.trust_remote_code, settings)
    return Classifier(settings, checkpoint, network(settings, checkpoint, recipe), recipe._clock)
