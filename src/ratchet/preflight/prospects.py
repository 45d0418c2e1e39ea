"""Whether a few scored responses show anything to learn from."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal

from ratchet.preflight.rehearsal import Rehearsal
from ratchet.recipe import Recipe
from ratchet.recipe.rewards import RuleReward
from ratchet.records import Sample
from ratchet.roles.teaching import distils
from ratchet.score.stage import Failures

Verdict = Literal["learns", "cut_off", "unscored", "all_wrong", "all_right", "tied", "none_kept"]
Group = Literal["mixed", "all_right", "all_wrong", "tied", "unscored"]

_MANY_CUT_OFF = 0.25


def kinds_of_group(recipe: Recipe, tried: Rehearsal) -> Counter[Group]:
    return Counter(_kind(recipe, group) for group in tried.groups if recipe.score.rewards)


def verdict_on(recipe: Recipe, tried: Rehearsal) -> Verdict:
    groups, cut_off = kinds_of_group(recipe, tried), _share_cut_off(tried)
    if Failures().add(tried.samples).exceed(recipe.score.max_unscored):
        return "unscored"
    if recipe.generate.by == "data" or distils(recipe):
        return "learns"
    if not recipe.select.keep_cut_off and cut_off > (recipe.select.max_cut_off if groups["mixed"] else 0.5):
        return "cut_off"
    scored = groups.keys() - {"unscored"}
    if scored == {"all_wrong"}:
        return "all_wrong"
    if recipe.generate.by == "model" and scored == {"all_right"}:
        return "all_right"
    if recipe.generate.by == "model" and recipe.generate.n > 1 and not groups["mixed"]:
        return "tied"
    return "learns" if tried.kept else "none_kept"


def advice(recipe: Recipe, tried: Rehearsal) -> Iterator[str]:
    verdict, failures = verdict_on(recipe, tried), Failures().add(tried.samples)
    is_teachers = recipe.generate.by == "teacher" and recipe.teacher and recipe.teacher.max_new_tokens
    longer = f"Raise {'teacher' if is_teachers else 'generate'}.max_new_tokens, or ask for brevity in data.instruction."
    yield {
        "learns": "There is something to learn from.",
        "unscored": "Too many responses are unscored, and the run would fail.",
        "cut_off": f"Most responses are cut off, so there is little to learn from. {longer}",
        "all_wrong": "Every response is wrong, so these prompts teach nothing. If some above look right, change the "
        "reward or data.instruction. If not, raise generate.n, take a stronger model, or first train on the "
        "references with generate.by: data.",
        "all_right": "Every response is right, so there is little left to learn. Take harder prompts.",
        "tied": "Each prompt's responses all have the same reward, so none is better than another. Raise "
        "generate.temperature or generate.n.",
        "none_kept": "The selector keeps none of the responses. See select.min_reward and select.min_margin.",
    }[verdict]
    if failures.reasons:
        yield str(failures)
    if verdict != "cut_off" and (share := _share_cut_off(tried)) > _MANY_CUT_OFF:
        yield f"{share:.0%} of the responses are cut off. {longer}"


def _share_cut_off(tried: Rehearsal) -> float:
    return sum(not each.finished for each in tried.samples) / len(tried.samples)


def _kind(recipe: Recipe, group: Sequence[Sample]) -> Group:
    rewards = {each.reward for each in group if each.reward is not None}
    if len(rewards) != 1:
        return "mixed" if rewards else "unscored"
    if not any(isinstance(each, RuleReward) for each in recipe.score.rewards):
        return "tied"
    return "all_right" if rewards.pop() >= recipe.evaluate.pass_reward else "all_wrong"
