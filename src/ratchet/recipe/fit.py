"""Settings of different stages that must fit together."""

from ratchet.errors import InputError
from ratchet.recipe.sections import Recipe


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


def require_data_to_fit(recipe: Recipe) -> None:
    """Under `generate.by: data`. These would change what is trained on, so a notice is not enough."""
    select = recipe.select
    rules = {
        "generate.adaptive": (recipe.generate.adaptive, "nothing is sampled for training"),
        "select.refill": (select.refill, "each row is drawn once in a pass"),
        "select.accumulate": (select.accumulate, "train.epochs says how often a row is trained on"),
        "select.fixed": (select.fixed, "such rows belong in data.sources"),
        "select.method": (select.method == "conditional", "conditional would rewrite the rows' prompts"),
        "train.restart": (recipe.train.restart, "each checkpoint would know only its own iteration's rows"),
    }
    for key, (is_set, why) in rules.items():
        if is_set:
            raise InputError(f"Remove {key}. Under generate.by: data, {why}.")
    for source in recipe.data.sources:
        if source.growing:
            raise InputError(f"Under generate.by: data the source '{source.name}' cannot grow, since a pass must end.")


def require_episodes_to_fit(recipe: Recipe) -> None:
    generate = recipe.generate
    if recipe.select.method == "conditional" and generate.plays_episodes:
        raise InputError("select.method conditional rewrites a prompt's ids, so it takes no episodes. Choose another.")
    is_given = [reward.kind == "environment" for reward in (*recipe.score.rewards, *recipe.evaluation_rewards)]
    if generate.agent and (generate.tools or generate.environment):
        raise InputError("generate.agent runs its own tools. Remove generate.tools and generate.environment.")
    if any(is_given) and not (generate.environment or generate.agent):
        raise InputError("The reward {kind: environment} needs generate.environment or agent. Set one, or remove it.")
    if generate.by == "data" and any(is_given[: len(recipe.score.rewards)]):
        raise InputError("No environment plays the rows' own responses. Move {kind: environment} to evaluate.rewards.")
