"""The settings of each kind of reward."""

import os
import re
import warnings
from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from ratchet.recipe.base import HOW_TO_RUN, LOCATION, Function, Keywords, Section, Texts
from ratchet.recipe.chat_model import ChatModel
from ratchet.recipe.hardware import Endpoint, Variable, VllmArguments

PLACEHOLDERS = ("question", "response", "reference")

Timeout = Annotated[float, Field(gt=0), HOW_TO_RUN]
Structure = Literal["any_of", "json"]
"""What a reference that is a list or an object stands for: several right answers, or itself."""


class BaseReward(Section):
    kind: str
    name: str = ""
    """Its key in the `rewards` column. Defaults to the kind."""
    weight: float = 1.0
    """A sample's reward is the sum of weight times score."""
    sources: Texts | None = None
    """Names of the sources, for training or evaluation, that it applies to. Defaults to all."""
    only_if: str | None = None
    """The name of an earlier reward that a response must pass. One that does not is held back, and gets `floor`."""
    at_least: float = 1.0
    """The score, before its weight, at which the `only_if` reward is passed."""
    floor: float | None = None
    """With `only_if`: what this reward adds to a response that is held back, and the least that it adds to any.
    Defaults to the worst that weight times score can be. `model` and `python` rewards have no worst, and need it."""

    is_repeatable: ClassVar[bool] = False
    """Whether equal responses to a prompt always get the same score."""

    def applies_to(self, source: str) -> bool:
        return self.sources is None or source in self.sources

    @property
    def needs_answer(self) -> bool:
        return False

    @property
    def takes(self) -> Structure | None:
        return None

    @property
    def local_model(self) -> str | None:
        """A model that runs on this machine: it is fetched and fingerprinted, and takes its turn on the GPUs."""
        return None

    @property
    def needs_gpu(self) -> bool:
        return False

    @property
    def bounds(self) -> Sequence[float]:
        """The lowest and the highest score, or nothing if they are unknown."""
        return ()

    @property
    def lowest(self) -> float:
        """In a cascade, the least that it adds to the sum."""
        return min(self.weight * bound for bound in self.bounds) if self.floor is None else self.floor

    @model_validator(mode="after")
    def _fits_a_cascade(self) -> Self:
        if self.only_if is None and (self.floor is not None or self.at_least != 1):
            raise ValueError("at_least and floor belong to a cascade; set only_if to the name of an earlier reward")
        if self.only_if is not None and self.floor is None and not self.bounds:
            raise ValueError(
                f"a {self.kind} reward has no lowest score, so a response that only_if holds back could outrank one "
                "that passed. Set floor below its usual scores, as in floor: -10"
            )
        return self


def check_cascades(rewards: Sequence[BaseReward]) -> None:
    """Refuse an `only_if` that names no earlier reward. The rewards must have their names by now."""
    names = [reward.name for reward in rewards]
    for index, reward in enumerate(rewards):
        if reward.only_if is not None and reward.only_if not in names[:index]:
            later = reward.only_if in names or not index
            advice = "List that one first" if later else f"Choose from: {', '.join(names[:index])}"
            raise ValueError(
                f"only_if of '{reward.name}' names '{reward.only_if}', which is no earlier reward. {advice}"
            )


class RuleReward(BaseReward):
    """Right or wrong, by the prompt, the response and the reference answer alone."""

    is_repeatable = True

    timeout: Timeout = 10
    """Seconds for one response, after which it is unscored."""

    @property
    def bounds(self) -> Sequence[float]:
        return 0, 1


class MathReward(RuleReward):
    """1 if the final answer equals the reference, else 0. A cut-off response scores 0."""

    kind: Literal["math"]

    @property
    def needs_answer(self) -> bool:
        return True


class MatchReward(RuleReward):
    """1 if the final answer is the reference (or one of a list), whole and unhedged, else 0. Case, punctuation and
    articles do not count. A cut-off response scores 0."""

    kind: Literal["match"]

    @property
    def needs_answer(self) -> bool:
        return True

    @property
    def takes(self) -> Structure | None:
        return "any_of"


class ChoiceReward(RuleReward):
    """1 if the one option that is chosen, by its label or its text, is the right one, else 0. A cut-off response scores
    0."""

    is_repeatable = False  # rows with one prompt may have different options

    kind: Literal["choice"]

    @property
    def needs_answer(self) -> bool:
        return True


with warnings.catch_warnings():
    warnings.filterwarnings("ignore", 'Field name "schema"')  # it hides a deprecated method of pydantic's

    class JsonReward(RuleReward):
        """1 if the response holds one JSON value that fits the schema and equals any reference, else 0. A cut-off
        response scores 0."""

        kind: Literal["json"]
        schema: str | Keywords | None = None  # type: ignore[assignment]
        """A JSON Schema, or the file that holds one. The run stores its content. Without one, rows need references."""
        reference: bool = True
        """Whether the value must equal the row's reference, where it has one."""

        @property
        def needs_answer(self) -> bool:
            return self.schema is None and self.reference

        @property
        def takes(self) -> Structure | None:
            return "json" if self.reference else None


class RegexReward(RuleReward):
    """1 if the response holds a match, else 0. A cut-off response scores 0."""

    kind: Literal["regex"]
    pattern: str
    """A Python regular expression, searched for anywhere in the response."""
    equals_answer: bool = False
    """Also require that the last match (its first group, if it has one) is the reference answer."""

    @property
    def needs_answer(self) -> bool:
        return self.equals_answer

    @model_validator(mode="after")
    def _compiles(self) -> Self:
        try:
            re.compile(self.pattern)
        except re.error as error:
            raise ValueError(f"the pattern is not a regular expression: {error}") from None
        return self


class CodeReward(RuleReward):
    """1 if the response's Python program passes the row's tests in the sandbox, else 0. A cut-off response scores 0."""

    is_repeatable = False  # rows with one prompt may have different tests

    kind: Literal["code"]
    tests: str | None = None
    """The column that holds the tests. By default it is found by its name."""
    partial_credit: bool = False
    """Score the share of the tests that pass."""
    timeout: Annotated[float, Field(gt=0, le=86400)] = 10
    """Seconds for a row's tests, or for each input of a program that reads one. A slower program scores 0. Time that it
    waits for a processor does not count."""
    concurrency: Annotated[Annotated[int, Field(ge=1, le=1024)] | None, HOW_TO_RUN] = None
    """Programs that run at once. Defaults to the number of cores."""

    @property
    def workers(self) -> int:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return self.concurrency or cores or 1


class PythonReward(BaseReward):
    """What a function of yours returns. One that was written for TRL or verl works unchanged."""

    kind: Literal["python"]
    function: Annotated[Function, LOCATION]
    """`file.py:name`."""
    args: Keywords = {}
    """More keyword arguments for the function. Recipes are stored, so keep secrets in environment variables."""
    concurrency: Annotated[PositiveInt, HOW_TO_RUN] = 1
    """Responses that are scored at once: in one event loop by an `async` function, else in as many processes."""
    timeout: Timeout = 60
    """Seconds for one response, after which it gets `on_timeout`."""
    on_timeout: float | None = None
    """The score, before its weight, of a response that takes longer. By default it is unscored."""


def rows_at_once(rewards: Sequence[BaseReward]) -> int:
    """How many responses to score together, however small the shards are.

    A batch ends with its slowest call, so it holds several rounds of them.
    """
    at_once = [each.concurrency for each in rewards if isinstance(each, PythonReward)]
    at_once += [each.workers for each in rewards if isinstance(each, CodeReward)]
    return max((4 * each for each in at_once if each > 1), default=1)


class LengthReward(BaseReward):
    """A penalty on long answers: 0 up to `start` tokens, falling in a straight line to -1 at `limit`."""

    kind: Literal["length"]
    start: NonNegativeInt = 0
    """Tokens that cost nothing."""
    limit: PositiveInt
    """A response of this many tokens, or more, scores -1."""

    @property
    def bounds(self) -> Sequence[float]:
        return -1, 0

    @model_validator(mode="after")
    def _starts_below_its_limit(self) -> Self:
        if self.start >= self.limit:
            raise ValueError("start should be below limit")
        return self


class EnvironmentReward(BaseReward):
    """What the episode's environment or agent gave."""

    kind: Literal["environment"]


class NeuralReward(Endpoint, BaseReward):
    """A reward that asks a model, which runs here or behind a URL."""

    model: Annotated[str, Field(min_length=1), LOCATION]
    """A Hugging Face hub name, or a folder."""
    engine: Annotated[Literal["transformers", "vllm"], HOW_TO_RUN] = "transformers"
    """Without a `url`: `transformers` runs the model in a worker, and `vllm` starts a server for it."""
    vllm_args: VllmArguments = []
    """More arguments for that server's `vllm serve`."""
    concurrency: Annotated[PositiveInt, HOW_TO_RUN] = 16
    """Requests in flight to a server. For a judge on `transformers`, verdicts that are decoded at once."""
    request_timeout: Timeout = 600
    """Seconds for one request to a server, after which it is sent again."""

    @property
    def local_model(self) -> str | None:
        return self.model

    @property
    def needs_gpu(self) -> bool:
        return not self.is_remote

    @model_validator(mode="after")
    def _arguments_have_a_server(self) -> Self:
        if self.vllm_args and (self.is_remote or self.engine != "vllm"):
            raise ValueError("vllm_args are for a server that Ratchet starts: set engine to vllm, and give no url")
        return self


class ModelReward(NeuralReward):
    """The output of a sequence classifier, or of a model with OpenRLHF's or Athene's head."""

    is_repeatable = True

    kind: Literal["model"]
    label: str | None = None
    """For a model with several labels, the one whose probability is the score."""
    reads: Literal["conversation", "response", "rendered"] = "conversation"
    """Whether the model sees the prompt and the response under its template, the response alone, or the two joined
    as they are, because the prompt already holds a template."""
    truncate_to: Annotated[int, Field(ge=2)] | None = None
    """A longer text, or one beyond the model's context, keeps its first tokens and its last, and is not unscored."""
    value_head_prefix: str | None = None
    """The name of OpenRLHF's head, if it is an unusual one that `config.json` does not give."""
    batch_tokens: Annotated[int, Field(ge=1), HOW_TO_RUN] = 4096
    """Tokens in one forward pass of the `transformers` engine, padding included."""
    served_model: Annotated[str | None, HOW_TO_RUN] = None
    """The name for the model of the server at `url`, if it is not `model`."""


class JudgeReward(NeuralReward, ChatModel):
    """The score that a language model writes after reading the question and the response."""

    kind: Literal["judge"]
    model: Annotated[str, Field(min_length=1), LOCATION]
    """A Hugging Face hub name, or a folder. With `url`, the endpoint's name for the model."""
    url: Annotated[str | None, HOW_TO_RUN] = None
    """An OpenAI-compatible endpoint, up to `/chat/completions`. It usually ends in `/v1`."""
    api_key_variable: Variable = "JUDGE_API_KEY"
    """The environment variable that holds the endpoint's key. Recipes are stored, so they never hold it."""
    template: str | None = None
    """Replaces the default prompt. `{question}`, `{response}` and `{reference}` are filled in."""
    reference: bool = True
    """Whether the default prompt shows the reference answer, where a row has one."""
    tag: Annotated[str, Field(pattern=r"^[\w-]+$")] = "score"
    """The judge writes its score between `<tag>` and `</tag>`."""
    scale: Annotated[list[float], Field(min_length=2, max_length=2)] = [0, 1]
    """The lowest and the highest score. A verdict outside them is unreadable."""
    votes: PositiveInt = 1
    """Verdicts on each response. Its score is the mean of the readable ones."""
    temperature: Annotated[float, Field(ge=0)] | Literal["omit"] | None = None
    """Defaults to greedy for one vote, and to 0.7 for several. `omit` sends an endpoint none, as reasoning models
    require."""
    max_new_tokens: PositiveInt = 1024
    """A verdict that has not ended by then is unreadable."""

    @property
    def needs_answer(self) -> bool:
        return "{reference}" in (self.template or "")

    @property
    def local_model(self) -> str | None:
        return None if self.is_remote else self.model

    @property
    def bounds(self) -> Sequence[float]:
        return self.scale

    @property
    def sampling_temperature(self) -> float:
        if self.temperature is None or self.temperature == "omit":
            return 0.7 if self.votes > 1 else 0.0
        return self.temperature

    @field_validator("template")
    @classmethod
    def _has_known_placeholders(cls, template: str | None) -> str | None:
        # Braces after a word are LaTeX's, as in \boxed{answer}.
        for word in re.findall(r"(?<![\w}^])\{([a-z_]{4,})\}", template or ""):
            if word not in PLACEHOLDERS:
                raise ValueError(f"{{{word}}} is none of {{question}}, {{response}} and {{reference}}")
        if template is not None and "{response}" not in template:
            raise ValueError("it should be the prompt's text, with {response} where the judged response goes")
        return template

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.scale[0] >= self.scale[1]:
            raise ValueError("write the scale as [lowest, highest]")
        if self.votes > 1 and self.temperature == 0:
            raise ValueError("at temperature 0 all votes would be the same; raise it, or set votes to 1")
        if self.temperature == "omit" and not self.is_remote:
            raise ValueError("temperature: omit is for an endpoint; give a url, or a number")
        if self.needs_answer and not self.reference:
            raise ValueError("reference is false, so remove {reference} from the template")
        return self


AnyReward = Annotated[
    MathReward
    | MatchReward
    | ChoiceReward
    | JsonReward
    | RegexReward
    | CodeReward
    | PythonReward
    | LengthReward
    | EnvironmentReward
    | ModelReward
    | JudgeReward,
    Field(discriminator="kind"),
]


def reward_range(rewards: Sequence[AnyReward]) -> tuple[float, float] | None:
    """The lowest and the highest weighted sum, if every reward has known bounds."""
    if not all(reward.bounds for reward in rewards):
        return None
    # A reward adds nothing where it does not apply, and its floor where it is held back.
    terms = [
        [*(each.weight * bound for bound in each.bounds), each.lowest, *[0.0] * (each.sources is not None)]
        for each in rewards
    ]
    return sum(map(min, terms)), sum(map(max, terms))
