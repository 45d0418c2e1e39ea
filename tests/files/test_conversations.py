"""Which turns of a row are trained on, in the layouts of real conversation sets."""

import json
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ratchet import InputError
from ratchet.blend.filter import wanted_rows
from ratchet.files.cells import Line
from ratchet.files.columns import to_prompt
from ratchet.files.examples import fixed_examples, pair_row, read_examples
from ratchet.recipe.sources import Source
from ratchet.records import Call
from tests.files.test_images import RED_URL
from tests.support.data import sample, write_rows

SYSTEM = {"role": "system", "content": "S"}
U1, U2, U3 = ({"role": "user", "content": f"U{number}"} for number in (1, 2, 3))
A1, A2, A3 = ({"role": "assistant", "content": f"A{number}"} for number in (1, 2, 3))
ADD = {"name": "add", "arguments": {"a": 1}}
CALL = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": ADD}]}
RESULT = {"role": "tool", "content": "2"}
TOOL = {"type": "function", "function": {"name": "add", "description": "Adds."}}


def read(row, turns="all", trains_on="responses"):
    source = Source(path="rows.jsonl")
    return fixed_examples(to_prompt(Line("Line 1", row), source, 0), source, trains_on, "Line 1", turns)


def cut(row, **options):
    return [(each.messages, each.transcript or each.response) for each in read(row, **options)]


def from_file(path, trains_on="responses", **options):
    source = Source(path=str(path))
    return list(read_examples(wanted_rows(source, Counter()), source, trains_on, Counter(), **options))


@pytest.mark.parametrize(
    ("row", "prompt", "answer"),
    [
        ({"messages": [SYSTEM, U1, A1, U2, A2]}, [SYSTEM, U1], [A1, U2, A2]),
        ({"messages": json.dumps([U1, A1, U2, A2]), "system": "S"}, [SYSTEM, U1], [A1, U2, A2]),
        ({"messages": [U1, A1]}, [U1], "A1"),
        ({"messages": [U1, CALL]}, [U1], [CALL]),
        ({"messages": [U1, CALL, RESULT]}, [U1], [CALL, RESULT]),
        ({"messages": [U1, A1, U2]}, [U1], [A1, U2]),
        ({"messages": [A3, U1, A1, U2, A2]}, [A3, U1], [A1, U2, A2]),
        ({"instruction": "U2", "output": "A2", "history": [["U1", "A1"]]}, [U1], [A1, U2, A2]),
        ({"prompt": [U1, A1, U2], "completion": [A2]}, [U1, A1, U2], "A2"),
        ({"prompt": [U1, A1, U2], "response": "A2"}, [U1, A1, U2], "A2"),
        ({"prompt": [U1], "completion": [CALL, RESULT, A1]}, [U1], [CALL, RESULT, A1]),
        ({"prompt": "U1", "messages": [U1, A1, U2, A2]}, [U1], [A1, U2, A2]),
        ({"prompt": "U1", "messages": [SYSTEM, U1, A1, U2, A2]}, [SYSTEM, U1], [A1, U2, A2]),
        ({"prompt": "U1", "messages": [SYSTEM, U1, A1]}, [SYSTEM, U1], [A1]),
        ({"prompt": "U2", "messages": [U1, A1, U2, A2]}, [U1], [A1, U2, A2]),
        ({"prompt": "U1", "response": "A1", "transcript": [U2, A2]}, [U1], "A1"),
    ],
)
def test_all_turns_follow_what_the_row_gives_as_a_prompt(row, prompt, answer):
    assert cut(row) == [(prompt, answer)]


def test_the_last_turn_may_be_a_tool_call():
    assert cut({"messages": [U1, A1, U2, A2]}, turns="last") == [([U1, A1, U2], "A2")]
    assert cut({"messages": [U1, A1, U2, CALL]}, turns="last") == [([U1, A1, U2], [CALL])]


def test_tool_calls_are_the_same_in_every_spelling(tmp_path):
    as_text = {"type": "function", "function": ADD | {"arguments": json.dumps(ADD["arguments"])}}
    openai = [U1, {"role": "assistant", "content": None, "tool_calls": [as_text]}, RESULT, A1 | {"tool_calls": []}]
    said = {"human": "U1", "function_call": json.dumps(ADD), "observation": "2", "gpt": "A1"}
    rows = [
        {"messages": openai, "tools": [TOOL]},
        {"messages": [U1, CALL, RESULT | {"content": 2}, A1 | {"tool_calls": "[]"}], "tools": json.dumps([TOOL])},
        {"conversations": [{"from": who, "value": text} for who, text in said.items()], "tools": [TOOL["function"]]},
    ]
    pq.write_table(pa.Table.from_pylist(rows[:1]), tmp_path / "rows.parquet")
    for each in [*(read(row)[0] for row in rows), *from_file(tmp_path / "rows.parquet", turns="all")]:
        assert (each.transcript, each.tools, each.response) == ([CALL, RESULT, A1], [TOOL], "A1")


@pytest.mark.parametrize(("given", "text"), [({"sum": 2}, '{"sum": 2}'), ([{"a": "é"}], '[{"a": "é"}]'), (None, "")])
def test_a_tools_result_may_be_any_json(given, text):
    assert read({"messages": [U1, CALL, RESULT | {"content": given}, A1]})[0].transcript[1]["content"] == text


def test_the_response_is_the_last_reply_with_its_reasoning():
    [found] = read({"messages": [U1, A1, U2, A2 | {"thinking": "R"}]})
    assert found.response == "<think>\nR\n</think>\n\nA2"
    with pytest.raises(InputError, match="Line 1: a response's reasoning should be text"):
        read({"messages": [U1, A1 | {"thinking": 7}, U2, A2]})


@pytest.mark.parametrize(
    ("row", "prompt", "chosen", "rejected"),
    [
        ({"chosen": [U1, A1, U2, A2], "rejected": [U1, A1, U2, A3]}, [U1, A1, U2], "A2", "A3"),
        ({"chosen": [U1, A1, U2, A2], "rejected": [U1, A3, U2, A2]}, [U1], [A1, U2, A2], [A3, U2, A2]),
        ({"chosen": [U1, A1, U2, A2], "rejected": [U1, A3]}, [U1], [A1, U2, A2], [A3]),
        (
            {"chosen": [U1, A1, U2, A2], "rejected": [U1, A1, U3, A3]},
            [U1, A1],
            [U2, A2],
            [U3, A3],
        ),
        ({"prompt": "U1", "chosen": [U1, A1, U2, A2], "rejected": [U1, A1, U2, A3]}, [U1, A1, U2], [A2], [A3]),
        ({"prompt": [U1], "chosen": [CALL, RESULT, A1], "rejected": [A2]}, [U1], [CALL, RESULT, A1], "A2"),
        ({"chosen": [U1, A1, A2], "rejected": [U1, A1, A3]}, [U1], "A1\n\nA2", "A1\n\nA3"),
        ({"prompt": "U1", "chosen": [CALL], "rejected": "A2"}, [U1], [CALL], "A2"),
    ],
)
def test_a_pair_is_trained_on_from_where_its_sides_part(row, prompt, chosen, rejected):
    assert cut(row, trains_on="pairs") == [(prompt, chosen), (prompt, rejected)]


def test_a_pair_needs_one_beginning_and_two_ends():
    assert read({"prompt": "U1", "chosen": [CALL], "rejected": [CALL]}, trains_on="pairs") == "tied"
    for turns, other in [("all", [U3, A1, U2, A2]), ("last", [U1, A3, U2, A2])]:
        with pytest.raises(InputError, match="the conversation in 'rejected' does not begin with the prompt"):
            read({"chosen": [U1, A1, U2, A2], "rejected": other}, turns, "pairs")


def test_the_turns_that_last_passes_over_are_counted(tmp_path):
    rows = [{"messages": [U1, A1, U2, A2, U3, A3]}, {"messages": [U1, A1]}, {"prompt": [U1, A1, U2], "completion": "A"}]
    from_file(write_rows(tmp_path / "rows.jsonl", rows), left_out=(left_out := Counter()))
    assert left_out == {"turns": 2}


def test_an_episode_that_ratchet_wrote_comes_back_with_its_calls(tmp_path):
    episode = {"prompt_token_ids": [1], "token_ids": [2, 3], "transcript": [CALL, RESULT, A1]}
    chosen = sample("A1", **episode, calls=[Call(1, 2, [9])], row={"prompt_token_ids": [1]})
    row = pair_row(chosen, sample("A2", token_ids=[4]))
    found, _ = from_file(write_rows(tmp_path / "pairs.jsonl", [row]), "pairs")
    assert (found.token_ids, found.calls, found.transcript) == ([2, 3], chosen.calls, chosen.transcript)

    row = {"prompt": "U1", "response": "A1", "finish_reason": "stop", **episode}
    [found] = from_file(write_rows(tmp_path / "rows.jsonl", [row]))
    assert (found.token_ids, found.transcript) == (None, chosen.transcript)  # without calls, the ids say too little
    with pytest.raises(InputError, match="'calls' should be as Ratchet wrote it"):
        from_file(write_rows(tmp_path / "rows.jsonl", [row | {"calls": [{"start": 3, "kept": 1, "added": []}]}]))


@pytest.mark.parametrize("turns", ["all", "last"])
def test_a_pair_that_repeats_its_images_is_still_one_reply_a_side(turns):
    frames = {"type": "video", "video": [RED_URL, RED_URL]}
    asked = {"role": "user", "content": [frames, {"type": "text", "text": "U1"}]}
    chosen, rejected = read({"chosen": [asked, A1], "rejected": [asked, A2]}, turns, "pairs")
    assert (chosen.question, len(chosen.images), rejected.response) == ("<image><image>U1", 2, "A2")
