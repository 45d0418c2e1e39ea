"""`run:NAME` and `run:NAME@ITERATION`, by which a recipe names another run's model or its kept examples."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from ratchet.errors import InputError
from ratchet.recipe.base import LOCATION, Section
from ratchet.recipe.sections import Recipe
from ratchet.recipe.sources import Source
from ratchet.urls import RUN

Use = Literal["model", "examples"]


class Naming(NamedTuple):
    """A setting that names a run."""

    key: str
    section: Section
    setting: str
    location: str
    run: str
    iteration: int | None

    @property
    def use(self) -> Use:
        return "examples" if isinstance(self.section, Source) else "model"

    def replace(self, location: str) -> None:
        setattr(self.section, self.setting, location)

    def moved_to(self, run: str) -> str:
        return f"{RUN}{run}" + ("" if self.iteration is None else f"@{self.iteration}")


def namings(recipe: Recipe) -> Iterator[Naming]:
    """Refuses one that is misspelt, or that stands where no run can."""
    for key, section, setting, declared in recipe.walk():
        if not (LOCATION in declared.metadata and (location := getattr(section, setting) or "").startswith(RUN)):
            continue
        if setting not in ("model", "path"):
            raise InputError(f"{key} cannot be {location}. Only a model or a source can be another run's.")
        if not (match := re.fullmatch(rf"{RUN}(\w[\w.+=-]*)(?:@([0-9]{{1,9}}))?", location)):
            raise InputError(f"{key} cannot be '{location}'. Write run:NAME, or run:NAME@ITERATION.")
        if isinstance(section, Source) and section.growing:
            raise InputError(f"The source {location} cannot be growing: it is resolved once, when the run starts.")
        yield Naming(key, section, setting, location, match[1], int(match[2]) if match[2] else None)
