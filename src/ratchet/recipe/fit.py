"""Settings of different stages that must fit together."""

from ratchet.errors import InputError
from ratchet.recipe.sections import Recipe

LOSS_FOR = {"best_of_n": "sft", "conditional": "sft", "pairs": "dpo", "groups": "grpo", "rloo": "grpo"}
"""The loss that trains on what each selector gives."""


def require_fit(recipe: Recipe) -> None:
    method, loss, sampling = recipe.select.method, recipe.train.trains_like, recipe.generate
    if LOSS_FOR[method] != loss:
        methods = " or ".join(each for each in LOSS_FOR if LOSS_FOR[each] == loss)
        raise InputError(
            f"select.method {method} does not fit train.loss {recipe.train.loss}. {method} needs the loss "
            f"{LOSS_FOR[method]}, and {recipe.train.loss} needs the method {methods}."
        )
    if loss != "sft" and (sampling.n < 2 or sampling.temperature == 0):
        raise InputError(
            f"select.method {method} compares different responses to one prompt. Set generate.n to 2 or more, and "
            "generate.temperature above 0."
        )
    if sampling.adaptive and recipe.score.normalize:
        raise InputError(
            "generate.adaptive decides from rewards as they come, and score.normalize needs them all. Remove one."
        )
    keeps_the_first = method == "conditional" or (method == "best_of_n" and recipe.select.min_reward is None)
    if sampling.adaptive and keeps_the_first:
        raise InputError(
            f"generate.adaptive stops once a response is kept, and select.method {method} would keep any. "
            f"Remove it{', or set select.min_reward' * (method == 'best_of_n')}."
        )
    if recipe.train.uses_sampler_logprobs and sampling.reshaped_by:
        raise InputError(
            f"The grpo loss divides by the sampler's probabilities, and with generate.{sampling.reshaped_by[0]} tokens "
            "are drawn with others than those recorded. Remove that setting, or accept the bias by setting "
            "train.grpo.importance_cap to null."
        )


def require_growth_to_fit(recipe: Recipe) -> None:
    sources = recipe.data.sources
    for source in (*recipe.evaluate.sources, *recipe.evaluate.test, *recipe.select.fixed):
        if source.growing:
            raise InputError(f"The source '{source.name}' cannot be growing. Only those of data.sources can.")
    if not recipe.evaluate.sources and all(source.growing for source in sources):
        raise InputError("The recipe needs evaluate.sources, because no prompts are held out of a growing source.")
    for source in sources:
        if source.growing and source.limit:
            raise InputError(f"The source '{source.name}' is growing, and so cannot have a limit.")
        if source.growing and len(sources) > 1 and not any(each.weight for each in sources):
            raise InputError(
                f"The source '{source.name}' is growing, so its size cannot be its share. Give it a weight."
            )
