"""What becomes of an episode, whatever the model writes and the user's code does."""

from itertools import pairwise

import psutil
import pytest

from ratchet.errors import InputError
from ratchet.store import tables
from tests.support.data import draw
from tests.support.episodes import Table, call, qwen_like, write_code
from tests.support.processes import wait_for

pytestmark = pytest.mark.slow

CODE = '''
import asyncio, os, random, signal, subprocess, time
from pathlib import Path

notes = []

def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One.
        b: Another.
    """
    notes.append(a + b)
    return a + b

async def recall() -> list:
    """The sums so far."""
    await asyncio.sleep(0)
    return notes

def run(code: str) -> str:
    """Evaluates.

    Args:
        code: An expression.
    """
    return eval(code)

def resist():
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    time.sleep(60)

def wait_until(path):
    while not Path(path).exists():
        time.sleep(0.01)

class Counter:
    """As TRL's examples write one."""

    def reset(self, target, **kwargs) -> str:
        self.count, self.target = 0, target
        return f" Reach {target}.<|im_end|>"

    def increment(self, step: int) -> int:
        """Adds to the counter.

        Args:
            step: How much.
        """
        self.count += step
        return self.count

    def get_reward(self) -> float:
        return float(self.count == self.target)

class Game:
    def reset(self, log, at_reset="None"):
        self.log = log
        eval(at_reset)
        return f" {random.random()}"

    def step(self, reply):
        return eval(reply)

    def close(self):
        with open(self.log, "a") as file:
            file.write("closed")

class Blocks:
    def reset(self, **row):
        return [{"type": "text", "text": " Look."}]

    def look(self) -> list:
        """Looks."""
        return [{"type": "text", "text": "A door."}]

    def step(self, reply):
        return "", 1, True

def undocumented(a):
    pass
'''

QUOTED = '''
from __future__ import annotations
from functools import cache
from typing import Literal

@cache
def pick(side: Literal["left", "right"]):
    """Picks.

    Args:
        side: Which.
    """
    return side
'''


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder, made = qwen_like(tmp_path_factory.mktemp("episodes")), []
    (folder / "code.py").write_text(CODE)

    def table(*tools, environment=None, **generate):
        generate |= {"tools": [f"{folder}/code.py:{name}" for name in tools]}
        made.append(Table(folder, environment=environment and f"{folder}/code.py:{environment}", **generate))
        return made[-1]

    yield table
    for each in made:
        each.episodes.close()


@pytest.fixture(scope="module")
def tools(table):
    return table("add", "recall", "run", max_turns=4, max_tool_output=200, tool_timeout=2, max_new_tokens=400)


@pytest.fixture(scope="module")
def game(table):
    return table(environment="Game", max_turns=3, tool_timeout=2, max_new_tokens=60, max_total_tokens=400)


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


def results(sample):
    return [message["content"] for message in sample.transcript if message["role"] != "assistant"]


def test_tools_answer_in_order_and_share_their_file_within_an_episode_only(tools):
    for _ in range(2):
        sample = tools.play(call("add", a=1, b=2) + call("add", a=3, b="4"), call("recall"), "Done.")
        assert results(sample) == ["3", "7", "[3, 7]"]
    assert (sample.response, sample.finish_reason, sample.turns, sample.tool_calls) == ("Done.", "stop", 3, 3)
    assert sample.tool_errors == 0 and len(sample.logprobs) == len(sample.token_ids)
    assert all(later.startswith(earlier) for earlier, later in pairwise(tools.seen(sample)))
    [stored] = tables.decode(tables.encode("samples", [sample]))
    assert vars(stored) | {"origin": "sampled"} == vars(sample)


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (call("subtract", a=1), "unknown tool 'subtract'. The tools are: add, recall, run."),
        (call("add", a=1), "b: Missing required argument"),
        (call("add", a="one", b=2, c=3), "a: Input should be a valid integer"),
        ('<tool_call>{"name": "add", "arguments": {"a": 1,</tool_call>', "cannot be read: Expecting"),
        ('<tool_call>{"name": "add", "arguments": [1]}</tool_call>', "its arguments as an object"),
        ('<tool_call>{"name": "run", "arguments": {"code": "\\ud800"}}</tool_call>', "cannot be read"),
        (call("run", code="1 / 0"), "ZeroDivisionError: division by zero"),
        (call("run", code="exit(3)"), "SystemExit: 3"),
        (call("run", code="os._exit(1)"), "run crashed."),
        (call("run", code="time.sleep(60)"), "run timed out after 2 s."),
        (call("run", code="resist()"), "run timed out after 2 s."),
    ],
)
def test_a_failed_call_goes_back_to_the_model_which_can_try_again(tools, reply, error):
    sample = tools.play(reply, call("add", a=1, b=1), "2")
    assert error in tools.seen(sample)[1] and results(sample)[0].startswith("Error: ") and results(sample)[1] == "2"
    assert (sample.finish_reason, sample.fault, sample.tool_calls, sample.tool_errors) == ("stop", None, 2, 1)


def test_long_output_keeps_both_ends_and_says_what_is_cut(tools):
    [result] = results(tools.play(call("run", code="'a' * 500 + 'z' * 500 + chr(0xD800)"), "So."))
    assert result == f"{'a' * 100}\n[... 801 characters cut ...]\n{'z' * 99}?"


def test_what_a_tool_starts_ends_with_its_episode(tools):
    [pid] = results(tools.play(call("run", code="subprocess.Popen(['sleep', '60']).pid"), "So."))
    wait_for(lambda: not psutil.pid_exists(int(pid)) or psutil.Process(int(pid)).status() == "zombie")


def test_limits_are_named_endings(tools, game, log):
    sample = tools.play(*[call("recall")] * 4)
    assert (sample.finish_reason, sample.turns, sample.tool_calls, sample.finished) == ("max_turns", 4, 4, False)
    sample = tools.play(call("add", a=1, b=2) + "!" * 400)
    assert (sample.finish_reason, sample.turns, sample.tool_calls) == ("length", 1, 0)
    sample = game.play("'x' * 400, 0.5, False", row={"log": log})
    assert (sample.finish_reason, sample.turns, sample.environment_reward) == ("context", 1, 0.5)
    [outcome] = game.shards(None, [[draw("?" * 400)]])
    assert outcome.drop_counts == {"prompt_too_long": 1}


def test_a_slow_tool_holds_up_no_other_episode(tools, tmp_path):
    def script(text):
        if "<tool_response>\n" in text:
            return "So."
        if "slow" in text:
            return call("run", code=f"wait_until('{tmp_path}/last')")
        return call("run", code=f"Path('{tmp_path}/last').touch()" if "last" in text else "1")

    shards = [[draw("slow", 0), draw("quick", 1)], [draw("quick", 2)], [draw("last", 3)]]
    samples = [sample for outcome in tools.shards(script, shards) for sample in outcome.kept]
    assert [(sample.draw, sample.tool_errors) for sample in samples] == [(0, 0), (1, 0), (2, 0), (3, 0)]


def test_the_built_in_tool_runs_python_in_the_sandbox(tools):
    python = Table(tools.chat.model.path, tools=["python"], tool_timeout=1)
    programs = "print(6 * 7)", f"open({__file__!r})", "import time; time.sleep(3)"
    sample = python.play(*(call("python", code=each) for each in programs), "42")
    python.episodes.close()
    assert results(sample)[0] == "42" and "FileNotFoundError" in results(sample)[1]
    assert "ran for more than 1 s" in results(sample)[2] and sample.tool_errors == 2


def test_quoted_hints_are_those_of_each_tools_own_file_and_a_tool_may_be_cached(tools):
    write_code(QUOTED)
    both = Table(tools.chat.model.path, tools=["code.py:pick", tools.chat.recipe.generate.tools[0].function])
    sample = both.play(call("pick", side="left") + call("pick", side="up"), "So.")
    both.episodes.close()
    assert results(sample) == ["left", "Error: side should be one of ['left', 'right']."]


def test_a_trl_environment_works_unchanged(table):
    counter = table(environment="Counter")
    sample = counter.play(call("increment", step=2), call("increment", step=3), "There.", row={"target": 5, "id": 1})
    assert (sample.environment_reward, results(sample)) == (1.0, ["2", "5"])
    assert [tool["function"]["name"] for tool in sample.tools] == ["increment"]
    assert sample.prompt == "Pick 100 Reach 5.<|im_end|>" and sample.prompt in counter.seen(sample)[0]
    assert sample.prompt_token_ids.count(counter.chat.end_ids[0]) == 2  # the system's and the user's
    assert counter.play(call("increment", step=2), "There.", row={"target": 5}).environment_reward == 0.0


def test_text_may_come_in_blocks_and_a_game_that_is_never_answered_earns_nothing(table):
    sample = table(environment="Blocks", max_turns=2).play(call("look"), call("look"))
    assert (sample.prompt, results(sample)) == ("Pick 100 Look.", ["A door."])
    assert (sample.finish_reason, sample.environment_reward) == ("max_turns", 0)


def test_step_answers_as_the_user_and_its_rewards_add_up(game, log):
    sample = game.play("<think>Hm.</think>'Go on', 0.25, False", "'Over', 1, True", row={"log": log})
    assert [message["role"] for message in sample.transcript] == ["assistant", "user", "assistant"]
    assert (results(sample), sample.environment_reward, sample.finished) == (["Go on"], 1.25, True)
    assert log.read_text() == "closed"


@pytest.mark.parametrize(
    ("at_reset", "reply", "fault", "closes"),
    [
        ("1 / 0", "", "environment_error: reset raised ZeroDivisionError: division by zero (code.py, line", True),
        ("0", "1 / 0", "environment_error: step raised ZeroDivisionError", True),
        ("0", "time.sleep(60)", "environment_timeout: step timed out after 2 s.", True),
        ("0", "'Go on'", "wrong_type: step should return (observation, reward, done), not 'Go on'", True),
        ("0", "'', float('nan'), True", "wrong_type: step should return a finite number", True),
        ("0", "os._exit(0)", "environment_crash: the episode's process ended in step.", False),
    ],
)
def test_a_broken_environment_is_a_fault_and_is_still_closed(game, log, at_reset, reply, fault, closes):
    sample = game.play(reply, row={"log": log, "at_reset": at_reset})
    assert sample.fault.startswith(fault) and sample.finish_reason == "broken"
    assert log.exists() == closes


def test_a_draws_episodes_start_alike_and_then_have_their_own_luck(table, log):
    def played():
        replies = lambda text: "'', 0, True" if text.count("assistant") > 1 else "str(random.random()), 0, False"  # noqa: E731
        [outcome] = game.shards(replies, [[draw(number=number, row={"log": log}) for number in range(2)]])
        return [(sample.prompt, *results(sample)) for sample in outcome.kept]

    game = table(environment="Game", n=2)
    prompts, observations = zip(*(first := played()), strict=True)
    assert prompts[0] == prompts[1] != prompts[2] == prompts[3] and len(set(observations)) == 4
    assert played() == first


def test_abandoned_episodes_are_closed(game, log):
    script = lambda text: "'', 0, True" if "quick" in text else "time.sleep(0.5) or ('', 0, False)"  # noqa: E731
    shards = game.shards(script, [[draw("quick", row={"log": "/dev/null"})], [draw("slow", row={"log": log})]])
    next(shards)
    shards.close()
    wait_for(log.exists)


def test_storage_grows_in_line_with_the_tokens(table, log):
    sample = table(environment="Game", max_turns=40).play(*["'Go on', 0, False"] * 40, row={"log": log})
    stored = len(sample.prompt_token_ids) + len(sample.token_ids) + sum(len(each.added) for each in sample.calls)
    last = sample.calls[-1]
    assert sample.turns == 40 and stored == last.kept + len(last.added) + len(sample.token_ids) - last.start


@pytest.mark.parametrize(
    ("names", "environment", "message"),
    [
        (["undocumented"], None, "The tool 'undocumented' needs type hints, and a docstring"),
        (["ad"], None, "has no function 'ad'. Did you mean 'add'?"),
        (["add", "add"], None, "Two tools are named 'add'"),
        ([], "add", "must be a class with a reset method"),
    ],
)
def test_code_that_cannot_be_played_is_refused(table, names, environment, message):
    with pytest.raises(InputError, match=message):
        table(*names, environment=environment).play()
