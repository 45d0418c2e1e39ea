"""The text that wraps a user's turn, and its placeholders."""

import re
from collections.abc import Callable
from typing import Annotated

from pydantic import AfterValidator

PROMPT = "prompt"
_NAME = r"[^\W\d][\w.-]*(?: [\w.-]+)*"
# The braces of JSON and of LaTeX's commands need no escaping.
_PLACEHOLDER = re.compile(rf"\\[a-zA-Z]{{2,}}(?:\{{(?!{PROMPT}\}})[^{{}}]*\}})+|\{{(\{{{_NAME}\}})\}}|\{{({_NAME})\}}")


def columns_in(instruction: str) -> list[str]:
    return list(dict.fromkeys(name for _, name in _PLACEHOLDER.findall(instruction) if name not in ("", PROMPT)))


def around_the_prompt(instruction: str, text_of: Callable[[str], str]) -> tuple[str, str]:
    """What goes before the prompt and after it. Braces in a column's text stay text."""
    place = next(each for each in _PLACEHOLDER.finditer(instruction) if each[2] == PROMPT)
    before, after = (
        _PLACEHOLDER.sub(lambda each: text_of(each[2]) if each[2] else each[1] or each[0], part)
        for part in (instruction[: place.start()], instruction[place.end() :])
    )
    return before, after


def escaped(text: str) -> str:
    return re.sub(rf"\{{{_NAME}\}}", r"{\g<0>}", text)


def _has_the_prompt(instruction: str) -> str:
    if [name for _, name in _PLACEHOLDER.findall(instruction)].count(PROMPT) != 1:
        raise ValueError("it needs {prompt} once, where the user's turn goes")
    return instruction


Instruction = Annotated[str, AfterValidator(_has_the_prompt)]
