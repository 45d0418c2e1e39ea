"""From a path, URL or shipped name to a validated recipe."""

import os
import re
from collections.abc import Sequence
from copy import deepcopy
from importlib.resources import files
from pathlib import Path, PurePosixPath
from typing import Any

import fsspec
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from ratchet.errors import InputError, first_line, suggest
from ratchet.recipe.base import LOCATION, NEEDED_BY_LOOP, OR_BUILT_IN, file_of, is_code
from ratchet.recipe.fit import require_growth_to_fit
from ratchet.recipe.phases import in_phase, inherited, merged, require_phases, restated
from ratchet.recipe.references import namings
from ratchet.recipe.rewards import JsonReward
from ratchet.recipe.sections import Recipe
from ratchet.recipe.text import LONGEST, apply_override, key_steps, parse_yaml
from ratchet.urls import is_url, refuse_credentials

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_FILE_ENDING = re.compile(r"\.(jsonl?|ndjson|parquet|[ct]sv|txt|xlsx?|arrow|gz|bz2|xz|zst|zip|py)$", re.IGNORECASE)


def load_recipe(recipe: str | os.PathLike[str], overrides: Sequence[str] = (), *, name: str | None = None) -> Recipe:
    """All of `ratchet.load_recipe` but the fit of selector and loss, which their classes decide."""
    given = os.fspath(recipe)
    if "\n" in given:
        text, origin, folder, stem = given, "The recipe", str(Path.cwd()), "run"
    else:
        origin = _locate(given)
        text, folder, stem = _read(origin), origin.rpartition("/")[0], PurePosixPath(origin).stem
    settings = parse_yaml(text, origin)
    if not isinstance(settings, dict):
        raise InputError(f"{origin} is not a recipe: it should hold keys such as 'model' and 'data'.")
    loaded = _for_the_loop(load_settings(settings, overrides, folder))
    loaded.name = loaded.name or name or stem
    return loaded


def stored_recipe(settings: dict[str, Any], overrides: Sequence[str]) -> Recipe:
    """A recipe as a journal holds it, with changes."""
    settings = deepcopy(settings)
    if not settings.get("phases") and settings.get("generate", {}).get("by") == "data":
        settings.pop("iterations", None)  # they follow from the passes
    return _for_the_loop(load_settings(settings, overrides))


def load_settings(settings: dict[str, Any], overrides: Sequence[str], folder: str | None = None) -> Recipe:
    """Validate settings that may lack what only the loop needs, and make their paths absolute."""
    for override in overrides:
        apply_override(settings, override)
    typed = [".".join(key_steps(override)) + "." for override in overrides]
    recipe = _validated({key: value for key, value in settings.items() if key != "phases"}, typed, folder)
    for index, phase in enumerate(require_phases(settings.get("phases") or [])):
        prefixes = f"phases.{phase['name']}.", f"phases.{index}."
        own = [key.removeprefix(each) for key in typed for each in prefixes if key.startswith(each)]
        with in_phase(phase["name"]):
            valid = _validated(merged(inherited(recipe), phase), [""] if "phases." in typed else own, folder)
        recipe.phases = [*recipe.phases, restated(phase, inherited(valid))]
    return recipe


def _validated(settings: dict[str, Any], typed: Sequence[str], folder: str | None) -> Recipe:
    """The paths under the keys that were `typed` are first looked for in the current folder."""
    try:
        recipe = Recipe.model_validate(settings)
    except ValidationError as error:
        raise InputError("\n".join(_explain(problem) for problem in error.errors())) from None
    here = str(Path.cwd())
    named = {naming.key for naming in namings(recipe)}
    for key, section, setting, declared in recipe.walk():
        value = getattr(section, setting)
        if key in named:
            continue
        if LOCATION in declared.metadata and value and (OR_BUILT_IN not in declared.metadata or is_code(value)):
            path = file_of(value)
            typed_here = f"{key}.".startswith(tuple(typed)) and Path(path).exists()
            base = here if folder is None or typed_here else folder
            setattr(section, setting, _anchor(path, base) + value.removeprefix(path))
        if isinstance(section, JsonReward) and setting == "schema" and isinstance(value, str):
            from ratchet.recipe.schemas import read_schema  # jsonschema is slow to import

            # As a setting, the content is compared on a resume, and reaches every worker.
            typed_here = f"{key}.".startswith(tuple(typed)) and Path(value).exists()
            path = value if is_url(value) or value.startswith(("/", "~")) else f"./{value}"
            section.schema = read_schema(_anchor(path, here if folder is None or typed_here else folder))
    return recipe


def _for_the_loop(recipe: Recipe) -> Recipe:
    if recipe.phases:  # it is each of those that must be whole
        return recipe
    for key, section, setting, declared in recipe.walk():
        may_distil = recipe.train.loss == "distill" or (recipe.teacher and is_code(recipe.train.loss))
        by = recipe.generate.by
        is_optional = key == "score.rewards" and (by == "data" or (by == "model" and may_distil))
        if NEEDED_BY_LOOP in declared.metadata and not (is_optional or getattr(section, setting)):
            raise InputError(f"The recipe needs {key}. {declared.description}")
    if recipe.generate.adaptive and recipe.score.normalize:
        raise InputError(
            "generate.adaptive decides from rewards as they come, and score.normalize needs them all. Remove one."
        )
    require_growth_to_fit(recipe)
    return recipe


def _locate(given: str) -> str:
    refuse_credentials(given)
    if is_url(given):
        return given
    if (path := Path(given).expanduser()).is_file():
        return str(path.absolute())
    shipped = {path.stem: path for path in Path(str(files("ratchet") / "recipes")).glob("*.yaml")}
    if given not in shipped:
        raise InputError(f"There is no recipe file '{given}', and no shipped one. {suggest(given, sorted(shipped))}")
    return str(shipped[given].resolve())


def _read(location: str) -> str:
    try:
        with fsspec.open(location, "rt", encoding="utf-8-sig", expand=False) as file:
            return file.read(LONGEST + 1)
    except UnicodeDecodeError:
        raise InputError(f"{location} is not UTF-8 text. Save it as UTF-8.") from None
    except Exception as error:  # each kind of URL has errors of its own
        raise InputError(f"Cannot read the recipe {location}: {type(error).__name__}: {first_line(error)}.") from None


def _anchor(path: str, folder: str) -> str:
    """An absolute path or URL, or else a hub name left as it is."""
    refuse_credentials(path)
    if is_url(path):
        return path
    if path.startswith(("/", "~")):
        return os.path.normpath(Path(path).expanduser())
    if _HUB_NAME.fullmatch(path) and not _FILE_ENDING.search(path) and not Path(folder, path).exists():
        return path
    return f"{folder}/{path.removeprefix('./')}" if is_url(folder) else os.path.normpath(Path(folder, path))


def _explain(problem: ErrorDetails) -> str:
    steps = [str(step) for step in problem["loc"]]
    if "rewards" in steps[:-2]:  # pydantic puts the reward's kind after its index
        del steps[steps.index("rewards") + 2]
    key, context = ".".join(steps), problem.get("ctx", {})
    match problem["type"]:
        case "unknown_key":
            return f"'{'.'.join([*steps, context['key']])}' {problem['msg']}"
        case "missing":
            return f"{key} is required."
        case "value_error":
            return f"{key}: {context['error']}."
        case "union_tag_invalid":
            kinds = re.findall(r"'(\w+)'", context["expected_tags"])
            return f"{key}.kind cannot be '{context['tag']}'. {suggest(context['tag'], kinds)}"
        case "union_tag_not_found" | "model_attributes_type":
            return f"{key} needs a kind, as in {{kind: math}}."
        case "model_type":
            return f"{key} should hold keys and values, not {problem['input']!r}."
        case _:
            return f"{key} cannot be {problem['input']!r}. {problem['msg']}."
