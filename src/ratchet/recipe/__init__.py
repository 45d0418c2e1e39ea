"""The typed recipe: its settings, and how it is loaded and overridden."""

from ratchet.recipe.load import load_recipe, load_settings
from ratchet.recipe.sections import Recipe

__all__ = ["Recipe", "load_recipe", "load_settings"]
