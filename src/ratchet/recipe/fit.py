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
