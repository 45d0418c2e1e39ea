"""Functions in users' files, named as `file.py:name`. They are imported only in workers."""

import inspect
import sys
import traceback
from collections.abc import Collection
from pathlib import Path
from types import ModuleType

from ratchet.errors import InputError, first_line, suggest


class UserFunction:
    def __init__(self, location: str, offered: Collection[str]) -> None:
        """`offered` are the keywords that the function may declare."""
        file, _, name = location.rpartition(":")
        self._file = Path(file)
        functions = {name: value for name, value in vars(self._import()).items() if callable(value)}
        if name not in functions:
            hint = suggest(name, functions) if functions else "Define it there."
            raise InputError(f"{file} has no function '{name}'. {hint}")
        self.call = functions[name]
        parameters = inspect.signature(self.call).parameters
        for each in parameters.values():
            optional = each.default is not each.empty or each.kind.name.startswith("VAR_")
            if not optional and (each.name not in offered or each.kind is each.POSITIONAL_ONLY):
                raise InputError(f"{location} asks for '{each.name}'. It can take keywords from: {', '.join(offered)}.")
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        self.keywords = [keyword for keyword in offered if takes_all or keyword in parameters]

    def describe(self, error: Exception) -> str:
        """An error that it raised, with its line in the user's file."""
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(self._file)]
        where = f" ({self._file.name}, line {lines[-1]})" if lines else ""
        return f"{type(error).__name__}: {first_line(error):.200}{where}"

    def _import(self) -> ModuleType:
        if not self._file.is_file():
            raise InputError(f"The function's file {self._file} does not exist. Correct the path.")
        module = sys.modules["ratchet_user_file"] = ModuleType("ratchet_user_file")
        module.__file__ = str(self._file)
        sys.path.append(str(self._file.parent))  # so that it can import the files beside it
        try:
            # Compiled from the source: cached bytecode can miss an edit made within the same second.
            exec(compile(self._file.read_bytes(), self._file, "exec"), vars(module))
        except Exception as error:
            raise InputError(f"Cannot import {self._file}: {self.describe(error)}.") from None
        return module
