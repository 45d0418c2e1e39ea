import json
import socket
from pathlib import Path

import pytest

from ratchet.errors import InputError
from ratchet.recipe.changes import changed_settings
from ratchet.score.json import JsonVerifier
from tests.support.data import read_rows, sample, settings, write_rows

ADA = '{"name": "Ada", "age": 36}'
PERSON = {"type": "object", "required": ["name"], "properties": {"age": {"$ref": "#/$defs/age"}}}
PERSON |= {"$defs": {"age": {"type": "integer"}}}


def recipe_with(**options):
    return settings(score={"rewards": [{"kind": "json", **options}]})


def score(response, answer=ADA, options=None, **fields):
    [reward] = recipe_with(**options or {}).score.rewards
    return JsonVerifier(reward).score_one(sample(response, answer=answer, **fields))


@pytest.mark.parametrize(
    "response",
    [
        ADA,
        '{"age":36.0,\n"name":"\\u0041da"}',
        '{"name": "Ada", "age": 36, "city": null}',
        f"Here is the JSON:\n```json\n{ADA}\n```\nThe city is not given. Would you like more?",
        f"Here it is, without the city, which is not mentioned:\n```json\n{ADA}\n```",
        f"As in [1], with {{braces}} and [0, 1): {ADA}",
        f"{ADA}\nAgain: {ADA}",
        f'<think>{{"name": "Bob"}}</think>{ADA}',
    ],
)
def test_one_equal_value_is_paid(response):
    assert score(response).value == 1


@pytest.mark.parametrize(
    "response",
    [
        "Ada, 36",
        '{"name": "ada", "age": 36}',
        '{"name": "Ada", "age": "36"}',
        '{"name": "Ada", "age": 36, "or": 37}',
        '{"name": "Ada", "age": 35, "age": 36}',
        "{'name': 'Ada', 'age': 36}",
        '{"name": "Ada", "age": 36,}',
        f'{{"name": "Bob"}} {ADA}',
        f'{ADA} or {{"name": "Bob"}}',
        f'[{ADA}, {{"name": "Bob"}}]',
        f'{{"person": {ADA}',
        f"[{ADA}",
        f"It is not {ADA}",
        f"The city is not given, and this is not correct:\n{ADA}",
        f"{ADA} is wrong.",
        f"Maybe {ADA}",
        f"{ADA}?",
        f"{ADA}, or something else",
        f"{ADA}\nNo wait, she is 37.",
        f"<think>{ADA}</think>",
        f"<think>{ADA}",
        pytest.param("[" * 100_000 + ADA, id="deep"),
    ],
)
def test_other_values_several_values_and_broken_ones_are_not(response):
    assert score(response).value == 0


def test_types_and_order_count_within_a_value():
    assert [score(each, "[1, 2]").value for each in ("[1, 2]", "[2, 1]", "[true, 2]", "[1] [1, 2]")] == [1, 0, 0, 0]
    assert score('{"名前": "エイダ"}', json.dumps({"名前": "エイダ"})).value == 1


def test_an_example_that_is_quoted_from_the_prompt_is_no_second_answer():
    assert score(f'Like {{"name": "X"}}: {ADA}', prompt='Reply like {"name": "X"}').value == 1


def test_a_schema_alone_grades_the_shape():
    responses = ['{"name": "Bob"}', '{"age": 3}', '{"name": "Bob", "age": "3"}', '{"name": NaN}', '{"name": 1e999}']
    assert [score(each, None, {"schema": PERSON}).value for each in responses] == [1, 0, 0, 0, 0]
    assert score('{"name": "Bob"}', ADA, {"schema": PERSON}).value == 0
    assert score('{"name": "Bob"}', "42", {"schema": PERSON, "reference": False}).value == 1


def test_what_cannot_be_graded_is_unscored_and_a_cut_off_response_is_wrong():
    assert score(ADA, None).unscored == "no_reference"
    assert score(ADA, "Ada").unscored.startswith("bad_reference")
    assert score(ADA, finish_reason="length").value == 0
    assert score('["\\ud800"]').final_answer.encode()


def test_a_reference_in_a_schema_fetches_nothing():
    with socket.create_server(("127.0.0.1", 0)) as server:
        elsewhere = {"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/age.json"}
        Path("age.json").write_text("{}")
        for part in (elsewhere, {"$ref": Path("age.json").absolute().as_uri()}, {"$ref": "#/$defs/absent"}):
            with pytest.raises(InputError, match="Nothing is fetched"):
                score(ADA, options={"schema": {"properties": {"age": part}}})
        hidden = {"$ref": "#/other", "other": elsewhere}
        assert "not within it" in score(ADA, options={"schema": hidden}).unscored
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    ("content", "error"),
    [("{", "Cannot read"), ("[]", "should hold"), ('{"type": "thing"}', "not valid at"), (ADA, "anything would fit")],
)
def test_a_bad_schema_is_refused(content, error):
    Path("schema.json").write_text(content)
    with pytest.raises(InputError, match=error):
        score(ADA, options={"schema": "schema.json"})


def test_an_edited_schema_is_a_changed_setting():
    Path("schema.json").write_text(json.dumps(PERSON))
    before = recipe_with(schema="schema.json")
    Path("schema.json").write_text('{"type": "object"}')
    assert list(changed_settings(before, recipe_with(schema="schema.json"))) == ["score.rewards.0.schema"]


@pytest.mark.parametrize(
    ("reward", "row", "responses"),
    [
        ("json", {"answer": ["a"]}, ['["a"]', "a"]),
        ("json:schema.json", {}, [ADA, "{}"]),
        ("match", {"answer": ["Mars", "the red planet"]}, ["Red planet.", "Venus"]),
        ("choice", {"choices": ["Venus", "Mars"], "answer": "B"}, ["Mars", "A"]),
    ],
)
def test_each_rule_is_a_flag(cli, inline, reward, row, responses):
    Path("schema.json").write_text(json.dumps(PERSON))
    write_rows("in.jsonl", [{"question": "Which?", **row, "response": each} for each in responses])
    cli("score", "in.jsonl", "--reward", reward, "-o", "out.jsonl")
    assert [each["reward"] for each in read_rows("out.jsonl")] == [1, 0]


@pytest.mark.parametrize(
    ("reward", "answer", "error"),
    [
        ("json", "Ada", "is no JSON object or list"),
        ("json:schema.json", {"age": 3}, "does not fit the schema"),
        ("choice", "Ada", "names no one option"),
        ("math", [1, 2], "should be text or a number"),
    ],
)
def test_references_that_a_reward_cannot_use_are_refused(cli, inline, reward, answer, error):
    Path("schema.json").write_text(json.dumps(PERSON))
    write_rows("in.jsonl", [{"question": "Who?", "answer": answer, "response": "1"}])
    assert error in cli("score", "in.jsonl", "--reward", reward, "-o", "out.jsonl", code=2).err
