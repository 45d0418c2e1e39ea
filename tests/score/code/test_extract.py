"""Which program a response holds, and which rows are refused. Nothing here needs a sandbox."""

import pytest

from ratchet import InputError
from ratchet.files.cells import Line
from ratchet.files.columns import to_prompt
from ratchet.preflight.tests import check_tests
from ratchet.preflight.unused import unused_settings
from ratchet.recipe.rewards import CodeReward
from ratchet.recipe.sources import Source
from ratchet.score.code.extract import definitions_in, script_in
from ratchet.score.code.plan import plan
from ratchet.score.code.suites import Script
from tests.support.code import response_to, scores
from tests.support.data import settings

PROMPT = 'from typing import List\n\n\ndef f(x: List[int]):\n    """Its sum."""\n'
PLAN = plan(Script("def check(candidate): assert candidate([1, 2]) == 3", "f"), PROMPT)
RIGHT, WRONG = "def f(x: List[int]):\n    return sum(x)\n", "def f(x):\n    return 0\n"
BODY = "total = sum(x)\nreturn total"


def result_of(response):
    if (sources := definitions_in(response, PLAN)) is None:
        return None
    namespace = {"__name__": "solution"}
    for source in sources:
        exec(source, namespace)
    return namespace["f"]([1, 2])


@pytest.mark.parametrize(
    "response",
    [
        RIGHT,
        f"Sure:\n```python\n{RIGHT}```\nUse it so:\n```python\nprint(f(input()))\n```\n```\n3\n```",
        f"```py\n{WRONG}```\nNo, rather:\n```Python3\n{RIGHT}```",
        f"```bash\npip install x\n```\n```\n{RIGHT}```\n```python\nfrom solution import f\nf([])\n```",
        f"```python\n{RIGHT}",
        f"Here: ```python\n{RIGHT.rstrip()}```",
        f"```python\r\n{RIGHT}```\r\n".replace("):\n", "):\r\n"),
        "1. Write:\n   ```python\n   def f(x):\n       return sum(x)\n   ```",
        "```\nimport math\nimport absent\ndef g(x): return math.fsum(x)\n```\n```\ndef f(x): return g(x)\n```",
        f"Here is the function:\n\n{RIGHT}\nIt adds them up.\nThat's all.",
        f"<answer>\n{RIGHT}</answer>",
        f'{RIGHT}\nEXAMPLE = """\n```python\n{WRONG}```\n"""',
        f"{RIGHT}\nif __name__ == '__main__':\n    exit()",
        "    total = sum(x)\n    return total\n",
        "    return sum(x)\n\n\nThis adds them.",
        "    return sum(x)\n```\nThis adds them.",
        "total = sum(x)\n    return total",
        BODY,
        f"The body:\n```python\n{BODY}\n```",
        "    def g(x):\n        return sum(x)\n    return g(x)",
        "    def f(x):\n        return sum(x)\n    return f(x)",
    ],
)
def test_the_program_is_found(response):
    assert result_of(response) == 3


def test_the_last_try_counts_and_prose_is_no_program():
    assert result_of(f"```python\n{RIGHT}```\n```python\n{WRONG}```") == 0
    assert [result_of(each) for each in ("", "I cannot do that.", "```js\nconst f = x => 3\n```", "\0")] == [None] * 4


def test_a_script_is_told_from_the_examples_around_it():
    assert script_in("```python\nprint(input())\n```\nGiven\n```\n3\n```\nor\n```\nprint(3)\n```") == "print(input())\n"
    assert script_in("```\n1 2\n```") is None


def test_a_draft_in_the_reasoning_is_not_the_program():
    row, draft = {"test": "assert f([1, 2]) == 3"}, "```python\nf = sum\n```"
    responses = f"<think>{draft}</think>I give up.", f"<think>no</think>{draft}"
    assert scores(row, *responses, sandbox={"wrapper": "none"}) == [0, 1]


@pytest.mark.parametrize("column", ["text", "prompt"])
def test_mbpps_prompt_shows_its_first_test_once(column):
    row, source = (
        {column: "Double it.", "test_list": ["assert twice(2) == 4", "assert twice(3) == 6"]},
        Source(path="a"),
    )
    prompt = to_prompt(Line("", row), source, 0).prompt
    assert prompt == "Double it.\nYour code should pass this test:\nassert twice(2) == 4"
    assert to_prompt(Line("", row | {"prompt": prompt}), source, 0).prompt == prompt


@pytest.mark.parametrize("columns", [("question", "input_output"), ("question_content", "public_test_cases")])
def test_the_prompt_shows_the_starter_code_once(columns):
    row, source = dict(zip(columns, ["Double it.", "[]"], strict=True)), Source(path="a")
    assert to_prompt(Line("", row | {"starter_code": ""}), source, 0).prompt == "Double it."
    row["starter_code"] = "\ndef twice(x):\n\t"
    prompt = to_prompt(Line("", row), source, 0).prompt
    assert prompt == "Double it.\nStart from this code:\n```python\ndef twice(x):\n```"
    assert to_prompt(Line("", row | {"prompt": prompt}), source, 0).prompt == prompt


def test_rows_without_usable_tests_are_refused_before_any_work():
    good, bad, bare = (response_to(row, "") for row in ({"test": "assert f()"}, {"test": "f("}, {"checks": "?"}))
    reward = CodeReward(kind="code", name="code")
    assert check_tests(reward, [good], "'a'") == []
    assert len(check_tests(reward, [good, bad, bare], "'a'")) == 2
    with pytest.raises(InputError, match=r"needs tests, and 'a' has none\. Its columns: checks"):
        check_tests(reward, [bare], "'a'")
    with pytest.raises(InputError, match="the tests of a:0 are not valid Python"):
        check_tests(reward, [bad], "'a'")


def test_a_sandbox_that_nothing_uses_gets_a_notice():
    def notices(kind):
        return unused_settings(settings(score={"rewards": [{"kind": kind}]}, sandbox={"memory_mb": 99}), "score")

    assert "sandbox is ignored without a code reward or the python tool." in notices("math")
    assert not [each for each in notices("code") if "sandbox" in each]


def test_the_python_tool_uses_the_sandbox():
    recipe = settings(generate={"tools": ["python"]}, sandbox={"memory_mb": 99})
    assert not [each for each in unused_settings(recipe, "generate") if "sandbox" in each]
