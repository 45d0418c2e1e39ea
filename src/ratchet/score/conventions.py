"""How a reward function is called and what its result means: in Ratchet's way, in TRL's, or in verl's."""

import reprlib
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, ClassVar, SupportsFloat

from ratchet.files.cells import Line, cell
from ratchet.functions import Parameters
from ratchet.records import LARGEST_REWARD, Message, Sample
from ratchet.score.reward import NOT_APPLICABLE, Score


class Call:
    """One call of a function, on one answer."""

    signs: ClassVar[Collection[str]] = ()
    """The parameters by which a function of this convention is known."""
    offered: ClassVar[Collection[str]] = "prompt", "messages", "response", "answer", "row", "finished"
    takes_columns: ClassVar[bool] = False

    def __init__(self, sample: Sample, iterations: int) -> None:
        self.sample = sample
        self.iterations = iterations

    def keywords(self) -> dict[str, Any]:
        """All that the function may declare."""
        return {name: getattr(self.sample, "question" if name == "prompt" else name) for name in self.offered}

    @property
    def transcript(self) -> list[Message]:
        return self.sample.transcript or [{"role": "assistant", "content": self.sample.response}]

    def score(self, result: object) -> Score:
        parts = {}
        if isinstance(result, Mapping):
            if "score" not in result:
                return _not_a_number(f"a dict without 'score' ({reprlib.repr(list(result)):.60})")
            result, parts = result["score"], _numbers({key: result[key] for key in result if key != "score"})
        if result is None:
            return Score(None, "declined", parts=parts)
        if (value := _number(result)) is None:
            return _not_a_number(f"{reprlib.repr(result):.60}")
        return Score(value, parts=parts)

    def advice(self, error: Exception) -> str:
        """What may be behind an error that the function raised."""
        return ""


class TranscriptCall(Call):
    """Apart from `Call`, so that a function that takes any keyword is given none that it does not expect."""

    signs = ("transcript",)
    offered = *Call.offered, "transcript"

    def keywords(self) -> dict[str, Any]:
        return super().keywords() | {"transcript": self.transcript}


class VerlCall(Call):
    signs = ("solution_str",)
    offered = "data_source", "solution_str", "ground_truth", "extra_info"

    def keywords(self) -> dict[str, Any]:
        sample, line = self.sample, Line("", self.sample.row)
        truth = cell(line, "reward_model.ground_truth")  # as it is: a list, a dict or a number too
        return {
            "data_source": cell(line, "data_source") or sample.source,
            "solution_str": sample.response,
            "ground_truth": sample.answer if truth is None else truth,
            "extra_info": cell(line, "extra_info") or {},
        }


class BatchCall(Call):
    """The function takes lists and returns one. Each holds one answer, so that no score depends on its batch."""

    def score(self, result: object) -> Score:
        items = None
        with suppress(Exception):  # a tensor of no dimensions is iterable, and refuses it
            if isinstance(result, Iterable) and not isinstance(result, str | Mapping):
                items = list(result)
        if items is None or len(items) != 1:
            return _not_a_number(f"{reprlib.repr(result):.60}, not a list with one score for each completion")
        return super().score(items[0])


class VerlBatchCall(BatchCall, VerlCall):
    signs = ("solution_strs",)
    offered = "data_sources", "solution_strs", "ground_truths", "extra_infos"

    def keywords(self) -> dict[str, Any]:
        return {f"{name}s": [value] for name, value in super().keywords().items()}


class TrlCall(BatchCall):
    signs = "completions", "completion_ids"
    offered = "prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"
    takes_columns = True

    def __init__(self, sample: Sample, iterations: int) -> None:
        super().__init__(sample, iterations)
        self._logged: dict[str, Any] = {}

    def keywords(self) -> dict[str, Any]:
        sample = self.sample
        reply = sample.response if isinstance(sample.prompt, str) else self.transcript
        lists = {name: value for name, value in sample.row.items() if name not in ("prompt", "completion")}
        lists |= {"prompts": sample.prompt, "completions": reply, "completion_ids": sample.token_ids}
        # Held-out answers are those of their own iteration's weights. The gate needs them all scored by one rule.
        step = 0 if sample.weights_from == sample.iteration else max(sample.iteration - 1, 0)
        return {name: [value] for name, value in lists.items()} | {
            "trainer_state": SimpleNamespace(global_step=step, max_steps=self.iterations),
            "log_metric": lambda name, value: self._logged.update({name: value}),
            "log_extra": lambda column, values: self._logged.update((column, value) for value in values),
        }

    def score(self, result: object) -> Score:
        score = super().score(result)
        return Score(
            score.value,
            NOT_APPLICABLE if score.unscored == "declined" else score.unscored,
            parts={**_numbers(self._logged), **score.parts},
            reasoning=[_storable(f"{name}: {text}") for name, text in self._logged.items() if isinstance(text, str)],
        )

    def advice(self, error: Exception) -> str:
        if isinstance(self.sample.prompt, str) and any(
            each in str(error) for each in ("string indices", "'str' object")
        ):
            return ". As in TRL, text prompts get text completions. Give the prompts as messages, or set data.system"
        if self.sample.token_ids is None and "NoneType" in str(error):
            return ". The row has no token ids, so completion_ids holds None"
        return ""


def convention_of(parameters: Parameters, args: Collection[str]) -> type[Call]:
    """A function that takes `response` is Ratchet's, whatever optional parameters it has."""
    declared = {*(parameters.required if "response" in parameters.names else parameters.names)} - {*args}
    ours = TranscriptCall if {*parameters.names}.difference(args).intersection(TranscriptCall.signs) else Call
    return next((each for each in (TrlCall, VerlCall, VerlBatchCall) if declared.intersection(each.signs)), ours)


def _number(value: object) -> float | None:
    with suppress(Exception):  # an array of several numbers supports `float`, and refuses it
        if isinstance(value, SupportsFloat):
            return float(value)
    return None


def _numbers(values: Mapping[Any, object]) -> dict[str, float]:
    numbers = {_storable(str(key)): _number(value) for key, value in values.items() if not isinstance(value, str)}
    return {key: value for key, value in numbers.items() if value is not None and abs(value) < LARGEST_REWARD}


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _not_a_number(returned: str) -> Score:
    return Score(None, f"not_a_number: the function returned {returned}")
