"""Reads Python and Markdown, and runs neither."""

import ast
import re
import symtable
import warnings
from collections.abc import Iterator
from contextlib import suppress

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
Import = ast.Import | ast.ImportFrom

_FENCE = re.compile(r"(?P<before>[^`]*?)(?P<mark>`{3,}|~{3,})[ \t]*(?P<language>[\w+#.-]*)[^`]*")
_PYTHON = re.compile(r"|py(thon)?[\d.]*|pypy3?", re.IGNORECASE)


def parse(source: str) -> ast.Module | None:
    """None for what Python would not compile."""
    with warnings.catch_warnings(action="ignore"), suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        symtable.symtable(source, "", "exec")
        return ast.parse(source)
    return None


def fenced(text: str) -> list[str]:
    """The blocks of Python, or of no named language. The last may be left open."""
    blocks: list[list[str]] = []
    opening = None
    for line in text.splitlines(keepends=True) if "```" in text or "~~~" in text else ():
        if opening is None:
            if (opening := _FENCE.fullmatch(line)) and _PYTHON.fullmatch(opening["language"]):
                blocks.append([])
            continue
        margin = opening["before"] if opening["before"].isspace() else ""
        ends = line.rstrip().endswith(opening["mark"]) and not line.startswith(f"{margin}    {opening['mark']}")
        if _PYTHON.fullmatch(opening["language"]):
            blocks[-1].append(line.rstrip().rstrip(opening["mark"][0]) if ends else line)
            blocks[-1][-1] = blocks[-1][-1].removeprefix(margin)
        opening = None if ends else opening
    return [block for lines in blocks if (block := "".join(lines)).strip()]


def bound(statement: ast.AST) -> set[str]:
    """The names that a statement gives values to, in its own scope."""
    if isinstance(statement, Definition):
        return {statement.name}
    if isinstance(statement, Import):
        return {each.asname or each.name.partition(".")[0] for each in statement.names}
    if isinstance(statement, ast.Name):
        return {statement.id} if isinstance(statement.ctx, ast.Store) else set()
    return {name for child in ast.iter_child_nodes(statement) for name in bound(child)}


def free_names(source: str) -> set[str]:
    """The global names that it reads and never defines."""
    with warnings.catch_warnings(action="ignore"):
        symbols = [each for each in _symbols(symtable.symtable(source, "", "exec")) if each.is_global()]
    defined = {each.get_name() for each in symbols if each.is_assigned() or each.is_imported()}
    return {each.get_name() for each in symbols if each.is_referenced()} - defined


def _symbols(table: symtable.SymbolTable) -> Iterator[symtable.Symbol]:
    yield from table.get_symbols()
    for child in table.get_children():
        yield from _symbols(child)


def called(node: ast.AST) -> set[str]:
    calls = (each.func for each in ast.walk(node) if isinstance(each, ast.Call))
    return {each.id for each in calls if isinstance(each, ast.Name)}
