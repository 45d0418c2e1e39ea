"""Records as Parquet. Each table has fixed columns, whatever the user's files held."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from ratchet.errors import DamagedError
from ratchet.records import Call, Draw, Drop, Image, Row, Sample
from ratchet.store.entries import File, Table
from ratchet.store.objects import Store

_TOKENS = pa.list_(pa.int32())
_CALLS = pa.list_(pa.struct({"start": pa.int32(), "kept": pa.int32(), "added": _TOKENS}))
_DRAW = {
    "iteration": pa.int32(),
    "draw": pa.int64(),
    "prompt_id": pa.string(),
    "source": pa.string(),
    "prompt": pa.string(),
    "messages": pa.string(),
    "images": pa.list_(pa.string()),
    "tools": pa.string(),
    "answer": pa.string(),
    "row": pa.string(),
    "row_digest": pa.string(),
}
_SAMPLE = _DRAW | {
    "k": pa.int32(),
    "response": pa.string(),
    "finish_reason": pa.string(),
    "num_tokens": pa.int32(),
    "prompt_token_ids": _TOKENS,
    "token_ids": _TOKENS,
    "logprobs": pa.list_(pa.float32()),
    "calls": _CALLS,
    "transcript": pa.string(),
    "tool_calls": pa.int32(),
    "tool_errors": pa.int32(),
    "environment_reward": pa.float64(),
    "fault": pa.string(),
    "seed": pa.int64(),
    "weights_from": pa.int32(),
    "origin": pa.string(),
    "beats": _TOKENS,
}
_SCORED = _SAMPLE | {
    "reward": pa.float64(),
    "rewards": pa.string(),
    "unscored": pa.string(),
    "final_answer": pa.string(),
    "reasoning": pa.string(),
    "teacher_logprobs": pa.list_(pa.float32()),
}
_EXAMPLE = _SCORED | {"advantage": pa.float64()}
_HELD_OUT = _SCORED | {"loss": pa.float64(), "accuracy": pa.float64()}
MEASURED = dict.fromkeys(["old", "reference"], pa.list_(pa.float32()))
_DROP = {"prompt_id": pa.string(), "draw": pa.int64(), "k": pa.int32(), "reason": pa.string()}


class TableSpec(NamedTuple):
    stage: str
    columns: dict[str, Any]


TABLE_SPECS: dict[Table, TableSpec] = {
    "prompts": TableSpec("blend", _DRAW),
    "samples": TableSpec("generate", _SAMPLE),
    "scores": TableSpec("score", _SCORED),
    "examples": TableSpec("select", _EXAMPLE),
    "fixed": TableSpec("train", _EXAMPLE),
    "eval_samples": TableSpec("evaluate", _SAMPLE),
    "eval_scores": TableSpec("evaluate", _HELD_OUT),
    "test_samples": TableSpec("test", _SAMPLE),
    "test_scores": TableSpec("test", _HELD_OUT),
}
SPLITS: dict[str, tuple[Table, Table]] = {
    "train": ("samples", "scores"),
    "eval": ("eval_samples", "eval_scores"),
    "test": ("test_samples", "test_scores"),
    "fixed": ("fixed", "fixed"),
}
"""The tables that hold each split's answers, before they are scored and after."""


def encode(table: Table, records: Sequence[Draw]) -> bytes:
    return to_parquet([_to_row(record) for record in records], TABLE_SPECS[table].columns)


def encode_drops(drops: Sequence[Drop]) -> bytes:
    return to_parquet([vars(drop) for drop in drops], _DROP)


def decode(content: bytes, read_image: Callable[[str], Callable[[], bytes]] | None = None) -> list[Any]:
    """Draws or samples, as the table holds. They have their images if `read_image` finds them by hash."""
    rows = from_parquet(content).to_pylist()
    for row in rows:
        hashes = row.pop("images", None) or ()
        if read_image:
            row["images"] = [Image(sha256, read_image(sha256)) for sha256 in hashes]
    return [_from_row(row) for row in rows]


def image_reader(folder: Store, files: Mapping[str, File], sha256: str) -> Callable[[], bytes]:
    if sha256 not in files:
        raise DamagedError(f"The journal of {folder.url} does not name the image {sha256}.", folder.name)
    return partial(folder.read_checked, files[sha256])


def to_parquet(rows: Sequence[Row], columns: dict[str, Any] | None = None) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows, schema=columns and pa.schema(columns)), sink, compression="zstd")
    return sink.getvalue().to_pybytes()


def from_parquet(content: bytes) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(content)).read()


def _to_row(record: Draw) -> Row:
    messages = None if isinstance(record.prompt, str) else _json(record.prompt)
    row = vars(record) | {"prompt": record.question, "messages": messages, "row": _json(record.row)}
    row |= {"images": [image.sha256 for image in record.images], "tools": _json(record.tools) if record.tools else None}
    if isinstance(record, Sample):
        row |= {"num_tokens": len(record.token_ids or ()), "rewards": _json(record.rewards)}
        row |= {"reasoning": _json(record.reasoning), "calls": [vars(call) for call in record.calls]}
        row["transcript"] = None if record.transcript is None else _json(record.transcript)
    return row


def _from_row(row: Row) -> Draw:
    if (messages := row.pop("messages")) is not None:
        row["prompt"] = json.loads(messages)
    for column in row.keys() & {"row", "rewards", "reasoning", "tools", "transcript"}:
        row[column] = row[column] and json.loads(row[column])
    if row.pop("num_tokens", None) is None:
        return Draw(**row)
    row["calls"] = [Call(**call) for call in row.get("calls") or ()]
    row["origin"] = row.get("origin", "fixed") if row["weights_from"] is None else "sampled"  # new in format 3
    return Sample(**row)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
