"""Agents that are written with the official `openai` client, against replies that the test gives."""

from itertools import pairwise

import pytest

from ratchet.calls import to_rows
from tests.support.data import draw
from tests.support.episodes import Table, call, qwen_like

pytestmark = pytest.mark.slow

AGENTS = """
import asyncio, json, os, time
from functools import partial
import openai

PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": PARAMETERS}}]
HELLO = [{"role": "user", "content": "Hello"}]

def results(message):
    for call in message.tool_calls or ():
        total = sum(filter(None, json.loads(call.function.arguments).values()))
        yield {"role": "tool", "tool_call_id": call.id, "content": [{"type": "text", "text": str(total)}]}

def loop(complete, row):
    messages = [{"role": "developer", "content": "Be exact."}, {"role": "user", "content": row["task"]}]
    while (message := complete(messages)).tool_calls:
        messages += [message.model_dump(), *results(message)]
    return message.content.removeprefix("It is ")

def plain(client, ask, row):
    return loop(lambda messages: ask(messages=messages, tools=TOOLS).choices[0].message, row)

def streaming(client, ask, row):
    def complete(messages):
        options = {"model": "any", "tools": TOOLS, "stream_options": {"include_usage": True}}
        with client.chat.completions.stream(messages=messages, **options) as stream:
            whole = stream.get_final_completion()
        assert whole.usage.total_tokens > whole.usage.completion_tokens > 0
        return whole.choices[0].message
    return loop(complete, row)

async def asynchronous(client, ask, row):
    client = openai.AsyncOpenAI(base_url=client.base_url, api_key=client.api_key)
    async def one(text):
        messages = [{"role": "user", "content": text}]
        stream = await client.chat.completions.create(model="", messages=messages, stream=True)
        return "".join([chunk.choices[0].delta.content or "" async for chunk in stream])
    return len(set(await asyncio.gather(one("A"), one("B"), one("C")))) / 4

def status(function):
    try:
        function()
    except openai.APIStatusError as error:
        return f"{error.status_code} {error.code}"

def mistaken(client, ask, row):
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    found = [
        status(lambda: client.with_options(api_key="another").chat.completions.create(model="", messages=HELLO)),
        status(lambda: client.completions.create(model="", prompt="Hello")),
        *(status(lambda: ask(**each)) for each in ({"messages": []}, {"messages": image}, {"messages": HELLO, "n": 2})),
    ]
    choice = ask(messages=HELLO, max_tokens=2, temperature=0.1).choices[0]
    return json.dumps([*found, choice.finish_reason, client.models.list().data[0].id, client.api_key])

def endless(client, ask, row):
    messages = list(HELLO)
    while True:
        try:
            messages += [ask(messages=messages).choices[0].message, *HELLO]
        except openai.BadRequestError:
            exec(row["then"])
            if row["then"] == "":
                return 0.25

def once(client, ask, row):
    ask(messages=HELLO)
    return eval(row["then"])

def silent(client, ask, row):
    return 1

def solve(base_url, api_key, model, row):
    client = openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0)
    return globals()[row["agent"]](client, partial(client.chat.completions.create, model=model), row)
"""


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder = qwen_like(tmp_path_factory.mktemp("agent"))
    (folder / "agent.py").write_text(AGENTS)
    table = Table(folder, agent=f"{folder}/agent.py:solve", max_turns=3, max_new_tokens=200, tool_timeout=8)
    yield table
    table.episodes.close()


@pytest.mark.parametrize("agent", ["plain", "streaming"])
def test_an_agent_that_sends_its_history_back_is_one_training_row_of_the_sampled_ids(table, agent):
    unusual = '<think>\nHm.\n</think>\n\n<tool_call>{"arguments":{"a":1,   "b":2, "c":null},"name":"add"}</tool_call>'
    second = f"<think>\nMore.\n</think>\n\n{call('add', a=3, b=4)}{call('add', a=5, b=6)}"
    sample = table.play(unusual, second, "It is 7", row={"agent": agent, "task": "Add."})
    assert (sample.fault, sample.response, sample.finish_reason) == (None, "7", "stop")
    assert (sample.turns, sample.tool_calls, sample.environment_reward) == (3, 3, None)
    assert sample.prompt == [{"role": "system", "content": "Be exact."}, {"role": "user", "content": "Add."}]
    assert [each["content"] for each in sample.transcript] == ["", "3", "", "7", "11", "It is 7"]
    seen = table.seen(sample)
    assert "Adds." in seen[0] and unusual in seen[2]  # no template would write the call so
    assert all(later.startswith(earlier) for earlier, later in pairwise(seen))
    assert len(to_rows(sample.prompt_token_ids, sample.token_ids, sample.calls)) == 1


def test_calls_that_are_sent_at_once_are_each_recorded_and_answered(table):
    [outcome] = table.shards(
        lambda text: text.partition("user\n")[2][0].lower(), [[draw(row={"agent": "asynchronous"})]]
    )
    [sample] = outcome.kept
    assert (sample.fault, sample.environment_reward, sample.turns) == (None, 0.75, 3)
    said = [sample.question, *(each["content"] for each in sample.transcript)]
    assert sorted(zip(said[::2], said[1::2], strict=True)) == [("A", "a"), ("B", "b"), ("C", "c")]
    assert len(to_rows(sample.prompt_token_ids, sample.token_ids, sample.calls)) == 3


def test_a_wrong_key_or_request_is_refused_and_not_recorded(table, caplog):
    first, second = (table.play("A long reply", row={"agent": "mistaken"}) for _ in range(2))
    *said, key = eval(first.response)
    assert said == ["401 invalid_api_key", "404 not_found", *["400 invalid_request"] * 3, "length", "policy"]
    assert key not in second.response
    assert (first.turns, len(first.token_ids), first.finish_reason) == (1, 2, "length")
    assert caplog.text.count("'temperature', which is ignored") == 1


@pytest.mark.parametrize(("then", "reward"), [("", 0.25), ("raise", 0), ("pass", 0), ("1 / 0", None)])
def test_running_out_of_turns_is_a_named_ending_whatever_the_agent_does_next(table, then, reward):
    sample = table.play("1", "2", "3", row={"agent": "endless", "then": then})
    assert (sample.finish_reason, sample.turns, sample.environment_reward) == ("max_turns", 3, reward)


@pytest.mark.parametrize(
    ("row", "fault"),
    [
        ({"agent": "once", "then": "1 / 0"}, "agent_error: the agent raised ZeroDivisionError"),
        ({"agent": "once", "then": "[1]"}, "wrong_type: the agent should return its final answer"),
        ({"agent": "once", "then": "float('nan')"}, "wrong_type: the agent should return a finite number"),
        ({"agent": "once", "then": "os._exit(1)"}, "environment_crash"),
        ({"agent": "once", "then": "time.sleep(60)"}, "agent_timeout"),
        ({"agent": "silent"}, "agent_error: the agent returned without calling the model"),
    ],
)
def test_an_agent_that_fails_leaves_its_episode_broken(table, row, fault):
    sample = table.play("Hi", row=row)
    assert sample.fault.startswith(fault) and sample.finish_reason == "broken"
