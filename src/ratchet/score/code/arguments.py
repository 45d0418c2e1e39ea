"""Keeps a program from changing an argument from which its tests compute the expected value.

In `assert f(x) == sorted(x)`, it could empty `x` and return `[]`. So it gets a copy, unless the tests also look at what
becomes of `x`, as they do for a function that works in place.
"""

import ast
from collections.abc import Collection, Iterable, Iterator

from ratchet.score.code.syntax import bound


def copy_arguments(tree: ast.Module, program: Collection[str]) -> bool:
    """Puts `__copied__(…)` around such arguments of the `program`'s names, and says whether there were any."""
    nodes = [each for each in ast.walk(tree) if not isinstance(each, ast.Constant)]
    checks = [each for each in nodes if isinstance(each, ast.FunctionDef) and each.name == "check"]
    theirs = {*program, *(each.arg for check in checks for each in check.args.args)}
    for each in nodes:
        if isinstance(each, ast.Assign | ast.NamedExpr) and theirs & _names(each.value):
            theirs |= bound(each)

    calls = {each for each in nodes if isinstance(each, ast.Call) and theirs & _names(each.func)}
    read = _variables(each for node in nodes if node not in calls for each in _computed_from(node))
    copied = read - {name for node in nodes for name in _examined(node, theirs)}

    def guarded(given: ast.expr) -> ast.expr:
        if isinstance(given, ast.Starred):
            return ast.Starred(guarded(given.value), ast.Load())
        return ast.Call(ast.Name("__copied__", ast.Load()), [given], []) if _variables([given]) & copied else given

    changed = [each for each in calls if _variables(_arguments(each)) & copied]
    for call in changed:
        call.args = list(map(guarded, call.args))
        call.keywords = [ast.keyword(each.arg, guarded(each.value)) for each in call.keywords]
    return bool(changed)


def _computed_from(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.Call() if not _is_an_assertion(node):
            return _arguments(node)
        case ast.comprehension(iter=whole) | ast.Compare(ops=[ast.In() | ast.NotIn()], comparators=[whole]):
            return [whole]
        case ast.Subscript(value=whole, slice=ast.Slice()):
            return [whole]
    return []


def _examined(node: ast.AST, theirs: set[str]) -> Iterator[str]:
    match node:
        case ast.Compare(ops=[ast.Eq() | ast.NotEq() | ast.Is() | ast.IsNot()]):
            yield from _variables([node.left, *node.comparators])
        case ast.Subscript() if theirs & _names(node.slice):
            yield from _names(node.value)
        case ast.Expr(value=ast.Call() as call) if theirs & _names(call.func):  # called only for what it does
            yield from _variables(_arguments(call))
        case ast.Call() if _is_an_assertion(node):
            yield from _variables(node.args) if theirs & _names(node) else _names(node)
        case ast.Assert(test=test):
            for claim in test.values if isinstance(test, ast.BoolOp) else [test]:
                yield from () if theirs & _names(claim) else _names(claim)


def _is_an_assertion(call: ast.Call) -> bool:
    return isinstance(call.func, ast.Attribute) and call.func.attr.startswith("assert")


def _arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(each.value for each in call.keywords)]


def _variables(expressions: Iterable[ast.expr]) -> set[str]:
    """Those that are nothing but a name."""
    bare = (each.value if isinstance(each, ast.Starred) else each for each in expressions)
    return {each.id for each in bare if isinstance(each, ast.Name)}


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
