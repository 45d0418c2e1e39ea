"""Finds the program in a response. There is only ever one, so several tries in a response gain nothing."""

import ast
import re
import textwrap
from collections.abc import Iterator

from ratchet.score.code.plan import Plan
from ratchet.score.code.syntax import Definition, Import, bound, called, fenced, parse

_STARTS_CODE = re.compile(r"^(?:(?:async )?def \w+ ?\(|class \w+[(:]|import \w|from [\w.]+ import |@\w)", re.MULTILINE)
_UNINDENTED = re.compile(r"^(?=\S)", re.MULTILINE)
_TAGGED = re.compile(r"<(answer|code|solution)>(.*?)</\1>|\[(PYTHON|BEGIN)\](.*?)\[(?:/PYTHON|DONE)\]", re.DOTALL)
_TRIES = 20
"""Of the places where prose may take over from code."""


def script_in(text: str) -> str | None:
    """The last block that reads its input, or else the last that is a program at all."""
    readings = (each for block in _blocks(text) for each in _readings(block, text))
    programs = [code for code, tree in readings if any(isinstance(each, ast.Call) for each in ast.walk(tree))]
    reading = [code for code in programs if re.search(r"\b(input|stdin)\b|open\(0|os\.read\(", code)]
    return next(reversed(reading or programs), None)


def definitions_in(text: str, plan: Plan) -> list[str] | None:
    """The sources to run: the last block that defines what is tested, after what it needs from the other blocks.

    Without such a block, the last that is the body of the prompt's function.
    """
    blocks, wanted = _blocks(text), set(plan.entries or plan.names)
    programs = [each for block in blocks for each in _readings(block, text)]
    defining = [(code, tree) for code, tree in programs if _defines(tree, wanted)]
    if defining:
        code, tree = defining[-1]
        others = [statement for _, other in programs if other is not tree for statement in other.body]
        return [plan.prelude, *map(ast.unparse, _needed(tree, others, plan)), code]
    # A continuation of the prompt may close a fence that it never opened.
    opening = [text.partition("```")[0]] if text.lstrip("\n").startswith((" ", "\t")) else []
    bodies = (whole for block in [*opening, *reversed(blocks)] for whole in _completions(plan.head, block))
    return next(([plan.prelude, whole] for whole in bodies), None) if plan.head else None


def _blocks(text: str) -> list[str]:
    """An unfenced response is its own block, if it parses as one with its fences in strings."""
    if parse(text):
        return [text]
    return fenced(text) or [each[2] or each[4] or "" for each in _TAGGED.finditer(text)] or [text]


def _readings(block: str, text: str) -> Iterator[tuple[str, ast.Module]]:
    """At most one. Without fences, prose may stand before the code and after it."""
    tries = [block, textwrap.dedent(block), block.lstrip()]
    if block is text and (start := _STARTS_CODE.search(block)):
        tries += _beginnings(block[start.start() :])
    yield from next(([(code, tree)] for code in tries if (tree := parse(code))), ())


def _beginnings(code: str) -> list[str]:
    """All of it, and then ever less."""
    ends = [each.start() for each in _UNINDENTED.finditer(code)]
    return [code, *(code[:end] for end in reversed(ends[-_TRIES:]) if code[:end].strip())]


def _defines(tree: ast.Module, names: set[str]) -> bool:
    """An import of the name, as in an example of its use, is no definition. Nor is a body's own variable."""
    is_a_body = any(isinstance(each, ast.Return) for each in tree.body)
    return not is_a_body and any(
        bound(each) & names for each in tree.body if not (isinstance(each, Import) and len(tree.body) > 1)
    )


def _needed(tree: ast.Module, others: list[ast.stmt], plan: Plan) -> list[ast.stmt]:
    """The statements, in order, that last define each name which the program or the tests lack."""
    latest = {
        name: each for each in others if isinstance(each, Definition | Import | ast.Assign) for name in bound(each)
    }
    names, own, taken = [*plan.names, *_used(tree), "*"], bound(tree), []
    for name in names:  # which grows
        if name not in own and name in latest and latest[name] not in taken:
            if isinstance(latest[name], ast.Assign) and called(latest[name]) & own:
                continue  # an example's result
            taken.append(latest[name])
            names += _used(latest[name])
    return [each for each in others if each in taken]


def _used(node: ast.AST) -> set[str]:
    """Global names, as far as can be told without scopes."""
    every = list(ast.walk(node))
    names = [each for each in every if isinstance(each, ast.Name)]
    local = {each.arg for each in every if isinstance(each, ast.arg)}
    return {each.id for each in names} - local - {each.id for each in names if isinstance(each.ctx, ast.Store)}


def _completions(head: str, body: str) -> Iterator[str]:
    """The prompt's code with this body, whether that has its indentation, none, or none on its first line."""
    last = head.rstrip().rpartition("\n")[2]
    margin = last[: len(last) - len(last.lstrip())] + "    " * last.endswith(":")
    tree = parse(head)
    definition = tree.body[-1] if tree else None
    while isinstance(definition, Definition):
        margin, definition = " " * definition.body[0].col_offset, definition.body[-1]
    body = body.lstrip("\n")
    if not body.strip():
        return
    tries = _beginnings(body) if body[0] in " \t" else []
    for each in [*tries, textwrap.indent(textwrap.dedent(body), margin), margin + body.lstrip()]:
        if parse(whole := f"{head.rstrip()}\n{each}"):
            yield whole
