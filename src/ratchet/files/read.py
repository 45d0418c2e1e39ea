"""Rows from a source, one at a time, each with the place it came from."""

import logging
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import PurePosixPath

from ratchet.errors import InputError, first_line
from ratchet.files.cells import Line
from ratchet.files.folders import choose, files_of, open_location
from ratchet.files.formats import endings, rows_in
from ratchet.files.hub import hub_rows, is_hub_dataset
from ratchet.files.references import needs_a_survey, survey
from ratchet.recipe.sources import Source
from ratchet.urls import Fetched, is_url


def read_rows(source: Source) -> Iterator[Line]:
    """Raises `InputError` for a source that is missing, unreadable or empty."""
    line, codes = None, None
    for line in _first_rows(source):
        if codes is None and needs_a_survey(line, source.columns):
            with quietly():
                codes = survey(_first_rows(source), source.columns)
        yield line._replace(codes=codes) if codes else line
    if line is None:
        raise InputError(f"{source.path} has no rows.")


@contextmanager
def quietly() -> Iterator[None]:
    """For a second look at a source, whose warnings would repeat those of the reading that counts."""
    readers = logging.getLogger(__package__)
    level = readers.level
    readers.setLevel(logging.ERROR)
    try:
        yield
    finally:
        readers.setLevel(level)


def _first_rows(source: Source) -> Iterator[Line]:
    if isinstance(source.path, Fetched):
        lines = enumerate(_first_rows(source.model_copy(update={"path": source.path.local})), 1)
        return (line._replace(place=f"{source.path}, row {number}") for number, line in lines)
    return islice(hub_rows(source) if is_hub_dataset(source.path) else _rows(source), source.limit)


def _rows(source: Source) -> Iterator[Line]:
    path = source.path
    try:
        for path in files_of(source):
            folder = (path.partition("?")[0] if is_url(path) else path).rpartition("/")[0]
            # In the `imagefolder` layout of `datasets`, this file lists the images beside it.
            lists_images = PurePosixPath(path).stem == "metadata" and source.columns.recognises
            for place, row, _, classes, _ in _file_rows(path, source):
                is_listed = lists_images and "file_name" in row and "image" not in row
                yield Line(place, row | {"image": row["file_name"]} if is_listed else row, folder, classes)
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Correct the URL.") from None
    except InputError:
        raise
    except Exception as error:  # each kind of URL, compression and format has errors of its own
        raise InputError(f"Cannot read {path}: {first_line(error)}.") from error


def _file_rows(path: str, source: Source) -> Iterator[Line]:
    filesystem, name = open_location(path)
    with filesystem.open(name, "rb") as file:
        if endings(path) != (".zip", ""):
            yield from rows_in(file, path, source)
            return
        with zipfile.ZipFile(file) as archive:
            names = [name for name in archive.namelist() if not name.startswith("__MACOSX")]
            for name in names if len(names) == 1 else choose(names, path, source):
                with archive.open(name) as member:
                    yield from rows_in(member, f"{path.partition('?')[0]}/{name}", source)
