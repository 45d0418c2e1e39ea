"""Finds what would fail later. `ratchet check` shows the result, and every run starts with it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from ratchet.blend.overlap import Overlap
from ratchet.blend.pool import Pool
from ratchet.errors import InputError, suggest
from ratchet.files.columns import identity
from ratchet.history.measure import samples_held_out
from ratchet.preflight.answers import check_references
from ratchet.preflight.episodes import Trial, episode_warnings, try_episode
from ratchet.preflight.inputs import Inputs
from ratchet.preflight.overlap import find_overlap, overlap_warnings
from ratchet.preflight.preview import first_responses, previewed
from ratchet.preflight.teacher import check_teacher, teacher_doubts
from ratchet.preflight.tests import check_tests
from ratchet.preflight.trial import try_functions
from ratchet.preflight.unused import unused_settings
from ratchet.progress import tally
from ratchet.recipe import Recipe
from ratchet.recipe.base import is_code
from ratchet.recipe.evaluate import HELD_OUT
from ratchet.recipe.generate import Sampling
from ratchet.recipe.rewards import AnyReward, RuleReward, reward_range
from ratchet.recipe.trackers import require_trackers
from ratchet.records import Preview
from ratchet.roles.teaching import distils
from ratchet.runtime.gpus import GpuAssignment
from ratchet.runtime.workers import Workers
from ratchet.urls import is_stand_in

FEW_PROMPTS = 30
"""Below this, the gate's normal interval is not to be trusted, and one prompt moves the mean by over 3 points."""


@dataclass
class Findings:
    overlap: Overlap
    previews: dict[str, Preview] = field(default_factory=dict)
    """Of each source's first prompts, by its key in the recipe."""
    warnings: list[str] = field(default_factory=list)
    may_fail: bool = False
    """Whether one of the warnings is of something that can keep the run from training."""


def check(
    recipe: Recipe, inputs: Inputs, workers: Workers, weights: bool, calls_functions: bool = False, teacher: bool = True
) -> Findings:
    """Raises `InputError` for what cannot work, and warns of what may be a mistake.

    With `calls_functions`, as under `ratchet check`, it also calls each of the user's functions once. A run that has
    work stored leaves the `teacher` alone, since it may never need it again.
    """
    require_trackers(recipe.trackers)
    findings = Findings(find_overlap(inputs))
    names = sorted({pool.source.name for _, pool in inputs.pools()})
    rewards = [*recipe.score.rewards, *recipe.evaluation_rewards]
    for reward in rewards:
        for name in set(reward.sources or ()) - set(names):
            raise InputError(
                f"The reward '{reward.name}' names '{name}', which is not one of the sources. {suggest(name, names)}"
            )
    guardable = [pool.source.name for pool in inputs.held_out["eval"]]
    for name in {guard.source for guard in recipe.evaluate.guards} - set(guardable):
        raise InputError(f"A guard names '{name}', which is not one of the gate's sources. {suggest(name, guardable)}")
    for key, pool in inputs.pools():
        if own := recipe.score.rewards if _trains(key) else recipe.evaluation_rewards * (inputs.measure == "reward"):
            findings.warnings += check_rewards(pool, own)

    workers.prepare([each for each in rewards if each.kind != "model" or not is_stand_in(each.local_model)], weights)
    findings.warnings += lag_warnings(recipe, workers.gpus)
    plays = recipe.generate.plays_episodes and samples_held_out(recipe)
    findings.warnings += episode_warnings(recipe, inputs, workers) if plays else ()
    if teacher:
        check_teacher(recipe, inputs, workers)
    for key, pool in inputs.pools():
        sampling = recipe.generate if _trains(key) else recipe.evaluation_sampling
        if recipe.generate.by == "data" and (_trains(key) or inputs.measure != "reward"):
            preview = workers.pool.trainer.remote.survey(first := first_responses(pool))
            if recipe.turns == "last" and any(each.turns > 1 for each in first):
                findings.warnings.append(f"train.turns is ignored for '{pool.source.name}': episodes are learnt whole.")
            findings.warnings += [] if key.startswith(HELD_OUT) else _left_out(pool)
            _require_token_counts(pool, recipe.score.rewards)
        else:
            preview = workers.pool.sampler.remote.preview(previewed(pool.prompts), sampling)
        findings.previews[key] = preview
        findings.warnings += preview.warnings
        if preview.skipped:
            findings.warnings.append(
                f"{preview.skipped:,} of the first {preview.prompts:,} prompts of '{pool.source.name}' are too long "
                "(images count), have a damaged image or do not fit the chat template, and will be skipped."
            )
        if key.startswith(HELD_OUT):
            if "hold_out" not in recipe.evaluate.model_fields_set:
                findings.warnings.append(
                    f"There are no evaluate.sources, so {len(pool.prompts):,} of the prompts of '{pool.source.name}' "
                    "are held out for the gate, and never trained on. evaluate.hold_out sets the share."
                )
            continue
        findings.warnings += pool.doubts

    taken = Counter({pool.source.name: len(pool.prompts) for key, pool in inputs.pools() if key.startswith(HELD_OUT)})
    for pool in (*inputs.training, *inputs.fixed):
        announced = taken[pool.source.name] if pool in inputs.training else 0
        if (held_out := pool.dropped["in_evaluation"]) > announced:
            findings.warnings.append(
                f"{held_out:,} of the prompts of '{pool.source.name}' are also evaluation prompts, and are "
                "left out of training."
            )
    for pool in inputs.fixed:
        findings.warnings += [*pool.doubts, *_left_out(pool)]
        findings.warnings += workers.pool.sampler.remote.preview(
            previewed(pool.prompts), Sampling(max_new_tokens=1)
        ).warnings
    if is_code(recipe.select.method):
        workers.pool.select([])  # it may not import where it is to run
    if recipe.select.refill and recipe.select.refill.order:
        workers.pool.order.remote.priorities([], 0)
    findings.warnings += overlap_warnings(findings.overlap, inputs.measure)
    findings.warnings += [
        *_about_the_gate(recipe, inputs),
        *_doubts(recipe),
        *teacher_doubts(recipe),
        *unused_settings(recipe),
    ]
    findings.warnings += idle_rewards(recipe.score.rewards, _sources_scored(recipe, inputs, "score"))
    findings.warnings += idle_rewards(recipe.evaluate.rewards or [], _sources_scored(recipe, inputs, "evaluate"))
    trial = try_episode(recipe, inputs, workers) if plays and calls_functions else Trial()
    findings.warnings += trial.warnings
    threats = [*_out_of_reach(recipe), *trial.threats]
    threats += try_functions(recipe, inputs, workers, trial.sample) if calls_functions else ()
    findings.warnings, findings.may_fail = list(dict.fromkeys(findings.warnings + threats)), bool(threats)
    return findings


def _require_token_counts(pool: Pool, rewards: list[AnyReward]) -> None:
    for reward in rewards:
        if reward.kind == "length" and reward.applies_to(pool.source.name) and "num_tokens" not in pool.prompts[0].row:
            raise InputError(
                f"The reward '{reward.name}' counts tokens, and {pool.source.path} has no 'num_tokens' column. Add "
                "one, or use that reward only in evaluate.rewards."
            )


def _left_out(pool: Pool) -> list[str]:
    useless = pool.dropped - Counter(in_evaluation=pool.dropped["in_evaluation"])
    return [f"Rows of '{pool.source.name}' are left out: {tally(useless)}."] if useless else []


def _about_the_gate(recipe: Recipe, inputs: Inputs) -> Iterator[str]:
    different = {identity(prompt) for pool in inputs.held_out["eval"] for prompt in pool.prompts}
    repeats = sum(len(pool.prompts) for pool in inputs.held_out["eval"]) - len(different)
    if recipe.evaluate.gate == "proven" and repeats:
        yield (
            f"{repeats:,} of the gate's prompts repeat an earlier one. The test counts each as new evidence, so "
            "evaluate.risk no longer holds. Remove them"
            + (", and set evaluate.n for several responses to a prompt." if inputs.measure == "reward" else ".")
        )
    if len(different) < FEW_PROMPTS:
        harm = "make a worse model the best" if recipe.evaluate.gate != "proven" else "hide all but the largest gains"
        yield (
            f"The gate decides on only {len(different)} {'prompt' if len(different) == 1 else 'prompts'}. Chance can "
            f"then {harm}. Give it at least {FEW_PROMPTS}, and some hundreds if you can."
        )


def _out_of_reach(recipe: Recipe) -> Iterator[str]:
    """Thresholds that no answer can pass, where the rewards have known bounds."""
    if recipe.score.normalize or not recipe.score.rewards or not (bounds := reward_range(recipe.score.rewards)):
        return
    select, (lowest, highest) = recipe.select, bounds
    has_floor = select.method in ("best_of_n", "pairs") or recipe.generate.by == "data"
    if has_floor and select.min_reward is not None and select.min_reward > highest:
        yield f"select.min_reward is above the highest possible reward, {highest:g}, so no response will be kept."
    if select.method == "pairs" and select.min_margin > highest - lowest:
        yield f"select.min_margin is above the widest possible gap, {highest - lowest:g}, so no response will be kept."


def _sources_scored(recipe: Recipe, inputs: Inputs, section: str) -> list[str]:
    """The sources that a section's rewards are used on."""
    held_out = "evaluate" if recipe.evaluate.rewards else "score"
    return [pool.source.name for key, pool in inputs.pools() if section == ("score" if _trains(key) else held_out)]


def idle_rewards(rewards: list[AnyReward], sources: list[str]) -> list[str]:
    return [
        f"The reward '{reward.name}' applies to none of the sources that it could score: {', '.join(sources)}."
        for reward in rewards
        if not any(map(reward.applies_to, sources))
    ]


def _doubts(recipe: Recipe) -> Iterator[str]:
    select, rewards = recipe.select, recipe.score.rewards
    if recipe.generate.by == "data":
        if rewards and select.min_reward is None and not select.min_margin:
            yield "The rows are scored, but none is dropped for it. Set select.min_reward, or use evaluate.rewards."
        return
    right_or_wrong = all(isinstance(reward, RuleReward) for reward in rewards)
    if select.method == "best_of_n" and select.min_reward is None and right_or_wrong and not distils(recipe):
        yield "With no select.min_reward, a wrong response is kept where a prompt has no right one."
    own = recipe.teacher if recipe.generate.by == "teacher" and recipe.teacher else None
    section, author = ("teacher", own) if own and own.temperature is not None else ("generate", recipe.generate)
    if author.temperature == 0 and recipe.generate.n > 1:
        yield f"{section}.temperature is 0, so the n responses to a prompt will all be the same."
    if recipe.score.normalize and select.min_reward is not None:
        yield "With score.normalize, select.min_reward counts in standard deviations above the mean."
    has_no_scale = any(reward.kind == "model" for reward in rewards) and not recipe.score.normalize
    if select.method == "conditional" and has_no_scale and "target_reward" not in select.model_fields_set:
        yield "A reward of 1 may not be high for this reward model. Set select.target_reward, or score.normalize."


def _trains(key: str) -> bool:
    return key.startswith("data.")


def lag_warnings(recipe: Recipe, gpus: GpuAssignment) -> list[str]:
    return [
        f"generate.ahead makes nothing faster here, because the trainer takes turns on a GPU with the {other}. The "
        f"weights still lag. Give each its own with gpus.trainer and gpus.{other}, or remove the setting."
        for other in gpus.sharing_with("trainer")[:1]
        if recipe.generate.lag
    ]


def check_rewards(pool: Pool, rewards: list[AnyReward]) -> list[str]:
    name = pool.source.name
    applying = [reward for reward in rewards if reward.applies_to(name)]
    if not applying:
        raise InputError(f"No reward applies to the source '{name}'. Add it to a reward's sources.")
    warnings = [each for reward in applying for each in check_tests(reward, pool.prompts, f"'{name}'")]
    warnings += [each for reward in applying for each in check_references(reward, pool.prompts, f"'{name}'")]
    needy = next((reward for reward in applying if reward.needs_answer), None)
    if needy and not pool.answered:
        raise InputError(
            f"The reward '{needy.name}' needs reference answers, and {pool.source.path} has none. Its columns: "
            f"{', '.join(pool.prompts[0].row)}. Name the right one in the source's columns.answer."
        )
    if needy and (lacking := len(pool.prompts) - pool.answered):
        warnings.append(
            f"{lacking:,} of the prompts of '{name}' have no reference answer, so their responses will be unscored."
        )
    return warnings
