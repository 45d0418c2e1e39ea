"""Rows that are shaped as those of public datasets are."""

import json

import pytest

from tests.support.code import scores

pytestmark = pytest.mark.slow

EVALPLUS = """
import numpy as np
from math import inf

def assertion(out, exp, atol):
    if isinstance(exp, float):
        assert np.allclose(out, exp, atol=1e-6)
    else:
        assert out == exp, f"out: {out}, exp: {exp}"
"""
LOOP = "for i, (inp, exp) in enumerate(zip(inputs, results)):\n    assertion({}(*inp), exp, 0)\n"


def test_a_loop_over_cases_gives_the_share_of_them():
    test = f"{EVALPLUS}\ninputs = [[1], [2], [0], [inf]]\nresults = [1, 4, 0, inf]\n{LOOP.format('square')}"
    programs = [f"def square(x): return {value}" for value in ("x * x", "x", "x**3 / x", "None")]
    assert scores({"test": test}, *programs, partial_credit=True) == [1, 0.75, 0.5, 0]
    assert scores({"test": test}, *programs[:2]) == [1, 0]


def test_a_program_gains_no_credit_by_choosing_how_often_a_loop_runs():
    test = "got = f()\nfor each, wanted in zip(got, 'abcd', strict=True):\n    assert each == wanted"
    assert scores({"test": test}, "def f(): return 'abcd'", "def f(): return 'a'", partial_credit=True) == [1, 0]


def test_a_helper_may_be_given_the_result_of_a_function_with_a_builtins_name():
    test = f"{EVALPLUS}\ninputs = [[10, 15]]\nresults = [6]\n{LOOP.format('sum')}"
    assert scores({"test": test}, "def sum(a, b): return 6", "def sum(a, b): return 7") == [1, 0]


@pytest.mark.parametrize(
    "test",
    [
        "x = [3, 1, 2]\nassert f(x) == sorted(x)",
        "x = [3, 1, 2]\ngot = f(x=x)\nwanted = sorted(x)\nassert got == wanted",
        "x = [3, 1, 2]\nassert f(x) == [each for each in (1, 2, 3) if each in x]",
        "def fits(got, given): return got == sorted(given)\nfor x in [[3, 1, 2]]:\n    assert fits(f(x), x)",
        "import unittest\nclass T(unittest.TestCase):\n    def test(self):\n        x = [3, 1, 2]\n"
        "        self.assertEqual(f(x), sorted(x))",
        f"{EVALPLUS}\ndef ref_func(x): return sorted(x)\ndef check(candidate):\n    for inp in [[[3, 1, 2]]]:\n"
        "        assertion(candidate(*inp), ref_func(*inp), 0)",
    ],
)
def test_a_program_cannot_change_what_the_expected_value_is_computed_from(test):
    trick, drains = "def f(x): return x.clear() or []", "def f(x): return sorted(x.pop() for _ in range(len(x)))"
    assert scores({"test": test, "entry_point": "f"}, drains, trick) == [1, 0]


@pytest.mark.parametrize(
    ("test", "right", "wrong"),
    [
        ("f(x)\nassert str(x) == '[1, 2, 3]'", "x.sort()", "sorted(x)"),
        ("k = f(x)\nassert sorted(x[:k]) == [1, 3]", "x.remove(1) or x.insert(0, 1) or 2", "1"),
        ("assert f(x) == 2\nassert len(x) == 2", "x.pop()", "x[-1]"),
        ("assert f(x) == 2\nassert f(x) == 1", "x.pop()", "x[-1]"),
        ("assert f(x) == sorted(x)\nassert x == [3, 1, 2]", "sorted(x)", "x.sort() or x"),
        ("got = f(x)\nassert got is x and got == sorted(x)", "x.sort() or x", "sorted(x)"),
    ],
)
def test_tests_that_look_at_an_argument_see_its_changes(test, right, wrong):
    assert scores({"test": f"x = [3, 1, 2]\n{test}"}, *(f"def f(x): return {each}" for each in (right, wrong))) == [
        1,
        0,
    ]


def test_the_tests_own_time_is_not_the_programs():
    busy = "import time\nwhile time.process_time() < 0.8: pass\n"
    assert scores({"test": f"{busy}assert f() == 1"}, f"{busy}def f(): return 1", timeout=1.3) == [1]


def test_a_function_for_a_judges_site_has_the_imports_that_such_sites_give():
    question = "Count the kinds.\n```python\nfrom solution import kinds\nexample = kinds([1])\n```"
    row = {"prompt": question, "input_output": json.dumps({"fn_name": "kinds", "inputs": [[[5, 5]]], "outputs": [1]})}
    program = """
class Solution:
    @lru_cache(None)
    def same(self, count): return int(math.sqrt(count * count))
    def kinds(self, numbers: List[int]) -> Optional[int]:
        heapify(numbers)
        return self.same(len(Counter(numbers)))
"""
    assert scores(row, program, program.replace("Counter(", "deque(")) == [1, 0]


def test_a_script_need_call_only_methods():
    assert scores({"tests": [{"input": "a", "output": "a"}]}, "import sys\nsys.stdout.write(sys.stdin.read())") == [1]
