"""The `environment` reward."""

from ratchet.records import Sample
from ratchet.score.reward import Reward, Score


class GivenByEnvironment(Reward):
    def score_one(self, sample: Sample) -> Score:
        reward = sample.environment_reward
        return Score(reward, "no_reward: the episode's environment or agent gave none" if reward is None else None)
