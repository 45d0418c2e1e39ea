"""The `teacher` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from ratchet.recipe.base import HOW_TO_RUN, LOCATION, Arguments, Keywords, Section
from ratchet.recipe.chat_model import ChatModel
from ratchet.recipe.hardware import Variable, VllmArguments


class TeacherExample(Section):
    """An item of `teacher.examples`."""

    prompt: Annotated[str, Field(min_length=1)]
    """The user's turn."""
    response: Annotated[str, Field(min_length=1)]
    """What the teacher seems to have replied."""

    @property
    def name(self) -> str:
        return self.prompt


class Teacher(ChatModel):
    """A stronger model. It writes the responses under `generate.by: teacher`, and `train.loss: distill` learns from
    its log-probs."""

    model: Annotated[str, Field(min_length=1), LOCATION]
    """A Hugging Face hub name, or a folder. With `url`, the endpoint's name for the model."""
    url: Annotated[str | None, HOW_TO_RUN] = None
    """An OpenAI-compatible endpoint, which usually ends in `/v1`. For `distill` it must be a vLLM server."""
    api_key_variable: Variable = "TEACHER_API_KEY"
    """The environment variable that holds the endpoint's key. Recipes are stored, so they never hold it."""
    engine: Annotated[Literal["transformers", "vllm"], HOW_TO_RUN] = "transformers"
    """Without a `url`: `transformers` runs the model in a worker, and `vllm` starts a server for it."""
    vllm_args: VllmArguments = []
    """More arguments for that server's `vllm serve`."""
    concurrency: Annotated[PositiveInt | None, HOW_TO_RUN] = None
    """Requests in flight, or responses that `transformers` decodes at once. Defaults to 16 with a `url`, else to 64."""
    request_timeout: Annotated[float, Field(gt=0), HOW_TO_RUN] = 600
    """Seconds for one request to a server, after which it is sent again."""
    system: str | None = None
    """A system message that only the teacher sees when it writes, in place of the prompt's own."""
    examples: list[TeacherExample] = []
    """Turns that only the teacher sees when it writes, before the prompt's own. They show it how to reply."""
    temperature: Annotated[float, Field(ge=0)] | Literal["omit"] | None = None
    """Defaults to `generate.temperature`. `omit` sends an endpoint none, as reasoning models require."""
    max_new_tokens: PositiveInt | None = None
    """In the teacher's own tokens, reasoning included. Defaults to `generate.max_new_tokens`."""
    keep_reasoning: bool = True
    """Whether the student learns the teacher's reasoning too, or only what follows it."""
    chat_template_args: Arguments = {}
    """Without a `url`: variables for the teacher's chat template, such as `enable_thinking: false`."""
    extra_body: Keywords = {}
    """With a `url`: more fields for each request, such as `reasoning_effort: low`. They are stored with the run."""

    @property
    def at_once(self) -> int:
        return self.concurrency or (16 if self.is_remote else 64)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.vllm_args and (self.is_remote or self.engine != "vllm"):
            raise ValueError("vllm_args are for a server that Ratchet starts: set engine to vllm, and give no url")
        if self.temperature == "omit" and not self.is_remote:
            raise ValueError("temperature: omit is for an endpoint; give a url, or a number")
        for name in self.extra_body.keys() & {"model", "messages", "n", "stream", "seed", "tools"}:
            raise ValueError(f"Ratchet decides a request's {name}; remove it from extra_body")
        return self
