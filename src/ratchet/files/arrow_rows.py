"""Rows from Parquet and Arrow files."""

import json
from collections.abc import Iterable, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from ratchet.files import limits
from ratchet.files.cells import Line, from_json
from ratchet.recipe.sources import Source
from ratchet.records import Row

_BYTES_AT_ONCE = 2**24


def parquet_rows(file: IO[bytes], path: str, source: Source) -> Iterator[Line]:
    parquet = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
    row_size = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
    if row_size > limits.ROW_SIZE:
        raise limits.too_large(f"A row of {path}")
    batches = parquet.iter_batches(batch_size=min(_BYTES_AT_ONCE // (row_size + 1) + 1, 256))
    return _lines(batches, parquet.schema_arrow, path, source)


def arrow_rows(file: IO[bytes], path: str, source: Source) -> Iterator[Line]:
    """`save_to_disk` writes Arrow's stream format, and Feather is its file format."""
    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    if is_stream:
        stream = pa.ipc.open_stream(file)
        return _lines(stream, stream.schema, path, source)
    reader = pa.ipc.open_file(file)
    return _lines(map(reader.get_batch, range(reader.num_record_batches)), reader.schema, path, source)


def class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Of each `ClassLabel` column, which `datasets` describes in the schema."""
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = about.get("info", {}).get("features") or {}
    return {
        name: list(map(str, feature["names"]))
        for name, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names")
    }


def _lines(batches: Iterable[pa.RecordBatch], schema: pa.Schema, path: str, source: Source) -> Iterator[Line]:
    number, classes = 0, class_names(schema)
    for batch in batches:
        if any(_depth(kind) > limits.NESTING for kind in batch.schema.types):
            raise limits.too_deep(f"A column of {path}")
        for index in range(len(batch)) if batch.nbytes > limits.ROW_SIZE else ():
            if batch.slice(index, 1).nbytes > limits.ROW_SIZE:
                raise limits.too_large(f"{path}, row {number + index + 1}")
        as_json = [field for field in batch.schema if "arrow.json" in str(field.type) and source.columns.recognises]
        for row in _as_typed(batch):
            place = f"{path}, row {(number := number + 1)}"
            row |= {field.name: _parsed(row[field.name], field.type, place) for field in as_json}
            yield Line(place, row, classes=classes)


def _as_typed(batch: pa.RecordBatch) -> list[Row]:
    """A float32 0.1 goes by way of its text, or it would come out as 0.10000000149."""
    columns = [
        each.cast(pa.string()).cast(pa.float64()) if each.type == pa.float32() else each for each in batch.columns
    ]
    return pa.RecordBatch.from_arrays(columns, batch.schema.names).to_pylist()


def _parsed(value: Any, kind: pa.DataType, place: str) -> Any:
    """`datasets` stores values of mixed types as JSON text."""
    if isinstance(value, str) and isinstance(kind, pa.JsonType):
        return from_json(value, place, "JSON")
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_parsed(item, kind.value_type, place) for item in value]
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {key: _parsed(item, kind.field(key).type, place) for key, item in value.items()}
    return value


def _depth(kind: pa.DataType) -> int:
    return 1 + max((_depth(kind.field(index).type) for index in range(kind.num_fields)), default=0)
