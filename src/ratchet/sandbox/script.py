"""Runs in a sandbox: a program, as `python program.py` would run it."""

import sys

FILE = "program.py"


def main(source: str, echo: bool) -> None:
    """With `echo`, the value of a last line that is an expression is printed, as in a notebook."""
    sys.modules["__main__"] = module = type(sys)("__main__")
    try:
        if echo:
            import ast

            tree = ast.parse(source, FILE)
            last = [tree.body.pop()] if tree.body and isinstance(tree.body[-1], ast.Expr) else []
            exec(compile(tree, FILE, "exec"), vars(module))
            exec(compile(ast.Interactive(last), FILE, "single"), vars(module))
        else:
            exec(compile(source, FILE, "exec"), vars(module))
    except Exception as error:
        import linecache
        import traceback

        linecache.cache[FILE] = len(source), None, source.splitlines(keepends=True), FILE
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != FILE:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        sys.exit(1)
