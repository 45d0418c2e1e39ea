"""The settings of a file or dataset."""

import re
from collections.abc import Sequence
from glob import has_magic
from pathlib import PurePosixPath
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, field_validator, model_validator

from ratchet.recipe.base import LOCATION, Function, Section
from ratchet.recipe.instruction import Instruction
from ratchet.recipe.rewards import BaseReward, Structure
from ratchet.urls import RUN

RULES = 2
"""The version of the rules by which files are read. Raise it with any change that gives a readable file other rows,
prompts or references, and keep the earlier reading for the runs that began with it. files/legacy.py lists them."""

AnswerFormat = Literal["label", "index_from_0", "index_from_1", "text", "any_of", "json"]


def _as_list(given: Any) -> list[Any]:
    values = given if isinstance(given, list) else [given]
    return [str(each) if isinstance(each, int | float) else each for each in values]


class Columns(Section):
    """Where a layout is not recognised. Name a nested column as `a.b`, and write `false` for none."""

    prompt: str | Annotated[list[str], Field(min_length=1)] | None = None
    """The column of text or chat messages, or several whose texts are joined by empty lines."""
    answer: str | None = None
    """The column of reference answers."""
    choices: str | Annotated[list[str], Field(min_length=2)] | None = None
    """The column that lists a question's choices, or a column for each choice. They are added to the prompt."""
    answer_format: AnswerFormat | None = None
    """How a reference names its choice: by a `label` such as B, or by its place. `text` is taken as it is written.
    A list is several right answers under `any_of`, and a list or object is itself under `json`. The `match` and `json`
    rewards imply those two."""
    no_answer: Annotated[list[str], BeforeValidator(_as_list)] | None = None
    """The values that stand for a missing reference, such as `[N/A, -1]`, in place of those that are recognised."""
    images: str | None = None
    """The column of images, with one or a list in each row."""
    system: str | None = None
    """The column of system messages."""
    history: str | None = None
    """The column of the turns before a text prompt."""
    tools: str | None = None
    """The column of tool definitions."""
    response: str | None = None
    """In rows to score or to train on, the column of responses."""

    rules: ClassVar[int] = RULES
    _implied: Structure | None = None
    """By the source's rewards."""

    @property
    def structure(self) -> Structure | None:
        if self.answer_format == "any_of" or self.answer_format == "json":
            return self.answer_format
        return None if self.answer_format else self._implied

    @property
    def recognises(self) -> bool:
        return self.rules > 0

    def wants(self, role: str) -> bool:
        named = getattr(self, role)
        return self.recognises if named is None else bool(named)

    @field_validator("answer", "choices", "images", "system", "history", "tools", mode="before")
    @classmethod
    def _false_is_no_column(cls, given: Any) -> Any:
        return "" if given is False or given in ("false", "False") else given


class _ColumnsByRules0(Columns):
    rules = 0


class _ColumnsByRules1(Columns):
    rules = 1


class Source(Section):
    """A file or dataset of prompts. A bare string is short for `{path: ...}`."""

    path: Annotated[str, LOCATION]
    """A file, folder or pattern (a path or URL), the name of a dataset on the Hugging Face hub, or `run:NAME` for
    that run's kept examples."""
    name: str = ""
    """Used in prompt ids, in figures by source and in a reward's `sources`. Defaults to the file's stem."""
    weight: Annotated[float, Field(gt=0)] | None = None
    """Its share of the training prompts. With no weights, sources count by size; beside other weights it is 1."""
    config: str | None = None
    """The configuration of a hub dataset."""
    split: str = "train"
    """The split of a hub dataset or a folder."""
    revision: str | None = None
    """The branch, tag or commit of a hub dataset. A run stays at the commit that it began with."""
    data_dir: str | None = None
    """The folder to read within a hub dataset or a folder."""
    limit: PositiveInt | None = None
    """Use only this many rows, from the top, before `where` and `filter`."""
    where: dict[str, Annotated[list[str | None], BeforeValidator(_as_list)]] = {}
    """Use only the rows whose columns have these values, such as `{level: [1, 2], subject: Algebra}`."""
    filter: Annotated[Function | None, LOCATION] = None
    """`file.py:name`: use only the rows for which this function of `row` is true."""
    growing: bool = False
    """The path of this training source is a folder or a pattern, whose new files join at the next iteration."""
    instruction: Instruction | None = None
    """In place of `data.instruction`, for this source."""
    columns: Columns = Columns()

    _instruction: str | None = None
    """The recipe's `data.instruction`."""
    _whole_rows: bool = False
    """Whether a task is a whole row, as it is to an environment, and not its prompt alone."""
    _trained_reference: str | None = None
    """The column of references that are trained on, since the rows hold no responses."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, given: Any) -> Any:
        return {"path": given} if isinstance(given, str) else given

    def read_by(self, rules: int) -> Self:
        """The same source under a version of the reading rules, which no recipe can ask for."""
        kind = (_ColumnsByRules0, _ColumnsByRules1, Columns)[rules]
        columns = kind(**dict(self.columns))
        columns._implied = self.columns._implied
        return self.model_copy(update={"columns": columns})

    @property
    def wrapper(self) -> str | None:
        """The instruction that applies to it."""
        return self.instruction or self._instruction

    def expect(self, rewards: Sequence[BaseReward]) -> None:
        """Read lists and objects as the references that these rewards take."""
        taken = {reward.takes for reward in rewards if reward.applies_to(self.name)}
        self.columns._implied = "json" if "json" in taken else "any_of" if "any_of" in taken else None

    def at(self, commit: str) -> Self:
        return self.model_copy(update={"revision": commit})

    @property
    def stem(self) -> str:
        if self.path.startswith(RUN):
            return self.path.removeprefix(RUN).partition("@")[0]
        path = PurePosixPath(re.sub(r"\.(gz|bz2|xz|zstd?|lz4|zip)$", "", self.path))
        is_pattern = has_magic if self.growing else lambda name: "*" in name
        return next((each.stem for each in (path, *path.parents) if each.stem and not is_pattern(each.name)), "data")


def give_names(items: Sequence[Source | BaseReward]) -> None:
    """Name the unnamed `train`, `train-2` and so on, and refuse a name given twice."""
    taken = [item.name for item in items if item.name]
    for item in items:
        if taken.count(item.name) > 1:
            raise ValueError(f"the name '{item.name}' is used twice")
        if not item.name:
            default = item.stem if isinstance(item, Source) else item.kind
            candidates = [default, *(f"{default}-{number}" for number in range(2, len(items) + 1))]
            item.name = next(name for name in candidates if name not in taken)
            taken.append(item.name)
