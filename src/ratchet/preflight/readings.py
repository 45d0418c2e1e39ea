"""A run reads each source as it did when it began: by the same rules, and at the same commit of a hub dataset."""

from contextlib import suppress

from ratchet.blend.pool import Pool
from ratchet.blend.readings import first_difference, point_out
from ratchet.errors import InputError
from ratchet.files.folders import list_files
from ratchet.files.hub import cached_commits, is_on_the_hub, pinned
from ratchet.files.read import quietly
from ratchet.history.state import State
from ratchet.recipe import Recipe
from ratchet.recipe.sources import RULES, Source
from ratchet.store.entries import Fingerprint


def sources_at(key: str, recipe: Recipe, past: State) -> list[Source]:
    """The recipe's list of sources under this key."""
    section, name = key.split(".")
    sources: list[Source] = getattr(getattr(recipe, section), name)
    if not past.opened:
        return list(map(pinned, sources))
    before: list[Source] = getattr(getattr(Recipe.model_validate(past.opened.recipe), section), name)
    known = {each.name: (each, past.opened.fingerprints[f"{key}.{index}"]) for index, each in enumerate(before)}
    return [_as_begun(each, *known[each.name], past) if each.name in known else pinned(each) for each in sources]


def _as_begun(source: Source, before: Source, known: Fingerprint, past: State) -> Source:
    """Earlier rules stay in force only while they make a difference, and only for the data that they were used on."""
    rules = known.rules if known.read_as is not None else 0
    source = source.read_by(rules if source.growing or dict(source.columns) == dict(before.columns) else RULES)
    if (source.path, source.revision) != (before.path, before.revision) or not is_on_the_hub(source):
        source = pinned(source)
    else:
        source = source.at(known.commit) if known.commit else _at_the_commit_with_its_rows(source, known)
    if source.columns.rules == RULES:
        return source
    files = _joined_files(source, past) if source.growing else [source]
    place = next(filter(None, map(first_difference, files)), None)
    matters = place or (files and not rules)  # rules 0 also hash some rows in another way
    if not (matters and (source.growing or _has_its_rows(source, before, known))):
        return source.read_by(RULES)
    if place:
        point_out(source, place)
    return source


def _joined_files(source: Source, past: State) -> list[Source]:
    paths = list_files(source.path)
    joined = [paths[part.file] for part in past.parts(source.name) if part.file in paths]
    return [source.model_copy(update={"path": path}) for path in joined]


def _at_the_commit_with_its_rows(source: Source, known: Fingerprint) -> Source:
    """For a run that recorded no commit."""
    now = pinned(source)
    copies = [now, *(source.at(commit) for commit in cached_commits(source) if commit != now.revision)]
    return next((each for each in copies if _has_its_rows(each, source, known)), now)


def _has_its_rows(source: Source, before: Source, known: Fingerprint) -> bool:
    """A rerun may choose among the rows in another way, which does not make them other data."""
    with quietly(), suppress(InputError):
        as_before = source.model_copy(update={name: getattr(before, name) for name in ("limit", "where")})
        return Pool(as_before, None).digest == known.digest
    return False
