from pathlib import Path

import pyarrow.parquet as pq
import pytest

from ratchet.files.write import Output


def test_a_failure_leaves_the_old_output_and_no_draft(tmp_path):
    def rows():
        yield {"a": 1}
        raise ValueError

    Path("out.jsonl").write_text("old")
    with pytest.raises(ValueError):
        Output(Path("out.jsonl"), []).write(rows())
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out.jsonl", "old")]


def test_parquet_takes_columns_that_appear_late_or_change_type():
    turns = [{"role": "user", "content": "B"}]
    rows = [{"prompt": "A", "n": 1, "mixed": 0}] * 5000 + [{"prompt": turns, "n": 0.5, "mixed": "007", "late": [1]}]
    Output(Path("out.parquet"), []).write(rows)
    first, *_, last = pq.read_table("out.parquet").to_pylist()
    assert first == {"prompt": [{"role": "user", "content": "A"}], "n": 1, "mixed": "0", "late": None}
    assert last == rows[-1]


def test_json_lines_hold_no_nan():
    Output(Path("out.jsonl"), []).write([{"a": [float("nan"), 1.5]}])
    assert Path("out.jsonl").read_text() == '{"a": [null, 1.5]}\n'
