"""Whether a recipe's teacher can do the job that it is given."""

from collections.abc import Iterator
from itertools import count, islice

from ratchet.blend.mix import draw
from ratchet.errors import InputError
from ratchet.generate.teacher import questions, teachers_sampling
from ratchet.preflight.inputs import Inputs
from ratchet.preflight.preview import previewed
from ratchet.recipe import Recipe
from ratchet.recipe.base import is_code
from ratchet.roles.teaching import distils
from ratchet.runtime.workers import Workers
from ratchet.select.distilled import adds_rewards
from ratchet.train.losses import needs_of

_PROMPTS_TRIED = 100


def require_teacher_to_fit(recipe: Recipe) -> None:
    """By the settings alone."""
    loss, by, needs = recipe.train.loss, recipe.generate.by, needs_of(recipe.train)
    if (by == "teacher" or needs.needs_teacher) and not recipe.teacher:
        user = "generate.by: teacher" if by == "teacher" else f"train.loss {loss}"
        raise InputError(f"{user} needs a teacher. Add one to the recipe, as in teacher: {{model: NAME}}.")
    if by != "model" and needs.needs_teacher:
        raise InputError(f"train.loss {loss} has the teacher judge the student's own responses. Remove generate.by.")
    if by == "teacher":
        _require_fit_to_write(recipe)
    elif needs.needs_teacher:
        _require_fit_to_distil(recipe)
    elif by == "model" and not recipe.score.rewards:
        raise InputError(f"The recipe needs score.rewards, since train.loss {loss} does not learn from the teacher.")


def _require_fit_to_write(recipe: Recipe) -> None:
    loss, needs = recipe.train.loss, needs_of(recipe.train)
    if needs.needs_sampler_logprobs or (needs.trains_on == "advantages" and not is_code(loss)):
        raise InputError(
            f"train.loss {loss} is only right for responses that the student has sampled, and under generate.by: "
            "teacher it samples none. Choose sft or dpo, and put this loss in a later phase."
        )
    if recipe.generate.prompt_suffix:
        raise InputError("Remove generate.prompt_suffix. The teacher's responses would not go on from it.")
    if recipe.generate.plays_episodes:
        raise InputError(
            "Under generate.by: teacher the teacher writes one reply, and plays no episodes. Remove the tools, "
            "environment or agent from generate, or learn from the teacher in episodes with train.loss: distill."
        )


def _require_fit_to_distil(recipe: Recipe) -> None:
    loss, select, generate = recipe.train.loss, recipe.select, recipe.generate
    rules = {
        "generate.adaptive": (generate.adaptive, "every response is trained on"),
        "select.refill": (select.refill, "every group is trained on"),
        "select.accumulate": (select.accumulate, "the responses must be the present weights' own"),
        "select.fixed": (select.fixed, "the responses must be the present weights' own"),
    }
    for key, (is_set, why) in rules.items():
        if is_set:
            raise InputError(f"Remove {key}. With train.loss {loss}, {why}.")
    trains_on = needs_of(recipe.train).trains_on
    if trains_on == "pairs" or (adds_rewards(select) and trains_on != "advantages"):
        raise InputError(
            f"train.loss {loss} needs the teacher, and so takes every response: with no select.method, or with one "
            "that gives advantages."
        )
    if adds_rewards(select) and not recipe.score.rewards:
        raise InputError(f"select.method {select.method} needs score.rewards. Add them, or remove the method.")
    if generate.temperature == 0:
        raise InputError(f"train.loss {loss} learns from samples. Set generate.temperature above 0; 1 is usual.")
    if not recipe.evaluation_rewards and (recipe.evaluation_sampling.temperature == 0 or generate.reshaped_by):
        setting = f"generate.{generate.reshaped_by[0]}" if generate.reshaped_by else "evaluate.temperature"
        raise InputError(
            "With no rewards the gate estimates the student's divergence from the teacher, which takes plain samples. "
            f"Remove {setting}, or give evaluate.rewards."
        )


def check_teacher(recipe: Recipe, inputs: Inputs, workers: Workers) -> None:
    """Starts its worker, or tries its endpoint. No weights are loaded."""
    if distils(recipe):
        for pool in (pool for _, pool in inputs.pools() if any(each.images for each in previewed(pool.prompts))):
            raise InputError(
                f"'{pool.source.name}' has images, which train.loss {recipe.train.loss} cannot show the teacher. Let "
                "the teacher write the responses, with generate.by: teacher."
            )
        workers.pool.teacher_scorer.remote.check()
    elif recipe.generate.by == "teacher":
        firsts = (previewed(islice(pool.prompts, _PROMPTS_TRIED)) for pool in inputs.training)
        workers.teacher.check([questions(draw(first, 0, count()), range(1), recipe, "") for first in firsts])


def teacher_doubts(recipe: Recipe) -> Iterator[str]:
    if not recipe.teacher or recipe.generate.by != "teacher":
        return
    sampling = teachers_sampling(recipe)
    if recipe.teacher.is_remote:
        for name in (name for name in sampling.reshaped_by if name not in ("top_p", *recipe.teacher.extra_body)):
            yield f"generate.{name} is not sent to the teacher. If its endpoint takes it, put it in teacher.extra_body."
    if recipe.generate.truncate_prompts:
        yield "generate.truncate_prompts applies only to evaluation. The teacher gets no prompt that is too long."
