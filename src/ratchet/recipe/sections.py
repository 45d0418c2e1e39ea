"""The recipe and its simpler sections. A setting's docstring becomes the reference page and the JSON schema."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from ratchet.recipe.base import HOW_TO_RUN, LOCATION, NEEDED_BY_LOOP, Section, Share, Texts
from ratchet.recipe.hardware import Gpus, Vllm
from ratchet.recipe.rewards import AnyReward, check_cascades
from ratchet.recipe.select import Select
from ratchet.recipe.sources import Source, give_names
from ratchet.recipe.trackers import TrackerName
from ratchet.recipe.train import Train


class Data(Section):
    """Where prompts come from, and how they are shown to the model."""

    sources: Annotated[list[Source], NEEDED_BY_LOOP] = []
    """The training prompts."""
    prompts_per_iteration: PositiveInt = 256
    """Each iteration takes the next prompts. A source that runs out is reshuffled and starts again."""
    system: str | None = None
    """A system message, for every prompt that has none of its own."""
    format: Literal["auto", "chat", "plain"] = "auto"
    """`chat` applies the model's chat template; `plain` gives a base model the bare text. `auto` is `chat` if the
    model has a template."""

    @model_validator(mode="after")
    def _name_sources(self) -> Self:
        give_names(self.sources)
        return self


class Sampling(Section):
    n: PositiveInt = 4
    """Answers for each prompt."""
    temperature: Annotated[float, Field(ge=0)] = 1.0
    """0 is greedy."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample from the likeliest tokens that together reach this probability."""
    top_k: Annotated[int, Field(ge=0)] | None = None
    """Sample from this many of the likeliest tokens. 0 and null mean all."""
    repetition_penalty: Annotated[float, Field(gt=0)] = 1.0
    """Above 1, makes tokens of the prompt and of the answer so far less likely."""
    max_new_tokens: PositiveInt = 512
    """An answer that has not ended by then is cut off."""
    max_prompt_tokens: PositiveInt | None = None
    """Longer prompts are skipped, as are those that leave no room for `max_new_tokens` in the model's context."""
    stop: Texts = []
    """Texts that finish an answer. They are not part of its response."""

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


class Generate(Sampling):
    """How answers are sampled. The model's own generation config supplies its end tokens and nothing else."""

    engine: Annotated[Literal["transformers", "vllm"], HOW_TO_RUN] = "transformers"
    """`transformers` runs the model in a worker. `vllm` uses a server, which Ratchet starts or attaches to."""
    vllm: Vllm = Vllm()
    batch_size: Annotated[PositiveInt, HOW_TO_RUN] = 64
    """Answers that the `transformers` engine decodes at once."""
    shard_size: Annotated[PositiveInt, HOW_TO_RUN] = 64
    """Answers in one committed shard, rounded to whole prompts: the most sampling that a crash can cost."""


class Score(Section):
    """How answers are scored."""

    rewards: Annotated[list[AnyReward], NEEDED_BY_LOOP] = []
    """The rewards whose weighted sum scores an answer."""
    normalize: bool = False
    """Before selection, shift and scale an iteration's rewards to a mean of 0 and a standard deviation of 1."""
    max_unscored: Annotated[Share, HOW_TO_RUN] = 0.5
    """The stage fails if a larger share of answers cannot be scored."""

    @model_validator(mode="after")
    def _name_rewards(self) -> Self:
        give_names(self.rewards)
        check_cascades(self.rewards)
        return self


class Evaluate(Section):
    """How checkpoints are measured, and which of them are kept."""

    sources: Annotated[list[Source], NEEDED_BY_LOOP] = []
    """Held-out prompts that the gate decides on."""
    test: list[Source] = []
    """Prompts that no decision depends on, scored only for the starting and the best model."""
    rewards: list[AnyReward] | None = None
    """Defaults to `score.rewards`."""
    gate: Literal["not_worse", "improve", "off"] = "not_worse"
    """`not_worse` rejects a candidate that a paired 95% interval shows to be worse than the best; `improve` rejects
    all but a new best; `off` rejects none."""
    patience: Annotated[PositiveInt | None, HOW_TO_RUN] = None
    """Stop after this many checkpoints in a row without a new best."""
    n: PositiveInt | None = None
    """Answers for each prompt. Defaults to the largest of `pass_at`, else 1."""
    temperature: Annotated[float, Field(ge=0)] | None = None
    """Defaults to greedy for one answer, and to `generate.temperature` for several."""
    max_new_tokens: PositiveInt | None = None
    """Defaults to `generate.max_new_tokens`."""
    pass_at: list[PositiveInt] = []
    """For each k here, report the chance that one of k answers passes."""
    majority: bool = False
    """Report how often the commonest final answer passes."""
    pass_reward: float = 1.0
    """The reward at which an answer passes, or counts as right in the shares of groups."""

    @property
    def answers(self) -> int:
        return self.n or max(self.pass_at, default=1)

    @model_validator(mode="after")
    def _name_and_check(self) -> Self:
        for named in (self.sources, self.test, self.rewards or []):
            give_names(named)
        check_cascades(self.rewards or [])
        if max(self.pass_at, default=1) > self.answers:
            raise ValueError(f"pass@{max(self.pass_at)} needs at least that many answers; raise n")
        if self.majority and self.answers < 2:
            raise ValueError("a majority vote needs several answers; set n")
        return self


class Recipe(Section):
    """One post-training job."""

    name: Annotated[str | None, HOW_TO_RUN] = None
    """The run's default name. Defaults to the recipe file's stem."""
    model: Annotated[str, LOCATION, NEEDED_BY_LOOP] = ""
    """The starting model: a Hugging Face hub name, or a folder, with safetensors weights."""
    seed: int = 0
    """The order of prompts, every sample and the order of training all derive from it."""
    iterations: Annotated[PositiveInt, HOW_TO_RUN] = 3
    """Raise it and run again to go on."""
    checkpoint_every: PositiveInt = 1
    """Save, evaluate and gate after every this many iterations, and after the last. In between, new weights go
    straight to the sampler."""
    stall_after: Annotated[PositiveInt, HOW_TO_RUN] = 3
    """Give up after this many iterations in a row with nothing to train on."""
    device: Annotated[Literal["auto", "cpu", "cuda", "mps"], HOW_TO_RUN] = "auto"
    """`auto` is the first of CUDA, MPS and CPU that is there."""
    precision: Annotated[Literal["auto", "float32", "bfloat16"], HOW_TO_RUN] = "auto"
    """Of computation and of saved models; training keeps float32 weights either way. `auto` is bfloat16 on CUDA
    devices that have it, else float32."""
    trust_remote_code: Annotated[bool, HOW_TO_RUN] = False
    """Let models run the Python code that they ship."""
    trackers: Annotated[list[TrackerName], HOW_TO_RUN] = []
    """Also send the metrics to these. Their addresses and keys come from their usual environment variables."""
    gpus: Gpus = Gpus()
    data: Data = Data()
    generate: Generate = Generate()
    score: Score = Score()
    select: Select = Select()
    train: Train = Train()
    evaluate: Evaluate = Evaluate()

    @property
    def evaluation_rewards(self) -> list[AnyReward]:
        return self.evaluate.rewards or self.score.rewards

    @property
    def evaluation_sampling(self) -> Sampling:
        n, temperature = self.evaluate.answers, self.evaluate.temperature
        if temperature is None:
            temperature = self.generate.temperature if n > 1 else 0.0
        max_new_tokens = self.evaluate.max_new_tokens or self.generate.max_new_tokens
        return self.generate.model_copy(update={"n": n, "temperature": temperature, "max_new_tokens": max_new_tokens})
