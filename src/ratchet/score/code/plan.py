"""Makes a row's tests ready to run apart from the program: which names are the program's, and where each test is."""

import ast
import builtins
import sys
import typing
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ratchet.score.code.arguments import copy_arguments
from ratchet.score.code.suites import BadTests, Calls, Script
from ratchet.score.code.syntax import Definition, Import, bound, called, fenced, free_names, parse

_HOMES = {
    "typing": typing.__all__,
    "collections": ("Counter", "OrderedDict", "defaultdict", "deque", "namedtuple"),
    "math": ("isclose", "inf", "nan", "pi"),
    "copy": ("deepcopy",),
    "decimal": ("Decimal",),
    "fractions": ("Fraction",),
}
_STANDARD = {name: f"from {home} import {name}" for home, names in _HOMES.items() for name in names}
_STANDARD["np"] = "import numpy as np"
"""Tests that were written to follow a solution use its imports. They get their own."""

_OF_A_SITE = """
from math import *; from builtins import *; from typing import *; from collections import *; from itertools import *
from functools import *; from heapq import *; from bisect import *
import bisect, collections, functools, heapq, itertools, math, operator, random, re, string, sys
"""
"""What a function may use without importing it, on sites such as LeetCode and in the harnesses of their datasets."""


@dataclass(frozen=True)
class Plan:
    prelude: str
    """What the prompt defines. Each side runs it, so the tests' helpers are never the program's."""
    head: str
    """The prompt's code as it is written, if that ends in a function to complete."""
    imports: str
    source: str
    entries: list[str]
    """The program's names, even where the prelude or Python has the same."""
    names: list[str]
    """All that may be the program's."""
    shared: list[str]
    """The classes of the prompt and the tests."""
    cases: int
    data: Any = None


def plan(suite: Script | Calls, prompt: str) -> Plan:
    entry_point = suite.entry_point if isinstance(suite, Script) else None
    if entry_point and not parse(entry_point):
        raise BadTests(f"have the entry_point {entry_point!r:.60}, which is not Python")
    named = free_names(entry_point or "") if isinstance(suite, Script) else {suite.function, "Solution"}
    head, given = _code_in(prompt)
    stubs = {each.name for each in given if isinstance(each, Definition) and _is_a_stub(each)}
    if not (stubs or entry_point):  # code to mend, perhaps, or an example, and not to build on
        head, given = "", []
    if isinstance(suite, Calls):
        given = [*ast.parse(_OF_A_SITE).body, *given]
    entries = named | stubs
    prelude = [each for each in given if not (isinstance(each, Definition) and each.name in entries)]

    tree = parse(suite.source if isinstance(suite, Script) else _source_of(suite))
    if tree is None:
        raise BadTests("are not valid Python")
    body = _complete(list(_statements(tree.body)), entry_point)
    numbering = _Numbering()
    source = ast.unparse(marked := ast.fix_missing_locations(ast.Module(numbering.marked(body), [])))
    if "assert" not in source.lower() and "raise" not in source:
        raise BadTests("assert nothing")

    free = free_names(source) - {name for each in prelude for name in bound(each)} - entries
    free = {name for name in free if not name.startswith("__")}
    modules = (free & sys.stdlib_module_names) - called(tree) - set(dir(builtins))
    known = free & {*dir(builtins), *_STANDARD}
    if not (entries or free - known - modules):  # the function to write has such a name, as MBPP's `sum` has
        entries = known & _innermost_calls(tree)
    if not (names := entries | (free - known - modules)):
        raise BadTests("call no function of the program")
    imports = [f"import {name}" for name in modules] + [_STANDARD.get(name, "") for name in known - entries]
    classes = {each.name for top in (*prelude, tree) for each in ast.walk(top) if isinstance(each, ast.ClassDef)}
    return Plan(
        prelude="\n".join(map(ast.unparse, prelude)),
        head=head,
        imports="\n".join(sorted(imports)),
        source=ast.unparse(marked) if copy_arguments(marked, names) else source,
        entries=sorted(entries),
        names=sorted(names),
        shared=sorted(classes - entries),
        cases=numbering.count,
        data=suite.cases if isinstance(suite, Calls) else None,
    )


def _code_in(prompt: str) -> tuple[str, list[ast.stmt]]:
    """The prompt's code and its definitions. It may end in a signature."""
    for text in (prompt, *reversed(fenced(prompt))):
        last = text.rstrip().rpartition("\n")[2]
        tree = parse(text) or parse(f"{text.rstrip()}\n{last[: len(last) - len(last.lstrip())]}    pass")
        if tree and any(isinstance(each, Definition | Import) for each in tree.body):
            kinds = Definition | Import | ast.Assign | ast.AnnAssign
            kept: list[ast.stmt] = [each for each in tree.body if isinstance(each, kinds)]
            return text if isinstance(tree.body[-1], Definition) else "", kept
    return "", []


def _is_a_stub(definition: Definition) -> bool:
    if isinstance(definition, ast.ClassDef):
        return any(isinstance(each, Definition) and _is_a_stub(each) for each in definition.body)
    return all(
        isinstance(each, ast.Pass | Import)
        or (isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant))
        or ast.unparse(each).startswith("raise NotImplementedError")
        for each in definition.body
    )


def _source_of(calls: Calls) -> str:
    name = calls.function
    if not name.isidentifier():
        raise BadTests(f"are for {name!r:.60}, which is not a function's name")
    function = f"(Solution().{name} if 'Solution' in globals() else {name})"
    return "\n".join(
        f"assert (lambda result: any(__same__(result, each) for each in __data__[{index}][1]))"
        f"({function}(*__data__[{index}][0]))"
        for index in range(len(calls.cases))
    )


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Without what would import the program, or start a test runner."""
    for each in body:
        if isinstance(each, ast.If) and ast.unparse(each.test) == "__name__ == '__main__'":
            yield from _statements(each.body)
        elif isinstance(each, ast.ImportFrom) and each.module == "solution":
            yield from (_statement(f"{name.asname} = {name.name}") for name in each.names if name.asname)
        elif isinstance(each, ast.Expr) and isinstance(each.value, ast.Compare):
            yield ast.Assert(each.value)
        elif not (isinstance(each, ast.Expr) and ast.unparse(each).startswith(("unittest.main(", "pytest.main("))):
            yield each


def _complete(body: list[ast.stmt], entry_point: str | None) -> list[ast.stmt]:
    """With a call of each test that is only defined."""
    is_called = called(ast.Module(body, []))
    methods: dict[str, set[str]] = {}
    calls = []
    for each in body:
        if isinstance(each, ast.ClassDef):
            bases = [ast.unparse(base) for base in each.bases]
            own = {f.name for f in each.body if isinstance(f, ast.FunctionDef) and f.name.startswith("test")}
            if any(base.endswith("TestCase") or base in methods for base in bases):
                methods[each.name] = own.union(*(methods.get(base, ()) for base in bases))
                calls += [f"__unittest__({each.name}, {name!r})" for name in sorted(methods[each.name])]
            elif each.name.startswith("Test"):
                calls += [f"{each.name}().{name}()" for name in sorted(own)]
        elif isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef) and each.name not in is_called:
            if each.name == "check" and len(each.args.args) == 1:
                if not entry_point:
                    raise BadTests("define check(candidate), and the row has no entry_point")
                calls.append(f"check({entry_point})")
            elif each.name.startswith("test") or each.name == "check":
                if len(each.args.args) > len(each.args.defaults) or isinstance(each, ast.AsyncFunctionDef):
                    raise BadTests(f"have {each.name}, which only pytest could call")
                calls.append(f"{each.name}()")
    return [*body, *map(_statement, calls)]


class _Numbering:
    count = 0

    def marked(self, body: list[ast.stmt]) -> list[ast.stmt]:
        """Each test in `with __case__(number):`. They are at the top, or in HumanEval's `check`.

        A loop is one test, whose rounds share its credit.
        """
        return [self._marked(each) for each in body]

    def _marked(self, statement: ast.stmt) -> ast.stmt:
        if isinstance(statement, ast.FunctionDef) and statement.name == "check":
            statement.body = self.marked(statement.body)
        if isinstance(statement, Definition) or not _is_a_test(statement):
            return statement
        self.count += 1
        if isinstance(statement, ast.For):
            statement.body = [self._within(statement.body, is_a_round=True)]
        return self._within([statement], is_a_round=False)

    def _within(self, body: list[ast.stmt], is_a_round: bool) -> ast.stmt:
        case = ast.Call(ast.Name("__case__", ast.Load()), [ast.Constant(self.count), ast.Constant(is_a_round)], [])
        return ast.With([ast.withitem(case)], body)


def _is_a_test(statement: ast.stmt) -> bool:
    return any(not isinstance(each, ast.Constant) for each in _claims(statement))


def _claims(node: ast.AST) -> Iterator[ast.expr]:
    """What it asserts, or passes first to a function that does."""
    for each in ast.walk(node):
        match each:
            case ast.Assert(test=claim):
                yield claim
            case ast.Expr(value=ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)) as call):
                if name.startswith(("test", "assert", "__unittest__")):
                    yield next((given for given in call.args if not isinstance(given, ast.Constant)), call)


def _innermost_calls(tree: ast.Module) -> set[str]:
    """On the left of a comparison, where the result stands."""
    results = [each.left if isinstance(each, ast.Compare) else each for each in _claims(tree)]
    calls = [each for result in results for each in ast.walk(result) if isinstance(each, ast.Call)]
    return {name for each in calls if not any(map(called, each.args)) for name in called(each)}


def _statement(source: str) -> ast.stmt:
    return ast.parse(source).body[0]
