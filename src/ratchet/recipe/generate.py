"""The `generate` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from ratchet.recipe.base import HOW_TO_RUN, LOCATION, OR_BUILT_IN, Function, Section, Switch, Texts, is_code
from ratchet.recipe.hardware import Vllm


class Sampling(Section):
    n: PositiveInt = 4
    """Responses for each prompt."""
    temperature: Annotated[float, Field(ge=0)] = 1.0
    """0 is greedy."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample from the likeliest tokens that together reach this probability."""
    top_k: Annotated[int, Field(ge=0)] | None = None
    """Sample from this many of the likeliest tokens. 0 and null mean all."""
    repetition_penalty: Annotated[float, Field(gt=0)] = 1.0
    """Above 1, makes tokens of the prompt and of the response so far less likely."""
    max_new_tokens: PositiveInt = 512
    """A response that has not ended by then is cut off."""
    max_prompt_tokens: PositiveInt | None = None
    """Longer prompts are skipped, as are those that leave no room for `max_new_tokens` in the model's context."""
    truncate_prompts: bool = False
    """Keep the first tokens of a prompt that is too long, instead of skipping it. One with images is still skipped."""
    max_total_tokens: Annotated[int, Field(ge=2)] | None = None
    """A response is also cut off when it and its prompt reach this length."""
    stop: Texts = []
    """Texts that finish a response. They are not part of it."""
    skip_special_tokens: bool = False
    """Leave the tokenizer's special tokens out of a response's text. Its token ids keep them."""

    @property
    def reshaped_by(self) -> list[str]:
        """The settings in use that make the distribution sampled from another than that of the log-probs."""
        in_use = {"top_p": self.top_p < 1, "top_k": self.top_k, "repetition_penalty": self.repetition_penalty != 1}
        return [name for name, used in in_use.items() if used]

    @model_validator(mode="after")
    def _stops_are_not_empty(self) -> Self:
        if "" in self.stop:
            raise ValueError("a stop text cannot be empty")
        return self


class Adaptive(Section):
    """`generate.adaptive` samples in rounds, and stops on a prompt once the selector would keep something of it."""

    step: PositiveInt = 2
    """Responses that a prompt gets in each round."""
    max_answers: PositiveInt | None = None
    """The most for one prompt. Defaults to twice `generate.n`."""


class Tool(Section):
    """An item of `generate.tools`. Its `function` may stand for the whole item."""

    function: Annotated[str, LOCATION, OR_BUILT_IN]
    """`file.py:name`, a function with type hints and a docstring. Or `python`, which runs a program in the sandbox."""

    @property
    def name(self) -> str:
        return self.function.rpartition(":")[2]

    @model_validator(mode="before")
    @classmethod
    def _from_function(cls, given: Any) -> Any:
        return {"function": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _is_known(self) -> Self:
        if self.function != "python" and not is_code(self.function):
            raise ValueError(f"write the tool as 'file.py:name', or as python, not '{self.function}'")
        return self


class Generate(Sampling):
    """How responses are sampled. The model's own generation config supplies its end tokens and nothing else."""

    by: Literal["model", "teacher", "data"] = "model"
    """Who writes the responses: the model that is trained, the `teacher`, or nobody, as the rows of `data.sources`
    already hold them."""
    prompt_suffix: str = ""
    """Text that follows each prompt after its template, for the response to go on from."""
    tools: list[Tool] = []
    """Functions that the model may call, over several turns. See [Episodes](episodes.md)."""
    environment: Annotated[Function | None, LOCATION] = None
    """`file.py:Class`, made once for each episode. Its methods are tools, answer replies and give a reward."""
    agent: Annotated[Function | None, LOCATION] = None
    """`file.py:name`, a function that plays each episode through an OpenAI-compatible address, and returns its final
    answer or a reward."""
    max_turns: PositiveInt = 10
    """Model calls in one episode. `max_new_tokens` is for each of them."""
    max_tool_output: PositiveInt = 4000
    """Characters of a tool's result, or of an observation. A longer one loses its middle, and says so."""
    tool_timeout: Annotated[float, Field(gt=0), HOW_TO_RUN] = 60
    """Seconds for one call of a tool or of an environment's method, and for an agent between two model calls."""
    concurrency: Annotated[PositiveInt | None, HOW_TO_RUN] = None
    """Episodes under way at once, each with a process. Defaults to four times `batch_size`, or to twice what the vLLM
    servers take."""
    adaptive: Annotated[Adaptive | None, Switch] = None
    """Give responses to the prompts that need them; `n` is then the most on average. `true` takes the defaults."""
    ahead: NonNegativeInt = 0
    """Sample this many iterations ahead of training, with weights that are as many iterations old. See
    [Running ahead](scale.md#running-ahead)."""
    engine: Annotated[Literal["transformers", "vllm"], HOW_TO_RUN] = "transformers"
    """`transformers` runs the model in a worker. `vllm` uses a server, which Ratchet starts or attaches to."""
    vllm: Vllm = Vllm()
    batch_size: Annotated[PositiveInt, HOW_TO_RUN] = 64
    """Responses that the `transformers` engine decodes at once."""
    shard_size: Annotated[PositiveInt, HOW_TO_RUN] = 64
    """Responses in one committed shard, rounded to whole prompts. A crash costs the shards in progress: one on
    `transformers`, and many on vLLM."""

    @property
    def lag(self) -> int:
        """`ahead`, where responses depend on the weights at all."""
        return self.ahead if self.by == "model" else 0

    @property
    def plays_episodes(self) -> bool:
        return bool(self.tools or self.environment or self.agent)

    def is_sandboxed(self, name: str) -> bool:
        """Whether this is the built-in tool, which keeps its own time."""
        return any(tool.function == name for tool in self.tools)

    @property
    def most_answers(self) -> int:
        return (self.adaptive.max_answers or 2 * self.n) if self.adaptive else self.n

    def draws_in_a_shard(self, sampling: Sampling) -> int:
        return max(self.shard_size // sampling.n, 1)

    @model_validator(mode="after")
    def _a_round_fits(self) -> Self:
        if self.adaptive and self.adaptive.step > min(self.n, self.most_answers):
            raise ValueError("adaptive.step cannot be more than n or adaptive.max_answers")
        return self
