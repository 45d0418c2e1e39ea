"""`ratchet blend`."""

import logging
from collections import Counter
from collections.abc import Iterable
from itertools import chain, islice
from pathlib import Path

from ratchet.blend.mix import Mix
from ratchet.blend.pool import read_pools
from ratchet.files.write import Output
from ratchet.offline.result import Result, prompt_columns
from ratchet.recipe import Recipe
from ratchet.records import Prompt

log = logging.getLogger(__name__)


def blend_files(recipe: Recipe, path: Path) -> Result:
    """Every row once and in order, unless weights or a number of prompts ask for a mix."""
    output = Output(path, recipe.data.sources)
    pools = read_pools(recipe.data)
    for warning in (each for pool in pools for each in pool.doubts):
        log.warning("%s", warning)
    prompts: Iterable[Prompt] = chain.from_iterable(pool.prompts for pool in pools)
    sized = "prompts_per_iteration" in recipe.data.model_fields_set
    if sized or any(source.weight for source in recipe.data.sources):
        size = recipe.data.prompts_per_iteration if sized else sum(len(pool.prompts) for pool in pools)
        prompts = islice(Mix(pools, recipe.seed), size)
    dropped = sum((pool.dropped for pool in pools), Counter[str]())
    return Result(output.write(output.merge(prompt.row, prompt_columns(prompt)) for prompt in prompts), dropped)
