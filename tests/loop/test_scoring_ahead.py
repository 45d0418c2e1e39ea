"""On vLLM, rules score each response as it ends, while its shard still waits for the longest."""

import threading
from collections import Counter
from dataclasses import replace

import pytest

from ratchet import announcing, run_recipe
from ratchet.engines.protocol import Completion, Engine
from ratchet.generate.stage import generate
from ratchet.models.chat import ChatFormat
from ratchet.models.locate import locate_model
from ratchet.recipe.generate import Sampling
from ratchet.recipe.rewards import RegexReward
from ratchet.runtime.reward_worker import RewardWorker
from ratchet.runtime.scorer_client import ScorerClient
from ratchet.runtime.workers import start_workers
from ratchet.score.reward import Reward
from tests.support import models, stand_in
from tests.support.data import draw, sample, settings

JOB = ["iterations=1", "generate.shard_size=16", "score.rewards=[{kind: regex, pattern: right}]"]


class Backwards(Engine):
    """Ends one request in each step, the last first."""

    lookahead = 8

    def _start(self, jobs):
        self.jobs = jobs

    def _step(self):
        self.jobs.pop().finish(Completion([models.END], [-1.0], "stop"))


def test_each_response_is_announced_as_it_ends_and_without_its_tokens(tiny_model):
    heard, engine, chat = [], Backwards(), ChatFormat(locate_model(str(tiny_model)), settings())
    with announcing.listening(lambda samples: heard.extend((each, len(engine.jobs)) for each in samples)):
        [outcome] = generate([[draw("Pick 100")]], engine, chat, Sampling(n=3, max_new_tokens=4), 0)
    assert [(each.k, unfinished, each.token_ids) for each, unfinished in heard] == [(k, k, None) for k in (2, 1, 0)]
    assert [each.without_tokens() for each in outcome.kept] == [each for each, _ in reversed(heard)]


@pytest.fixture
def asked(monkeypatch):
    """How often the rule was given each response."""
    counts, score = Counter(), Reward.score
    monkeypatch.setattr(
        Reward, "score", lambda rule, some: counts.update(e.response for e in some) or score(rule, some)
    )
    return counts


@pytest.mark.parametrize("fails", [False, True])
def test_a_run_scores_before_any_shard_ends_and_gets_the_same_tables(stand_in_recipe, monkeypatch, asked, fails):
    sample, workers, score_ahead = stand_in.Sampler.sample, stand_in.workers, RewardWorker.score_ahead
    tried = threading.Event()

    def with_real_rewards(*given):
        made = workers(*given)
        made.scorer = ScorerClient(made.pool, made._turns, made.gpus)
        return made

    def long_tailed(sampler, *given):
        outcomes = list(sample(sampler, *given))
        tried.clear()
        announcing.announce([each.without_tokens() for outcome in outcomes for each in outcome.kept[1:]])
        assert tried.wait(60)
        yield from outcomes

    def trying(worker, samples):
        tried.set()
        if fails:
            raise RuntimeError("The rule has a bug.")
        score_ahead(worker, samples)

    monkeypatch.setattr(stand_in, "workers", with_real_rewards)
    plain = run_recipe(stand_in_recipe, name="plain", overrides=JOB)
    once = asked.copy()
    asked.clear()
    monkeypatch.setattr(stand_in.Sampler, "sample", long_tailed)
    monkeypatch.setattr(RewardWorker, "score_ahead", trying)
    ahead = run_recipe(stand_in_recipe, name="ahead", overrides=[*JOB, "generate.engine=vllm"])
    assert asked == once and set(plain.table("scores")["reward"].to_pylist()) == {0, 1}
    assert all(ahead.table(name) == plain.table(name) for name in ("scores", "eval_scores"))


def test_a_score_is_kept_only_for_the_same_question_and_reference(inline, asked):
    worker = RewardWorker(RegexReward(kind="regex", pattern=r"\d", equals_answer=True), settings(), {})
    right = replace(sample("2"), answer="2")
    worker.score_ahead([right])
    others = [replace(right, answer="3"), replace(right, prompt="Other"), replace(right, finish_reason="length")]
    assert [each.value for each in worker.score([*others, right])] == [0, 1, 0, 1]
    assert asked["2"] == 4


def test_it_does_not_wait_while_another_iteration_is_scored(inline, asked):
    recipe = settings(score={"rewards": [{"kind": "regex", "pattern": "2"}]})
    with start_workers(recipe, {}, ["scorer"]) as workers:
        with workers.scorer._in_use:
            workers.scorer.score_ahead([sample("1")], recipe.score.rewards)
        workers.scorer.score_ahead([sample("2")], recipe.score.rewards)
    assert asked == {"2": 1}
