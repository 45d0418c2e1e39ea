"""Results as a file or folder that appears whole or not at all."""

import json
import logging
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ratchet.errors import InputError, RatchetError
from ratchet.files.attachments import attach, replaced
from ratchet.files.cells import Line
from ratchet.files.folders import files_of
from ratchet.files.hub import is_hub_dataset
from ratchet.files.spool import Spool
from ratchet.recipe.sources import Source
from ratchet.records import Row, batched

log = logging.getLogger(__name__)
_encode = json.JSONEncoder(ensure_ascii=False, default=str, allow_nan=False).encode


class Output:
    """A JSON Lines or Parquet file to be written. Making one checks the path, so do it before the work."""

    def __init__(self, path: Path, sources: Iterable[Source], any_ending: bool = False) -> None:
        """With `any_ending`, it is JSON Lines whatever its name."""
        self.path = path
        self.is_parquet = path.suffix.lower() == ".parquet" and not any_ending
        if path.is_dir() or not (any_ending or self.is_parquet or path.suffix.lower() == ".jsonl"):
            raise InputError(f"The output {path} should be a file that ends in .jsonl or .parquet.")
        local = (source for source in sources if Path(source.path).is_absolute() and not is_hub_dataset(source.path))
        if path.exists() and any(path.resolve() == Path(file).resolve() for each in local for file in files_of(each)):
            raise InputError(f"The output {path} is also an input, which would be lost. Choose another name.")
        require_writable(path)
        self._replaced: set[str] = set()

    def merge(self, row: Row, written: Row) -> Row:
        """The user's row with a stage's columns, and one notice for each column that loses a value."""
        for name, value in written.items():
            if row.get(name) not in (None, value) and name not in self._replaced:
                self._replaced.add(name)
                log.info("The input's column '%s' is replaced in %s.", name, self.path)
        return row | written

    def write(self, rows: Iterable[Row]) -> int:
        folder = str(self.path.absolute().parent)
        rows = (replaced(row, lambda file: file.written(folder, self.is_parquet)) for row in rows)
        with drafting(self.path) as draft:
            return (_write_parquet if self.is_parquet else _write_json_lines)(rows, draft)


def require_free_folder(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is already there, and is not an empty folder. Remove it, or choose another place.")
    require_writable(folder)


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """A draft to fill, which becomes `folder` if the block ends well."""
    require_free_folder(folder)
    with drafting(folder) as draft:
        draft.mkdir()
        yield draft


def require_writable(path: Path) -> None:
    if path.parts and path.parts[0].endswith(":"):
        raise InputError(f"The output should be a local path, not a {path.parts[0]}// URL.")
    parent = next(parent for parent in path.absolute().parents if parent.exists())
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise InputError(f"{path} cannot be written: {parent} is not a folder that you may write to.")


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.part")
    try:
        yield draft
        draft.replace(path)
    except (OSError, pa.ArrowException) as error:
        raise RatchetError(f"Cannot write {path}: {error}.") from error
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        draft.unlink(missing_ok=True)


def _write_json_lines(rows: Iterable[Row], path: Path) -> int:
    count = 0
    with path.open("w", encoding="utf-8") as file:
        for row in rows:
            file.write(_json(row) + "\n")
            count += 1
    return count


def _write_parquet(rows: Iterable[Row], path: Path) -> int:
    """Two passes, because a column's type is known only when its last row has been seen."""
    batches = Spool(batched(rows, 4096))
    types: dict[str, Any] = {}
    mixed: set[str] = set()
    count = 0
    for batch in batches:
        count += len(batch)
        for name in dict.fromkeys(name for row in batch for name in row):
            try:
                found = pa.array([row.get(name) for row in batch]).type
                both = [pa.schema({name: found}), pa.schema({name: types.get(name, found)})]
                types[name] = pa.unify_schemas(both, promote_options="permissive").field(name).type
            except (pa.ArrowException, OverflowError):
                types[name] = pa.string()
                mixed.add(name)
    mixed |= {name for name, found in types.items() if "struct<>" in str(found)}  # Parquet has no empty struct
    as_turns = "prompt" in mixed and all(_fits_turns(row.get("prompt")) for batch in batches for row in batch)
    for name in mixed:
        types[name] = pa.string()
        if name == "prompt" and as_turns:
            types[name] = pa.list_(pa.struct({"role": pa.string(), "content": pa.string()}))
        else:
            log.info("The column '%s' has values of several types, so it is written as text.", name)
    with pq.ParquetWriter(path, pa.schema(types), compression="zstd") as writer:
        for batch in batches:
            uniform = [row | {name: _uniform(row.get(name), types[name]) for name in mixed} for row in batch]
            writer.write_table(pa.Table.from_pylist(uniform, schema=writer.schema))
    return count


def _fits_turns(prompt: Any) -> bool:
    """Tool calls, for one, would be lost in a column of roles and contents."""
    if not isinstance(prompt, list):
        return prompt is None or isinstance(prompt, str)
    return all(
        isinstance(turn, dict) and turn.keys() == {"role", "content"} and isinstance(turn["content"], str)
        for turn in prompt
    )


def _uniform(value: Any, kind: pa.DataType) -> Any:
    if kind != pa.string():
        return [{"role": "user", "content": value}] if isinstance(value, str) else value
    if not isinstance(value, str):  # text can hold an image's bytes only as a data URL
        value = replaced(attach(Line("", {"cell": value}), ())["cell"], lambda file: file.written("", binary=False))
    return value if value is None or isinstance(value, str) else _json(value)


def _json(value: Any) -> str:
    try:
        return _encode(value)
    except ValueError:  # JSON has no NaN
        return _json(json.loads(json.dumps(value, default=str), parse_constant=lambda _: None))
