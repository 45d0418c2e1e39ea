"""One model's figures, over all held-out prompts and by source. The prompt is the unit of every mean."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import get_args

from ratchet.errors import InputError
from ratchet.evaluate.intervals import mean_interval
from ratchet.measures import Evaluation, Measure, Metrics, merit_of
from ratchet.recipe.evaluate import Evaluate
from ratchet.records import Sample, scores_by_name


def evaluate(samples: Sequence[Sample], settings: Evaluate) -> Evaluation:
    if not samples:
        raise InputError("Every evaluation prompt was skipped. `ratchet check` says why.")
    sources = dict.fromkeys(sample.source for sample in samples)
    return Evaluation(
        **vars(_figures(samples, settings)),
        sources={name: _figures([each for each in samples if each.source == name], settings) for name in sources},
    )


def _figures(samples: Sequence[Sample], settings: Evaluate) -> Metrics:
    by_draw: dict[int, list[Sample]] = defaultdict(list)
    for sample in samples:
        by_draw[sample.draw].append(sample)
    groups = list(by_draw.values())
    rewards, losses, accuracies = (_means(groups, measure) for measure in get_args(Measure))
    passes = [[each.reward is not None and each.reward >= settings.pass_reward for each in group] for group in groups]
    is_sampled = samples[0].origin == "sampled" or not (losses or accuracies)
    return Metrics(
        prompts=len(groups),
        reward=fmean(rewards) if rewards else None,
        loss=fmean(losses) if losses else None,
        accuracy=fmean(accuracies) if accuracies else None,
        interval=mean_interval(rewards or losses or accuracies),
        finished=fmean(sample.finished for sample in samples),
        length=fmean(len(each.token_ids or ()) for each in samples) if is_sampled else None,
        unscored=sum(merit_of(sample) is None for sample in samples),
        pass_at={str(k): fmean(_pass_at(k, passed) for passed in passes) for k in settings.pass_at},
        majority=fmean(map(_majority, groups, passes)) if settings.majority else None,
        rewards={name: fmean(values) for name, values in scores_by_name(each.rewards for each in samples).items()},
    )


def _means(groups: Sequence[Sequence[Sample]], measure: Measure) -> list[float]:
    """Of each prompt that has this figure."""
    found = ([value for each in group if (value := getattr(each, measure)) is not None] for group in groups)
    return [fmean(values) for values in found if values]


def _pass_at(k: int, passed: list[bool]) -> float:
    """The unbiased estimate of Chen et al. (2021): 1 - C(failed, k) / C(n, k)."""
    return 1 - math.comb(passed.count(False), k) / math.comb(len(passed), k)


def _majority(group: list[Sample], passed: list[bool]) -> float:
    """The chance that the commonest final answer passes, with ties broken at random. Cut-off answers do not vote."""
    answers = [sample.response.strip() if sample.final_answer is None else sample.final_answer for sample in group]
    ballots = [(answer, ok) for answer, ok, sample in zip(answers, passed, group, strict=True) if sample.finished]
    votes = Counter(answer for answer, _ in ballots if answer)
    return fmean(ok for answer, ok in ballots if votes[answer] == max(votes.values())) if votes else 0.0
