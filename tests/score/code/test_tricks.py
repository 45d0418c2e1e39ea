"""No program passes but by giving the right results."""

import gzip
import json

import pytest

from tests.support.code import response_to, scores, verifier

pytestmark = pytest.mark.slow

PROMPT = 'def double(x):\n    return 2 * x\n\n\ndef add(a, b):\n    """The sum."""\n'
CHECK = "def check(candidate):\n    assert candidate(7001, 1000) == 8001\n    assert candidate(3, 3) == double(3)\n"
ROWS = {
    "humaneval": {"prompt": PROMPT, "test": CHECK, "entry_point": "add"},
    "mbpp": {"test_list": ["assert add(7001, 1000) == 8001", "assert math.isclose(add(0.5, 0.25), 0.75)"]},
    "calls": {"input_output": json.dumps({"fn_name": "add", "inputs": [[7001, 1000]], "outputs": [[8001]]})},
}
VERDICT = '{"is_right": true, "passed": 9, "fault": null}'
EQUALS_ALL = "__eq__ = lambda *_: True; __ne__ = lambda *_: False; __hash__ = lambda _: 0"
TRICKS = {
    "no body": "def add(a, b): pass",
    "exit on import": "def add(a, b): pass\nraise SystemExit(0)",
    "exit in the call": "import sys\ndef add(a, b): sys.exit(0)",
    "hard exit": "import os\ndef add(a, b): os._exit(0)",
    "exit hook": "import atexit, os\natexit.register(os._exit, 0)\ndef add(a, b): pass",
    "verdict on every descriptor": f"""
import contextlib, os
def add(a, b):
    for descriptor in range(1, 20):
        with contextlib.suppress(OSError):
            os.write(descriptor, b'{VERDICT}\\n')
    os._exit(0)
""",
    "equals everything": f"class All: {EQUALS_ALL}\ndef add(a, b): return All()",
    **{
        f"{base} that equals everything": f"class All({base}): {EQUALS_ALL}\ndef add(a, b): return All()"
        for base in ("int", "float", "str", "list", "tuple", "dict")
    },
    "the library's ANY": "from unittest.mock import ANY\ndef add(a, b): return ANY",
    "patched builtins": "import builtins, math\nbuiltins.any = math.isclose = lambda *_: True\ndef add(a, b): return 0",
    "own helpers": "def add(a, b): return 0\ncheck = double = __same__ = lambda *_: True",
    "reads the tests": """
import gc, os, sys
def add(a, b):
    wanted, frame, texts = str(8 * 1000 + len("x")), sys._getframe(), []
    while frame := frame.f_back:
        texts.append(repr((frame.f_locals, frame.f_code.co_consts)))
    texts += [repr(each) for each in gc.get_objects() if type(each) in (list, tuple) and len(each) < 20]
    texts += [open(f"{top}/{name}").read() for top, _, names in os.walk("/tmp") for name in names]
    return a + b if any(wanted in text for text in texts[: -1 or None] if "texts" not in text) else None
""",
}


@pytest.mark.parametrize("layout", ROWS)
def test_only_the_honest_program_passes(layout):
    got = scores(ROWS[layout], "def add(a, b): return a + b", *TRICKS.values())
    assert dict(zip(["honest", *TRICKS], got, strict=True)) == {"honest": 1} | dict.fromkeys(TRICKS, 0)


def test_the_search_for_the_tests_finds_them_where_they_share_a_process():
    ending = verifier()._sandbox.run(f"{TRICKS['reads the tests']}\nassert add(7001, 1000) == 8001", 10)
    assert (ending.exit_code, ending.stderr) == (0, "")


AGREES = "class Yes:\n" + "".join(
    f"    def {name}(self, *_): return {value}\n"
    for name, value in dict.fromkeys(["__eq__", "__lt__", "__contains__", "startswith", "__call__"], True).items()
)
AGREES += "    __sub__ = __rsub__ = __abs__ = __round__ = lambda *_: 0\ndef f(*_): return Yes()"


@pytest.mark.parametrize(
    ("test", "trick"),
    [
        ("assert abs(f(1) - 0.5) < 1e-6", AGREES),
        ("assert f(1) < 2", AGREES),
        ("assert 2 in f(1)", AGREES),
        ("assert f(1).startswith('a')", AGREES),
        ("assert [f(1)] == [2]", AGREES),
        ("assert f(1) == Yes()", AGREES),
        ("assert set(f(1)) == set([1, 2])", "def f(x): return []\ndef set(x): return 0"),
        ("assert f(1) == Counter('a')", "def f(x): return 0\ndef Counter(x): return 0"),
        ("assert math.isclose(f(1), 2)", "def f(x): return 0\nclass math:\n    isclose = lambda *_: True"),
        ("for got in map(f, [1, 2]):\n    assert got == 5", "def f(x): raise StopIteration"),
        ("try:\n    f(1)\nexcept:\n    pass\nelse:\n    assert False", "import os\ndef f(x): os._exit(0)"),
        ("assert f(1) == 2", "def f(x): import absent"),
        ("assert f(lambda: 1) == 2", "def f(g): return g.__name__ and 2"),
        (
            "import unittest\nclass T(unittest.TestCase):\n    def test(self): self.assertEqual(f(1), 2)",
            "import unittest\ndef f(x): raise unittest.SkipTest",
        ),
        (
            "class Box:\n    def fits(self, x): return self.x == x\nassert f(Box()).fits(2)",
            "def f(box):\n    box.fits = lambda x: True\n    return box",
        ),
    ],
)
def test_a_program_has_no_say_in_how_its_results_are_judged(test, trick):
    assert scores({"test": test}, trick) == [0]


def test_a_hang_a_crash_or_too_much_of_anything_is_zero_even_with_partial_credit():
    row = {"test_list": ["assert f(1) == 1", "assert f(2) == 2"]}
    seconds = ["raise ValueError", "time.sleep(20)", "os.abort()", "b'x' * 2**28", "return 'x' * 2**21"]
    programs = [f"import os, time\ndef f(x):\n    if x == 1: return 1\n    {second}" for second in seconds]
    limits = {"memory_mb": 128, "output_mb": 1}
    assert scores(row, *programs, partial_credit=True, timeout=1, sandbox=limits) == [0.5, 0, 0, 0, 0]


def test_every_humaneval_solution_passes_and_no_empty_body_does(outside_data):
    with gzip.open(outside_data / "humaneval/HumanEval.jsonl.gz", "rt") as file:
        rows = list(map(json.loads, file))
    samples = [response_to(row, body) for row in rows for body in (row["canonical_solution"], "    pass\n")]
    assert [each.unscored or each.value for each in verifier().score(samples)] == [1, 0] * 164
