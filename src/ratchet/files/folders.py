"""Which files a folder, a pattern or an archive stands for."""

import json
import logging
import re
from collections import Counter
from collections.abc import Iterable
from glob import has_magic
from pathlib import PurePosixPath
from typing import Any

import fsspec

from ratchet.errors import InputError, first_line
from ratchet.files import legacy
from ratchet.files.formats import TABLES, endings
from ratchet.recipe.sources import Source
from ratchet.urls import is_url, storage_options

log = logging.getLogger(__name__)

_HIDDEN = re.compile(r"(^|/)[._]")  # as tools name the files that they are still writing
_ABOUT_THE_DATA = re.compile(r"(^|/)(dataset_(infos?|dict)\.json|(readme|licen[cs]e|requirements)\b[^/]*\.txt)$", re.I)
_UNREAD = (".txt", ".zip", ".xlsx", ".xls", ".ods")
_SPLITS = {"train": "train|training", "validation": "validation|valid|val|dev|eval", "test": "test|testing"}
_SEEKING = (".parquet", ".arrow", ".feather", ".zip")
_SHARD = re.compile(r"([^/]+)-\d{5}-of-\d{5}")


def open_location(location: str) -> tuple[Any, str]:
    """Its filesystem, and its name there."""
    if not is_url(location):
        return fsspec.filesystem("file"), location
    if location.startswith(("http://", "https://")):  # streamed where it can be, since not every server gives ranges
        return fsspec.url_to_fs(location, **({} if endings(location)[0] in _SEEKING else {"block_size": 0}))
    return fsspec.url_to_fs(location, use_listings_cache=False, **storage_options(location))


def list_files(path: str, kinds: Iterable[str] = TABLES) -> dict[str, str]:
    """The data files that match a pattern or lie in a folder, by their name within it, in order."""
    try:
        filesystem, pattern = open_location(path)
        root = pattern if filesystem.isdir(pattern) else re.sub(r"/[^/]*[*?[].*", "", pattern)
        found = filesystem.find(root) if root == pattern else filesystem.glob(pattern)
    except Exception as error:  # each kind of URL has errors of its own
        raise InputError(f"Cannot list {path}: {first_line(error)}.") from error
    names = {name.removeprefix(root).lstrip("/"): name for name in sorted(found) if name != root}
    locate = filesystem.unstrip_protocol if is_url(path) else str
    return {
        name: locate(whole) for name, whole in names.items() if endings(name)[0] in kinds and not _HIDDEN.search(name)
    }


def files_of(source: Source) -> list[str]:
    path = source.path.rstrip("/")
    if path.startswith(("http://", "https://")) or "::" in path:
        return [path]
    filesystem, name = open_location(path)
    if filesystem.isfile(name):
        return [path]
    if not filesystem.isdir(name):
        if not has_magic(path):
            raise InputError(f"{path} does not exist. Correct the {'URL' if is_url(path) else 'path'}.")
        if not (matches := list_files(path, (*TABLES, ".txt", ".zip"))):
            raise InputError(f"No data file matches {path}. Correct the pattern.")
        return list(matches.values())
    for inner in filter(None, [source.data_dir, source.config]):
        path, name = f"{path}/{inner.strip('/')}", f"{name}/{inner.strip('/')}"
        if not filesystem.isdir(name):
            raise InputError(f"{path} is not a folder. Correct the source's data_dir or config.")
    if filesystem.isfile(f"{name}/dataset_dict.json"):
        splits = json.loads(filesystem.cat_file(f"{name}/dataset_dict.json"))["splits"]
        if source.split not in splits:
            raise _no_split(path, source.split, splits)
        path, name = f"{path}/{source.split}", f"{name}/{source.split}"
    state = filesystem.cat_file(f"{name}/state.json") if filesystem.isfile(f"{name}/state.json") else b""
    if b'"_data_files"' in state:  # the folder may also hold the cache files of later `map`s
        return [f"{path}/{PurePosixPath(each['filename']).name}" for each in json.loads(state)["_data_files"]]
    found = list_files(path, (*TABLES, *_UNREAD))
    return [found[each] for each in choose(found, path, source)]


def choose(names: Iterable[str], folder: str, source: Source) -> list[str]:
    """A folder's files of one split, as their names tell; or all, where the names tell of no splits."""
    split, every = source.split, _data_files(set(names), source)
    names = [name for name in every if endings(name)[0] in TABLES] or [name for name in every if name.endswith(".txt")]
    if not names:
        raise InputError(f"There are no data files in {folder}. Their endings are {', '.join(TABLES)} or .txt.")
    spellings = next((each for each in _SPLITS.values() if split in each.split("|")), re.escape(split))
    possible = [name for name in names if not _is_of_another_split(name.rpartition("/")[2], spellings)]
    marks = _named(possible, re.escape(split)) or _named(possible, spellings)
    splits = [each for each, spelled in _SPLITS.items() if _named(names, spelled)]
    if not marks and (splits or split != "train"):
        raise _no_split(folder, split, splits)
    if len(parents := {name[: mark.start()].rpartition("/")[0] for name, mark in marks.items()}) > 1:
        raise InputError(f"{folder} has a {split} split in {' and '.join(sorted(parents))}. Name one as its data_dir.")
    if len(kinds := {shard[1] for name in marks if (shard := _SHARD.search(name))}) > 1 and split not in kinds:
        raise _no_split(folder, split, sorted(kinds))
    chosen = [name for name in marks if len(kinds) < 2 or f"{split}-" in name] or names
    stems = Counter(name[: name.lower().rindex(endings(name)[0])] for name in chosen)
    if twice := [stem for stem, count in stems.items() if count > 1]:
        raise InputError(f"{folder} holds {twice[0]} in several formats. Name one file, or a pattern such as *.jsonl.")
    if len(chosen) < len(names):
        log.info("The %s split of %s is %s%s.", split, folder, ", ".join(chosen[:3]), " and more" * (len(chosen) > 3))
    accounted_for = {*chosen, *_named(every, "|".join(_SPLITS.values())), *filter(_SHARD.search, every)}
    if left := [name for name in every if name not in accounted_for and endings(name)[0] in (*TABLES, *_UNREAD)]:
        listed = f"{', '.join(left[:3])}{' and more' * (len(left) > 3)}"
        log.warning("%s is read without %s. A pattern such as *.jsonl says which files to read.", folder, listed)
    return chosen


def _data_files(names: set[str], source: Source) -> list[str]:
    about = _ABOUT_THE_DATA if source.columns.rules > 1 else legacy.ABOUT_THE_DATA
    states = {name.replace("dataset_info.json", "state.json") for name in names if name.endswith("dataset_info.json")}
    return sorted(name for name in names - states if not (_HIDDEN.search(name) or about.search(name)))


def _is_of_another_split(file: str, spellings: str) -> bool:
    """In train_test/test.jsonl, the file's own name decides."""
    marks = _named([file], "|".join(_SPLITS.values()))
    return spellings in _SPLITS.values() and file in marks and not (marks[file].start() or _named([file], spellings))


def _named(names: list[str], spellings: str) -> dict[str, re.Match[str]]:
    word = re.compile(f"(?<![a-z])({spellings})(?![a-z])", re.IGNORECASE)
    return {name: mark for name in names if (mark := word.search(name))}


def _no_split(folder: str, split: str, splits: list[str]) -> InputError:
    advice = f"Set the source's split to one of: {', '.join(splits)}" if splits else "Remove the source's split"
    return InputError(f"{folder} has no split '{split}'. {advice}. A pattern such as *.jsonl reads all files.")
