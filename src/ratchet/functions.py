"""Functions and classes in users' files, named as `file.py:name`. They are imported only in workers."""

import ast
import inspect
import os
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from itertools import accumulate
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, ClassVar, TypeVar

import psutil
from pydantic import BaseModel, ValidationError

from ratchet.errors import InputError, first_line, suggest

Declarations = TypeVar("Declarations", bound=BaseModel)


class Frozen(str):
    """A function's location, and its code as it was once read. It goes wherever the plain text would."""

    sources: Mapping[str, bytes]
    """Its file and those beside it that it imports, by their paths within its folder."""
    declared: Any
    """What a class declares, once a worker has imported it and told."""

    @property
    def file(self) -> Path:
        return Path(self.rpartition(":")[0])

    @property
    def name(self) -> str:
        return self.rpartition(":")[2]


def freeze(location: str, sources: Mapping[str, bytes] | None = None) -> Frozen:
    """Read the code now, unless that has been done. Nothing of it is run."""
    if isinstance(location, Frozen):
        return location
    frozen = Frozen(location)
    frozen.sources = sources or _read_with_imports(frozen.file)
    return frozen


class UserCode:
    """Something callable in a user's file, which is imported now."""

    def __init__(self, location: str, kind: str = "function", imported: dict[Path, ModuleType] | None = None) -> None:
        """Those that are given the same `imported` share one import of a file, and with it its variables."""
        frozen, imported = freeze(location), {} if imported is None else imported
        self._file, name = frozen.file, frozen.name
        if self._file not in imported:
            imported[self._file] = self._import(frozen.sources)
        functions = {name: value for name, value in vars(imported[self._file]).items() if callable(value)}
        if name not in functions:
            hint = suggest(name, functions) if functions else "Define it there."
            raise InputError(f"{self._file} has no {kind} '{name}'. {hint}")
        self.value = functions[name]
        self.call = partial(ending_forks, self.value)

    def describe(self, error: BaseException) -> str:
        """An error that it raised, with its line in the user's file."""
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(self._file)]
        where = f" ({self._file.name}, line {lines[-1]})" if lines else ""
        return f"{type(error).__name__}: {first_line(error):.200}{where}"

    def _import(self, sources: Mapping[str, bytes]) -> ModuleType:
        module = sys.modules["ratchet_user_file"] = ModuleType("ratchet_user_file")
        module.__file__ = str(self._file)
        sys.path.append(str(self._file.parent))  # so that it can import the files beside it
        _FrozenImports.sources |= {str(self._file.parent / name): source for name, source in sources.items()}
        if _FrozenImports not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), _FrozenImports)
        try:
            exec(compile(sources[self._file.name], self._file, "exec"), vars(module))
        except Exception as error:
            raise InputError(f"Cannot import {self._file}: {self.describe(error)}.") from None
        return module


class UserFunction(UserCode):
    def __init__(self, location: str, offered: Collection[str]) -> None:
        """`offered` are the keywords that the function may declare."""
        super().__init__(location)
        declared = Parameters(self.value)
        declared.require_among(offered, location)
        self.keywords = list(filter(declared.takes, offered))


class UserClass(UserCode):
    """An instance of the class that the recipe's `key` names. It is given its section of the recipe as `settings`."""

    def __init__(self, key: str, location: str, base: type, args: Mapping[str, Any], settings: object) -> None:
        super().__init__(location, "class")
        self._name, named = f"{key} {location}", self.value
        if not (isinstance(named, type) and issubclass(named, base)):
            raise InputError(f"{self._name} must be a class that derives from ratchet.{base.__name__}.")
        for method in (each for parent in named.__mro__ for each in vars(parent).values()):
            if getattr(method, "__isabstractmethod__", False):
                self._require(method)
        declared = Parameters(named)
        for name in (name for name in args if not declared.takes(name)):
            hint = suggest(name, declared.names) if declared.names else "It takes none."
            raise InputError(f"{self._name} takes no argument '{name}', which {key}_args gives. {hint}")
        for name in (name for name in declared.required if name not in args):
            raise InputError(f"{self._name} needs the argument '{name}'. Give it in {key}_args.")
        with self.blamed():
            self.instance = self.call(**args)
            self.instance.settings = settings

    def declarations(self, kind: type[Declarations]) -> Declarations:
        try:
            return kind.model_validate(self.instance)
        except ValidationError as error:
            problem = error.errors()[0]
            raise InputError(f"{self._name} declares {problem['loc'][0]} wrongly. {problem['msg']}.") from None

    @contextmanager
    def blamed(
        self,
        place: str = "",
        raises: type[InputError] = InputError,
        unless: Callable[[Exception], bool] = lambda error: False,
    ) -> Iterator[None]:
        """An exception within becomes one line, which names the class."""
        try:
            yield
        except Exception as error:
            if unless(error):
                raise
            raise raises(f"{self._name} failed{place}: {self.describe(error).removeprefix('InputError: ')}.") from None

    def _require(self, abstract: Callable[..., Any]) -> None:
        names, own = list(inspect.signature(abstract).parameters), getattr(self.value, abstract.__name__)
        with suppress(TypeError):
            if not getattr(own, "__isabstractmethod__", False):
                if inspect.isfunction(inspect.getattr_static(self.value, abstract.__name__)):  # and not static
                    inspect.signature(own).bind(*names)
                return
        raise InputError(f"{self._name} lacks the method {abstract.__name__}({', '.join(names)}).")


class Parameters:
    """The keywords that a function declares."""

    def __init__(self, function: Callable[..., Any]) -> None:
        parameters = inspect.signature(function).parameters.values()
        single = [each for each in parameters if not each.kind.name.startswith("VAR_")]
        self.names = [each.name for each in single if each.kind is not each.POSITIONAL_ONLY]
        self.required = [each.name for each in single if each.default is each.empty]
        self._takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)

    def takes(self, name: str) -> bool:
        return self._takes_all or name in self.names

    def require_among(self, offered: Collection[str], location: str, advice: str = "") -> None:
        for name in self.required:
            if name not in self.names:
                raise InputError(f"{location} takes '{name}' only by position, and it is called with keywords.")
            if name not in offered:
                raise InputError(
                    f"{location} asks for '{name}'. It can take keywords from: {', '.join(offered)}.{advice}"
                )


def threads_and_files() -> tuple[int, int]:
    """An import that changes these does not survive a fork."""
    return threading.active_count(), psutil.Process().num_fds()


def forget_imports() -> None:
    """The next import of a user's file also runs the files beside it again."""
    for name, module in list(sys.modules.items()):
        if isinstance(inspect.getattr_static(module, "__loader__", None), _FrozenImports):
            del sys.modules[name]


class _FrozenImports(SourceFileLoader):
    """Finds modules as Python does, but compiles a frozen one from the source that was kept."""

    sources: ClassVar[dict[str, bytes]] = {}

    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if not (spec and spec.origin in cls.sources):
            return None
        spec.loader = cls(name, str(spec.origin))
        return spec

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.sources[self.path], self.path, "exec")


def _read_with_imports(file: Path) -> dict[str, bytes]:
    sources: dict[str, bytes] = {}
    waiting = [Path(file.name)]
    while waiting:
        if str(path := waiting.pop()) not in sources:
            try:
                source = sources[str(path)] = (file.parent / path).read_bytes()
            except OSError as error:
                raise InputError(f"Cannot read {file.parent / path}: {error.strerror}. Correct the path.") from None
            waiting += (each for each in _imported(source, path) if (file.parent / each).is_file())
    return sources


def _imported(source: bytes, path: Path) -> Iterator[Path]:
    """The files that its import statements could mean, if they are in the function's folder."""
    try:
        nodes = ast.walk(ast.parse(source))
    except (SyntaxError, ValueError):
        return  # importing it says why
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for alias in node.names:
                parts = filter(None, [*(path.parts[:-level] if level else ()), *f"{module}.{alias.name}".split(".")])
                for each in accumulate(map(Path, parts), lambda folder, name: folder / name):
                    yield from (each.with_suffix(".py"), each / "__init__.py")


def ending_forks(function: Callable[..., Any], /, **keywords: Any) -> Any:
    """A child that the function forks ends when it leaves the function, or it would go on as a second worker."""
    pid, status = os.getpid(), 1
    try:
        result, status = function(**keywords), 0
        return result
    except SystemExit as exit:
        status = exit.code if isinstance(exit.code, int) else int(exit.code is not None)
        raise
    finally:
        if os.getpid() != pid:
            os._exit(status)
