"""The recipe block."""

from collections.abc import Sequence

from prefect.blocks.core import Block
from pydantic import Field

from ratchet.blocks.loading import load_block
from ratchet.preflight.fit import load_recipe
from ratchet.recipe import Recipe
from ratchet.urls import BLOCK


class StoredRecipe(Block):
    """A Ratchet recipe. Give `block:NAME` wherever a recipe is asked for; NAME is then the run's default name."""

    _block_type_name = "Ratchet Recipe"
    _block_type_slug = "ratchet-recipe"

    text: str = Field(
        title="Recipe",
        description="Its YAML. Name files by URL or by their absolute path on the worker, and put no secret in it.",
        json_schema_extra={"format": "textarea"},
    )


def resolve_recipe(given: str, overrides: Sequence[str] = ()) -> Recipe:
    """As `load_recipe`, but it also takes `block:NAME`."""
    if not given.startswith(BLOCK):
        return load_recipe(given, overrides)
    name = given.removeprefix(BLOCK).strip()
    return load_recipe(f"{load_block(StoredRecipe, name).text}\n", overrides, name=name)
