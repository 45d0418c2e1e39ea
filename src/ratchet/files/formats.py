"""Rows from one file, by its ending.

JSON and CSV go through the standard library. The loaders in `datasets` give each column one type, which turns the
answer "007" into 7 and dates into timestamps, and they cannot name the line of a bad row.
"""

import bz2
import gzip
import io
import lzma
import re
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import IO, Any, cast

import pyarrow as pa

from ratchet.errors import InputError
from ratchet.files import legacy
from ratchet.files.arrow_rows import arrow_rows, parquet_rows
from ratchet.files.cells import Line
from ratchet.files.json_rows import json_rows
from ratchet.files.text_rows import csv_rows, txt_rows
from ratchet.recipe.sources import Source

_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda file: pa.CompressedInputStream(file, "zstd"),
    ".zstd": lambda file: pa.CompressedInputStream(file, "zstd"),
    ".lz4": lambda file: pa.CompressedInputStream(file, "lz4"),
}
_BINARY = {".parquet": parquet_rows, ".arrow": arrow_rows, ".feather": arrow_rows}
_JSON = (".jsonl", ".ndjson", ".json")
_CSV = (".csv", ".tsv")
TABLES = (*_JSON, *_CSV, *_BINARY)
_POINTER = b"version https://git-lfs"
_SIGNATURES = {b"\x1f\x8b": "gzip data", b"PK\x03\x04": "a zip archive or a workbook", b"PAR1\x15": "Parquet"}
_ADVICE = {
    **dict.fromkeys([".xlsx", ".xlsm", ".xls", ".ods", ".numbers"], "is a spreadsheet. Save the sheet as CSV UTF-8"),
    **dict.fromkeys([".tar", ".tgz", ".7z", ".rar", ".zip"], "is an archive. Unpack it, and name the folder"),
    **dict.fromkeys([".pkl", ".pickle", ".pt"], "is a pickle, which can run code. Save it as JSON Lines or Parquet"),
}


def endings(path: str) -> tuple[str, str]:
    """The format's, and the compression's or ''."""
    name = PurePosixPath((re.split(r"\?|::", path)[0] if "://" in path else path).lower())
    return (PurePosixPath(name.stem).suffix, name.suffix) if name.suffix in _DECOMPRESSORS else (name.suffix, "")


def rows_in(file: IO[bytes], path: str, source: Source) -> Iterator[Line]:
    ending, compression = endings(path)
    if ending in _ADVICE:
        raise InputError(f"{path} {_ADVICE[ending]}.")
    if compression:
        file = _DECOMPRESSORS[compression](file)
    if ending in _BINARY:
        _refuse_pointer(file.read(len(_POINTER)), path)
        file.seek(0)
        return _BINARY[ending](file, path, source)
    buffered = io.BufferedReader(cast("Any", file), 2**16)
    _refuse_pointer(buffered.peek(), path)
    for start, kind in _SIGNATURES.items():
        if buffered.peek().startswith(start):
            raise InputError(f"{path} holds {kind}, not text. Give it the ending of that format.")
    return _text_rows(buffered, ending, path, source)


def _text_rows(file: io.BufferedReader, ending: str, path: str, source: Source) -> Iterator[Line]:
    start = file.peek().decode("utf-8-sig", "replace")
    is_json = ending in _JSON or (ending not in _CSV and re.match(r'\s*(\[\s*)?\{\s*"', start))
    newline = None if source.columns.recognises or is_json else ""
    text = io.TextIOWrapper(file, "utf-8-sig", errors="surrogateescape", newline=newline)
    if is_json:
        return json_rows(text, path, source)
    if ending not in (*_CSV, ".txt"):
        raise InputError(f"The ending of {path} names no format that can be read. Use {', '.join(TABLES)} or .txt.")
    if source.columns.rules < 2:
        return legacy.csv_rows(text, path, source) if ending in _CSV else legacy.txt_rows(text, path, source, start)
    return (csv_rows if ending in _CSV else txt_rows)(text, path, source)


def _refuse_pointer(start: bytes, path: str) -> None:
    if start.startswith(_POINTER):
        raise InputError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")
