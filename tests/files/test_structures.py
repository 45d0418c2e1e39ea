import csv
import datetime
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ratchet.errors import InputError
from ratchet.files.structures import alternatives
from tests.support.data import write_rows
from tests.support.sources import prompts


def saved(rows, form):
    if form == "jsonl":
        return write_rows("rows.jsonl", rows)
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), "rows.parquet")
        return "rows.parquet"
    spell = json.dumps if form == "csv" else repr
    with Path("rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [rows[0], *([v if isinstance(v, str) else spell(v) for v in row.values()] for row in rows)]
        )
    return "rows.csv"


def references(path, format):
    return [each.answer for each in prompts(path, columns={"answer_format": format})]


FORMS = pytest.mark.parametrize("form", ["jsonl", "parquet", "csv", "csv from pandas"])


@FORMS
@pytest.mark.parametrize(
    "row",
    [
        {"answer": ["Mars", "Ares"]},
        {"answers": {"text": ["Mars", "Mars", "Ares"], "answer_start": [0, 0, 9]}},
        {"answers": [{"text": "Mars", "answer_start": 0}, {"text": "Ares", "answer_start": 9}]},
        {"answer": {"value": "Mars", "aliases": ["Ares"], "type": "WikipediaEntity"}},
    ],
)
def test_several_right_answers(form, row):
    assert list(map(alternatives, references(saved([{"question": "Which?", **row}], form), "any_of"))) == [
        ["Mars", "Ares"]
    ]


@FORMS
@pytest.mark.parametrize("values", [[{"a": [1], "b": True}], [["x"], []], [[{"a": "é"}]], [[[1, 2], [3, 4]]]])
def test_json_stays_whole(form, values):
    path = saved([{"question": "Which?", "answer": each} for each in values], form)
    assert list(map(json.loads, references(path, "json"))) == values


def test_parquets_maps_and_dates_become_json():
    days = pa.array([[("born", datetime.date(1815, 12, 10))]], pa.map_(pa.string(), pa.date32()))
    pq.write_table(pa.table({"question": ["When?"], "answer": days}), "rows.parquet")
    assert references("rows.parquet", "json") == ['{"born": "1815-12-10"}']


def test_what_is_no_list_of_answers():
    rows = [{"answer": "[1, 2]"}, {"answers": {"text": [], "answer_start": []}}, {"answers": ["x", "y"], "correct": 1}]
    assert references(saved([{"question": "?"} | each for each in rows], "jsonl"), "any_of") == ["[1, 2]", None, None]
    with pytest.raises(InputError, match="no list of right answers"):
        references(saved([{"question": "?", "answer": {"name": "Ada"}}], "jsonl"), "any_of")
    with pytest.raises(InputError, match="to any_of, and for JSON to json"):
        references(saved([{"question": "?", "answer": ["x", "y"]}], "jsonl"), None)
