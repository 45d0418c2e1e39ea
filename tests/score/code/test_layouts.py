"""Right programs pass and wrong ones fail, under each kind of test that datasets hold."""

import base64
import json
import pickle
import zlib
from pathlib import Path

import pytest
from typer.testing import CliRunner

from ratchet import run_recipe
from ratchet.cli.stages import app
from ratchet.sandbox.sandbox import SandboxFault
from tests.support.code import response_to, scores, verifier
from tests.support.data import write_rows

pytestmark = pytest.mark.slow

NODE = "class Node:\n    def __init__(self, value, next=None):\n        self.value, self.next = value, next\n"
STACK = """
class Empty(IndexError): pass
class Stack(list):
    def push(self, x): self.append(x)
    def top(self):
        if not self: raise Empty("nothing")
        return self[-1]
"""
POINT = """
from dataclasses import dataclass
@dataclass
class P:
    x: int
    def __add__(self, other): return P(self.x + other.x)
def f(x): return P(x + 1)
"""
# The tests, a right program, and a change that makes it wrong.
CASES = {
    "tuples and sets": ("assert f() == ({(1, 2): {3}}, frozenset([b'a']))", "({(1, 2): {3}}, {b'a'})", ("{3}", "[3]")),
    "a tuple is no list": ("assert f() == [1]", "[1]", ("[1]", "(1,)")),
    "big integers": ("assert f() == 7**9000", "7**9000", ("9000", "9000 + 1")),
    "floats": (
        "x = f()\nassert math.isnan(x[0]) and x[1:] == (inf, 0.1, 2j)",
        "1e999 * 0, 1e999, 0.1, 2j",
        (".1", ".11"),
    ),
    "booleans": ("assert f() is True", "True", ("True", "1")),
    "types": ("assert f(int, '1') == (1, str)", "a[0](a[1]), type(a[1])", ("type(a[1])", "int")),
    "matches": ("assert f('ab').group(1) == 'b' and f('b') and not f('c')", "re.search('(b)', a[0])", ("(b)", "(.)")),
    "generators": (
        "import types\nassert isinstance(g := f(), types.GeneratorType) and next(g) + next(g) == 1",
        "(x for x in itertools.count())",
        ("count(", "count(1"),
    ),
    "iterators both ways": (
        "assert list(f(x for x in 'ab')) == ['A', 'B']",
        "map(str.upper, a[0])",
        ("upper", "lower"),
    ),
    "counters": (
        "assert f().most_common(1) == [('a', 2)] and f() == Counter(a=2)",
        "collections.Counter('aa')",
        ("aa", "a"),
    ),
    "mappings": ("assert f() == {1: 2}", "collections.ChainMap({1: 2}, {1: 3})", ("{1: 2}, ", "")),
    "views": ("assert f() == {'a'}", "{'a': 1}.keys()", ("keys", "items")),
    "named tuples": ("assert f().x == 1 and f() == (1,)", "collections.namedtuple('T', 'x')(1)", ("(1)", "(2)")),
    "exact numbers": (
        "assert f() == [Fraction(1, 3), Decimal('0.1')]",
        "[fractions.Fraction(1, 3), decimal.Decimal('0.1')]",
        ("'0.1'", "0.1"),
    ),
    "dates": (
        "assert f().day == 2 and f() == datetime.date(2020, 1, 2)",
        "datetime.date(2020, 1, 2)",
        ("2020", "2021"),
    ),
    "numpy": (
        "assert np.array_equal(f(np.eye(2))[0], [1, 1]) and f(np.eye(2))[1] == 2",
        "a[0].sum(0), a[0].sum()",
        ("sum(0)", "min(0)"),
    ),
    "callbacks": ("assert f(lambda x: x + 1)(2) == 4", "lambda x: a[0](a[0](x))", ("(x))", "(0))")),
    "changed arguments": (
        "x = [[2, 1]]\ny = x[0]\nassert f(x) is x and y == [1, 2]",
        "a[0][0].sort() or a[0]",
        ("a[0][0].sort()", "sorted(a[0][0]) and 0"),
    ),
    "exceptions": (
        "try:\n    f()\n    assert False\nexcept ValueError as error:\n    assert 'Expecting' in str(error)",
        "json.loads('')",
        ("''", "1"),
    ),
    "printing": (
        "import contextlib, io\nwith contextlib.redirect_stdout(io.StringIO()) as out:\n    f()\n"
        "assert out.getvalue() == 'a\\n'",
        "print('a')",
        ("'a'", "'b'"),
    ),
    "a bare comparison": ("f() == 1", "1", ("1", "2")),
    "pytest's style": ("from solution import f\ndef test_one():\n    assert f() == 1", "1", ("1", "2")),
    "unittest's style": (
        "import unittest\nclass T(unittest.TestCase):\n    def test_it(self):\n"
        "        self.assertRaises(KeyError, f)\nif __name__ == '__main__':\n    unittest.main()",
        "{}[1]",
        ("{}", "[]"),
    ),
}
HEAD = "import collections, datetime, decimal, fractions, itertools, json, re\ndef f(*a): return "
CASES = {name: (test, HEAD + right, change) for name, (test, right, change) in CASES.items()} | {
    "a builtin's name": ("assert sum(10, 15) == len('123456')", "def sum(a, b): return 6", ("6", "7")),
    "the program's class": (
        "root = Node(1)\nroot.next = Node(2)\nassert f([root]) == 2",
        NODE + "def f(nodes): return nodes[0].next.value",
        (".next.value", ".value"),
    ),
    "the tests' class, 3000 deep": (
        NODE + "head = None\nfor i in range(3000): head = Node(i, head)\nnew = f(head)\nassert new.next is head",
        NODE + "def f(head): return Node(0, head)",
        ("0, head", "0, head.next"),
    ),
    "methods and own exceptions": (
        "s = Stack()\ntry:\n    s.top()\nexcept Empty:\n    s.push(3)\nassert isinstance(s, Stack) and s.top() == 3",
        STACK,
        ("raise Empty", "raise IndexError"),
    ),
    "equal objects": ("assert f(1) + P(1) == P(3)", POINT, ("x + 1", "x + 2")),
}


@pytest.mark.parametrize("case", CASES)
def test_values_reach_the_tests_as_they_would_in_one_process(case):
    test, right, (old, new) = CASES[case]
    assert scores({"test": test}, right, new.join(right.rsplit(old, 1))) == [1, 0]


SUMS = "a, b = map(int, input().split())\nprint(a + b)"
PACKED = base64.b64encode(zlib.compress(pickle.dumps(json.dumps([{"input": "2 2", "output": "4"}])))).decode()


@pytest.mark.parametrize(
    "row",
    [
        {"input_output": json.dumps({"inputs": ["1 0\n", ["2 2"]], "outputs": ["1\n", ["4"]]})},
        {"public_tests": {"input": ["1 0"], "output": ["1"]}, "private_tests": {"input": ["2 2"], "output": ["4"]}},
        {"public_test_cases": '[{"input": "1 0", "output": "1", "testtype": "stdin"}]', "private_test_cases": PACKED},
        {"tests": [{"input": "1 0", "output": "1 \r\n"}, {"input": "2 2", "output": 4}]},
        {"inputs": ["1 0", "2 2"], "outputs": ["1", "4"]},
        {"reward_model": {"ground_truth": '{"inputs": ["1 0", "2 2"], "outputs": ["1", "4"]}'}},
    ],
)
def test_programs_that_read_their_input(row):
    programs = SUMS, SUMS.replace("+", "-"), f"{SUMS}\nraise ValueError", f"{SUMS}\nprint(4)"
    assert scores(row, *programs, partial_credit=True) == [1, 0.5, 0, 0]
    assert scores(row, programs[1]) == [0]


def test_only_printed_decimals_have_a_tolerance():
    row = {"tests": [{"input": "", "output": "0.333333 10000000"}]}
    printed = ["1 / 3, 10**7", "0.3334, 10**7", "1 / 3, 10**7 + 1", "'nan', 10**7"]
    assert scores(row, *(f"print({each})" for each in printed)) == [1, 0, 0, 0]


@pytest.mark.parametrize(
    "row",
    [
        {"input_output": json.dumps({"fn_name": "f", "inputs": [[1, [2]]], "outputs": [[[1, 2]]]})},
        {"test_cases": [{"input": [1, [2]], "output": [1, 2]}], "entry_point": "f"},
        {
            "public_test_cases": json.dumps([{"input": "1\n[2]", "output": "[1, 2]", "testtype": "functional"}]),
            "metadata": '{"func_name": "f"}',
        },
    ],
)
def test_arguments_and_results_as_data(row):
    programs = "def f(a, b): return (a, *b)", "class Solution:\n    def f(self, a, b): return [a, *b]", "f = max"
    assert scores(row, *programs) == [1, 1, 0]


def test_mbpps_setup_and_the_share_of_tests_passed():
    tests = ["assert f(n) == 1", "assert f(2) == floor(2.5)", "assert f(0) == 0", "assert f(4) == 5"]
    row = {"test_list": tests, "test_setup_code": "n = 1\r\n", "test_imports": ["from math import floor"]}
    assert scores(row, "def f(x): return x * x // x", partial_credit=True) == [0.5]
    check = "def check(candidate):\n    assert True\n    assert candidate(1) == 1\n    assert candidate(2) == 0"
    assert scores({"test": check, "entry_point": "f"}, "f = abs", "def f(x): pass", partial_credit=True) == [0.5, 0]


def test_a_class_that_the_prompt_defines_is_known_on_both_sides():
    check = "def check(candidate):\n    assert candidate(head=Node(1)).next.value == 1"
    row = {"prompt": NODE, "test": check, "entry_point": "Solution().push"}
    assert scores(row, "class Solution:\n    def push(self, head): return Node(0, head)") == [1]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"question": "?"}, "no_tests"),
        ({"test": "assert f(1"}, "are not valid Python"),
        ({"test": "f(1)"}, "assert nothing"),
        ({"test": "def check(candidate): assert candidate(1)"}, "no entry_point"),
        ({"test": "def check(candidate): assert 1", "entry_point": "f"}, "without calling the program"),
        ({"test": "import absent\nassert f(1)"}, "No module named 'absent'). Add it to sandbox.packages"),
        ({"tests": {"inputs": ["1"], "outputs": []}}, "as many inputs as outputs"),
    ],
)
def test_tests_that_cannot_judge_leave_the_response_unscored(row, reason):
    [score] = scores(row, "def f(x): return x")
    assert reason in score


def test_a_fault_of_the_sandbox_is_unscored_and_a_cut_off_response_is_zero(monkeypatch):
    def fail(*_):
        raise SandboxFault("No room.")

    row, reward = {"test": "assert f(1)"}, verifier()
    samples = [response_to(row, "f = abs"), response_to(row, "f = abs", finish_reason="length")]
    assert [each.value for each in reward.score(samples)] == [1, 0]
    monkeypatch.setattr(reward._sandbox, "run_pair", fail)
    assert [each.unscored for each in reward.score(samples)] == ["sandbox: No room.", None]


def test_a_program_that_is_ready_before_its_tests_passes():
    late = ["sh", "-c", f'mkdir {Path.cwd()}/first 2> /dev/null && sleep 0.5; exec "$@"', "sh"]
    row, reward = {"test": "assert f(1)"}, verifier({"wrapper": late}, timeout=2)
    Path("first").rmdir()
    assert [each.value for each in reward.score([response_to(row, "f = abs")])] == [1]


def test_a_run_finds_its_rows_tests(bare, recipe):
    for name, numbers in {"train": range(100, 130), "valid": range(200, 206)}.items():
        rows = [{"prompt": f"def f():\n    'Pick {each}'\n", "test": "assert f() is None"} for each in numbers]
        write_rows(f"{name}.jsonl", rows)
    overrides = ["score.rewards=[{kind: code}]", "iterations=1", "data.prompts_per_iteration=3"]
    scores = run_recipe(recipe, overrides=overrides).table("scores").to_pylist()
    assert {row["unscored"] for row in scores} == {None}
    assert all(row["reward"] == 1 for row in scores if row["response"] in ("1", "2"))
    assert any(row["reward"] for row in scores)


def test_the_score_command_reads_mbpp_with_no_mapping():
    row = {"text": "Write a function that doubles.", "test_list": ["assert twice(2) == 4"], "test_setup_code": ""}
    rows = [row | {"response": f"```python\ndef twice(x): return {value}\n```"} for value in ("2 * x", "x")]
    rows.append(rows[0] | {"test_list": ["assert twice(2) == 4", "assert twice(1) == 0"]})
    Path("in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert CliRunner().invoke(app, ["score", "in.jsonl", "-o", "out.jsonl", "--reward", "code"]).exit_code == 0
    assert [json.loads(line)["reward"] for line in Path("out.jsonl").read_text().splitlines()] == [1, 0, 0]
