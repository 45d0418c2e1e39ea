"""A recipe's YAML text and `--set` overrides, as plain nested values."""

import re
from collections.abc import Hashable
from copy import deepcopy
from functools import reduce
from itertools import chain
from typing import Any, ClassVar

import yaml

from ratchet.errors import InputError, suggest
from ratchet.recipe.base import Function, Section, Unquoted, sections_in
from ratchet.recipe.instruction import Instruction
from ratchet.recipe.phases import require_phases
from ratchet.recipe.sections import Recipe
from ratchet.recipe.sources import Source

LONGEST = 2**20
_NESTING = 32
_VALUES = 100_000
_SLIPS = {
    "^ *\t": "Indent with spaces, not tabs.",
    "(^ *|:)\xa0": "Replace the no-break spaces, which text copied from a page may hold, with plain ones.",
    "^```": "Remove the lines of backticks.",
}


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text for the settings' types to read. YAML 1.1 would make `off` False and `007` seven."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._values = 0
        self._sizes: dict[int, tuple[int, int]] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        """Counts an alias as all that it stands for, since a few lines of them can stand for billions of values."""
        mark, is_alias, before = self.peek_event().start_mark, self.check_event(yaml.AliasEvent), self._values
        self._depth += 1
        node = super().compose_node(parent, index) if self._depth <= _NESTING else None
        self._depth -= 1
        if node and not is_alias:
            inner = [] if isinstance(node, yaml.ScalarNode) else node.value
            children = chain.from_iterable(inner) if isinstance(node, yaml.MappingNode) else inner
            height = 1 + max((self._sizes[id(child)][1] for child in children), default=0)
            self._sizes[id(node)] = self._values - before + 1 + (0 if inner else len(node.value) // 100), height
        size, height = self._sizes.get(id(node), (0, _NESTING + 1))  # an alias within its own anchor has none yet
        self._values = before + size
        if self._depth + height > _NESTING or self._values > _VALUES:
            problem = f"it is over the limit of {_NESTING} levels or {_VALUES:,} values, with its aliases written out"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)
        return node

    def construct_scalar(self, node: yaml.ScalarNode | yaml.MappingNode) -> Any:
        text = super().construct_scalar(node)
        return Unquoted(text) if isinstance(node, yaml.ScalarNode) and node.style is None else text

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def parse_yaml(text: str, origin: str) -> Any:
    if len(text) > LONGEST:
        raise InputError(f"{origin} is over the limit of 1 MiB for a recipe. Is it a data file?")
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        above = "\n".join(text.split("\n")[: error.problem_mark.line + 1]) if error.problem_mark else ""
        hint = next((f" {advice}" for slip, advice in _SLIPS.items() if re.search(slip, above, re.MULTILINE)), "")
        problem = f"{error.context}, {error.problem}" if str(error.problem).startswith("but ") else error.problem
        raise InputError(f"{origin}{line} is not valid YAML: {problem}.{hint}") from None
    except yaml.YAMLError:
        raise InputError(f"{origin} holds control characters. Save it as UTF-8 text.") from None
    except (ValueError, KeyError) as error:
        raise InputError(f"{origin} has a value that does not fit its YAML tag: {error}.") from None


def apply_override(settings: dict[str, Any], override: str) -> None:
    """Apply `a.b=value`. List items are `a.0.b` or `a[0].b`, and the index after the last adds one."""
    key, equals, text = override.partition("=")
    if not equals or not key.strip():
        raise InputError(f"--set takes KEY=VALUE, such as train.learning_rate=1e-5, not '{override}'.")
    steps = key_steps(override)
    if len(steps) > _NESTING:
        raise InputError(f"--set has a key of more than {_NESTING} levels.")
    if steps[0] == "phases" and steps[2:]:
        settings, steps = _phase_to_set(settings, steps, key), steps[2:]
    may_be_a_list = _takes(steps, list[str]) or steps[-2:] == ["columns", "prompt"]
    is_text = _takes(steps, str, str | None, Function | None, Instruction | None) or (
        may_be_a_list and not text.startswith("[")
    )
    if not text and not is_text:  # more likely an unset shell variable than a wish
        raise InputError(f"--set {key} has no value. To unset it, write {key}=null.")
    verbatim = is_text and text != "null" and not re.fullmatch(r"\".*\"|'.*'", text)
    _put(settings, steps, text if verbatim else parse_yaml(text, f"The value of --set {key}"), key)


def key_steps(override: str) -> list[str]:
    return re.sub(r"\[(\d+)\]", r".\1", override.partition("=")[0].strip()).split(".")


def _phase_to_set(settings: dict[str, Any], steps: list[str], key: str) -> dict[str, Any]:
    """The phase of `phases.NAME.a.b`. To change an item of a list that it inherits, it first gets a copy of that."""
    phases, rest = require_phases(settings.get("phases") or []), steps[2:]
    phase = next((each for index, each in enumerate(phases) if steps[1] in (each["name"], str(index))), None)
    if phase is None:
        hint = suggest(steps[1], [each["name"] for each in phases]) if phases else "The recipe has none."
        raise InputError(f"--set {key}: there is no phase '{steps[1]}'. {hint}")
    if of_a_list := next((rest[:index] for index, step in enumerate(rest) if step.isdecimal()), None):
        own, above = (reduce(_below, of_a_list, each) for each in (phase, settings))
        _put(phase, of_a_list, deepcopy(above if own is None else own), key)
    return phase


def _below(node: Any, step: str) -> Any:
    return node.get(step) if isinstance(node, dict) else None


def _put(node: Any, steps: list[str], value: Any, key: str) -> Any:
    if not steps:
        return value
    step, *rest = steps
    if node is None:
        node = [] if step.isdecimal() else {}
    if isinstance(node, str) and step in Source.model_fields:
        node = {"path": node}  # a source given as a bare path
    if isinstance(node, dict):
        node[step] = _put(node.get(step), rest, value, key)
    elif isinstance(node, list) and step.isdecimal() and int(step) <= len(node):
        index = int(step)
        node[index : index + 1] = [_put(node[index] if index < len(node) else None, rest, value, key)]
    elif isinstance(node, list):
        raise InputError(f"--set {key}: '{step}' stands where a list needs an index from 0 to {len(node)}.")
    else:
        raise InputError(f"--set {key}: the setting before '{step}' is a single value, with no keys of its own.")
    return node


def _takes(steps: list[str], *wanted: Any) -> bool:
    """Whether a key's setting has one of these types. Text may look like YAML without being it: `[0-9]+`, `Q: x`."""
    sections: list[type[Section]] = [Recipe]
    types = []
    for step in (step for step in steps if not step.isdecimal()):
        types = [section.model_fields[step].annotation for section in sections if step in section.model_fields]
        sections = [section for annotation in types for section in sections_in(annotation)]
    return any(annotation in wanted for annotation in types)
