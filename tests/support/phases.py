"""Recipes with phases."""

import yaml

from ratchet import open_run


def with_phases(recipe, *phases, **keys):
    """Writes `job.yaml` beside a recipe: the same, with these phases and top-level keys."""
    path = recipe.with_name("job.yaml")
    path.write_text(yaml.safe_dump(yaml.safe_load(recipe.read_text()) | keys | {"phases": list(phases)}))
    return path


def hashes(job, store=None):
    """Of every checkpoint, by phase."""
    phases = open_run(job, store).status()["phases"]
    return {each["phase"]: [iteration["weights"] for iteration in each.get("iterations", ())] for each in phases}
