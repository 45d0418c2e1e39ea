"""`ratchet evaluate`."""

import logging
from collections import Counter
from itertools import chain, count

from ratchet import progress
from ratchet.blend.mix import draw
from ratchet.blend.pool import read_pools
from ratchet.evaluate.metrics import evaluate
from ratchet.offline.generate import load_sampler
from ratchet.preflight.check import check_rewards, idle_rewards
from ratchet.preflight.inputs import locate_models
from ratchet.recipe import Recipe
from ratchet.records import Evaluation, batched
from ratchet.runtime.sampler_client import SamplingJob
from ratchet.runtime.workers import start_workers
from ratchet.score.stage import Failures
from ratchet.seeds import derive_seed

log = logging.getLogger(__name__)


def evaluate_files(recipe: Recipe) -> Evaluation:
    pools = read_pools(recipe.data)
    rewards, sampling, dropped = recipe.evaluation_rewards, recipe.evaluation_sampling, Counter[str]()
    for pool in pools:
        dropped += pool.dropped
        for warning in [*pool.doubts, *check_rewards(pool, rewards)]:
            log.warning("%s", warning)
    for warning in idle_rewards(rewards, [pool.source.name for pool in pools]):
        log.warning("%s", warning)
    draws = list(draw(chain.from_iterable(pool.prompts for pool in pools), 0, count()))
    with start_workers(recipe, locate_models(recipe.model, rewards, {}), ["sampler", "scorer"]) as workers:
        workers.prepare(rewards, weights=True)
        load_sampler(workers, draws, sampling)
        with progress.track("generate", len(draws) * sampling.n):
            shards = batched(draws, recipe.generate.draws_in_a_shard(sampling))
            samples = []
            job = SamplingJob(shards, sampling, derive_seed(recipe.seed, "eval"), conditioning=recipe.select)
            for outcome in workers.sampler.sample(job):
                dropped += outcome.drop_counts
                samples += outcome.kept
        samples = workers.scorer.score(samples, rewards)
    Failures().add(samples).require_at_most(recipe.score.max_unscored)
    if dropped:
        log.warning("Left out: %s.", progress.tally(dropped))
    return evaluate(samples, recipe.evaluate)
