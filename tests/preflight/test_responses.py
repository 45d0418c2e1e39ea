"""What `generate.by: data` takes from a row, and which rows it leaves out."""

import pytest

from ratchet import InputError
from ratchet.history.state import State
from ratchet.preflight.inputs import Inputs
from tests.support.data import settings, write_rows

CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {}}}]}


def turn(role, content):
    return {"role": role, "content": content}


@pytest.fixture
def read(tmp_path, tiny_model):
    def read(rows, *overrides):
        path = write_rows(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        held_out = write_rows(tmp_path / "valid.jsonl", [{"prompt": "Held out", "response": "2"}])
        sections = {"data": {"sources": [str(path)]}, "evaluate": {"sources": [str(held_out)]}}
        recipe = settings(*overrides, model=str(tiny_model), generate={"by": "data"}, **sections)
        return Inputs(recipe, State(), weights=False).training[0]

    return read


def responses(pool):
    return [each.response for prompt in pool.prompts for each in pool.responses(prompt)]


@pytest.mark.parametrize(
    ("row", "response"),
    [
        ({"question": "Q", "answer": 34}, "34"),
        ({"question": "Q", "answer": "Work.\n#### 34"}, "Work.\n#### 34"),
        ({"problem": "Q", "solution": "Work it out at some length."}, "Work it out at some length."),
        ({"question": "Q", "choices": ["x", "y", "z"], "answer": 0}, "A"),
        ({"question": "Q", "output": "Its own", "answer": "34"}, "Its own"),
        ({"messages": [turn("user", "Q"), turn("assistant", "Its own")], "answer": "34"}, "Its own"),
    ],
)
def test_a_reference_is_the_response_where_the_rows_hold_no_other(read, row, response):
    assert responses(read([row])) == [response]


def test_a_row_without_a_reference_is_left_out(read):
    pool = read([{"question": "P", "answer": "N/A"}, {"question": "Q", "answer": "1"}, {"question": "R"}])
    assert (responses(pool), pool.dropped) == (["1"], {"empty": 2})


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"problem": "Q", "solution": "Work.", "answer": "34"}], "could be in 'answer' or 'solution'"),
        ([{"prompt": "P", "answer": "1"}, {"prompt": "Q", "answer": "1", "response": "R"}], "line 1 has no 'response'"),
        ([{"prompt": "Q", "answer": "1", "chosen": "1", "rejected": "2"}], "holds a pair. Set train.loss"),
    ],
)
def test_a_reference_does_not_stand_in_beside_what_may_be_the_response(read, rows, message):
    with pytest.raises(InputError, match=message):
        read(rows)


def test_every_shape_of_file_gives_responses(read, outside_data):
    found = {path.name: responses(read(path)) for path in (outside_data / "shapes").iterdir()}
    assert found["spreadsheet.csv"] == found["verl.parquet"] == found["content-parts.jsonl"] == ["0", "007", "1.50"]
    assert found["gsm8k-style.jsonl"][0] == "Work it out step by step.\n#### 0"
    assert found["alpaca.json"] == found["sharegpt.json"] == ["An old reply."] * 3


@pytest.mark.parametrize(
    "more",
    [
        {"messages": [turn("assistant", "2"), turn("user", "Sure?"), turn("assistant", "Yes")]},
        {"messages": [CALL, turn("tool", "2"), turn("assistant", "2")], "tools": [{"name": "add"}]},
    ],
)
def test_a_conversation_that_answers_a_held_out_prompt_on_its_way_is_left_out(read, more):
    rows = [more | {"messages": [turn("user", first), *more["messages"]]} for first in ("Held  out", "Another")]
    pool = read(rows)
    assert ([each.messages[0]["content"] for each in pool.prompts], pool.dropped) == (["Another"], {"in_evaluation": 1})


def test_a_misspelt_role_within_a_conversation_gets_a_warning(read):
    messages = [turn("user", "Q"), turn("asistant", "A"), turn("user", "Sure?"), turn("assistant", "Yes")]
    [warning] = read([{"messages": messages}]).doubts
    assert "'asistant'" in warning
