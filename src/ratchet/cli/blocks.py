"""Prefect blocks for the commands that run no flow."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ratchet.recipe import Recipe


def with_endpoint(recipe: "Recipe") -> "Recipe":
    """The recipe with its endpoint blocks filled in. Prefect is imported only if it names one."""
    if not any(name == "block" and getattr(section, name) for _, section, name, _ in recipe.walk()):
        return recipe
    from ratchet.blocks.endpoint import attach_endpoint

    return attach_endpoint(recipe)
