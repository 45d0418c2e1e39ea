"""Every setting, declared once. The docstrings become the reference page and the JSON schema."""

from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from ratchet.recipe.base import HOW_TO_RUN, LOCATION, NEEDED_BY_LOOP, Section, Share, Texts
from ratchet.recipe.hardware import Gpus, Vllm
from ratchet.recipe.rewards import AnyReward, BaseReward


class Columns(Section):
    prompt: str | None = None
    """The column of text or chat messages. Name a nested one as `a.b`."""
    answer: str | None = None
    """The column of reference answers."""


class Source(Section):
    """A file or dataset of prompts. A bare string is short for `{path: ...}`."""

    path: Annotated[str, LOCATION]
    """A JSON Lines, JSON, Parquet or CSV file (a path or URL), or the name of a dataset on the Hugging Face hub."""
    name: str = ""
    """Used in prompt ids, in figures by source and in a reward's `sources`. Defaults to the file's stem."""
    weight: Annotated[float, Field(gt=0)] | None = None
    """Its share of the training prompts. With no weights, sources count by size; beside other weights it is 1."""
    config: str | None = None
    """The configuration of a hub dataset."""
    split: str = "train"
    """The split of a hub dataset."""
    limit: PositiveInt | None = None
    """Use only this many rows, from the top."""
    columns: Columns = Columns()

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, given: Any) -> Any:
        return {"path": given} if isinstance(given, str) else given

    @property
    def stem(self) -> str:
        return PurePosixPath(self.path.removesuffix(".gz")).stem


def _give_names(items: Sequence[Source | BaseReward]) -> None:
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
        _give_names(self.sources)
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
    max_unscored: Annotated[Share, HOW_TO_RUN] = 0.5
    """The stage fails if a larger share of answers cannot be scored."""

    @model_validator(mode="after")
    def _name_rewards(self) -> Self:
        _give_names(self.rewards)
        return self


class Select(Section):
    """Which answers are trained on."""

    method: Literal["best_of_n"] = "best_of_n"
    """`best_of_n` keeps the best answers to each prompt."""
    top_k: PositiveInt = 1
    """Answers to keep for each prompt. The earlier one wins a tie."""
    min_reward: float | None = None
    """Keep only answers with at least this reward."""
    keep_duplicates: bool = False
    """Keep an answer whose text repeats a better or earlier one to the same prompt."""
    keep_cut_off: bool = False
    """Keep answers that hit `generate.max_new_tokens`."""
    max_cut_off: Share = 0.9
    """An iteration trains nothing if a larger share of its answers is cut off, unless `keep_cut_off` is set."""


class Lora(Section):
    """The adapter that `train.lora` describes. It carries over from one iteration to the next."""

    rank: PositiveInt = 16
    """Of each layer's update."""
    alpha: PositiveInt = 32
    """The update is scaled by alpha / rank."""
    target_modules: Texts | None = None
    """Names of the layers to adapt, such as `q_proj`. Defaults to every linear layer but the output."""


class Train(Section):
    """How the model is updated. The optimizer is AdamW, and its state carries over from one iteration to the next."""

    loss: Literal["sft"] = "sft"
    """`sft` is the mean negative log-likelihood of the answers' tokens."""
    backend: Annotated[Literal["single", "fsdp", "deepspeed"], HOW_TO_RUN] = "single"
    """`single` trains in one process. `fsdp` and `deepspeed` shard the work over several."""
    processes: Annotated[PositiveInt | None, HOW_TO_RUN] = None
    """Ranks for `fsdp` and `deepspeed`, one to a GPU. Defaults to the trainer's GPUs, or 1 without any."""
    zero_stage: Annotated[int, Field(ge=1, le=3), HOW_TO_RUN] = 3
    """What `deepspeed` shards: 1 the optimizer, 2 gradients too, 3 weights too."""
    offload: Annotated[bool, HOW_TO_RUN] = False
    """With `fsdp` or `deepspeed`, keep what is sharded in host memory."""
    lora: Lora | None = None
    """Train an adapter instead of all weights. `true` or `{}` takes the defaults."""
    learning_rate: Annotated[float, Field(ge=0)] = 1e-5
    """Constant after the warm-up."""
    warmup_steps: Annotated[int, Field(ge=0)] = 0
    """The rate rises linearly over this many of the run's first steps."""
    batch_size: PositiveInt = 32
    """Examples in one optimizer step."""
    epochs: PositiveInt = 1
    """Passes over an iteration's examples."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    """Applied to matrices, not to biases and norms."""
    max_grad_norm: Annotated[float, Field(gt=0)] | None = 1.0
    """Gradients are clipped to this norm. null turns clipping off."""
    micro_batch_tokens: Annotated[PositiveInt, HOW_TO_RUN] = 2048
    """Tokens in one forward pass, padding included. A longer example goes alone."""
    gradient_checkpointing: Annotated[bool, HOW_TO_RUN] = False
    """Recompute activations in the backward pass, to save memory."""
    snapshot_minutes: Annotated[float, Field(ge=0), HOW_TO_RUN] = 30
    """How often a long stage saves a snapshot to resume from: the most training that a crash can cost."""

    @field_validator("lora", mode="before")
    @classmethod
    def _from_switch(cls, given: Any) -> Any:
        return {"true": {}, "false": None}.get(str(given).lower(), given)

    @model_validator(mode="after")
    def _one_process_is_single(self) -> Self:
        if self.backend == "single" and (self.processes or 1) > 1:
            raise ValueError("the single backend is one process; set backend to fsdp or deepspeed")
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
    """The reward at which an answer passes."""

    @property
    def answers(self) -> int:
        return self.n or max(self.pass_at, default=1)

    @model_validator(mode="after")
    def _name_and_check(self) -> Self:
        for named in (self.sources, self.test, self.rewards or []):
            _give_names(named)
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
    stall_after: Annotated[PositiveInt, HOW_TO_RUN] = 3
    """Give up after this many iterations in a row with nothing to train on."""
    device: Annotated[Literal["auto", "cpu", "cuda", "mps"], HOW_TO_RUN] = "auto"
    """`auto` is the first of CUDA, MPS and CPU that is there."""
    precision: Annotated[Literal["auto", "float32", "bfloat16"], HOW_TO_RUN] = "auto"
    """Of computation and of saved models; training keeps float32 weights either way. `auto` is bfloat16 on CUDA
    devices that have it, else float32."""
    trust_remote_code: Annotated[bool, HOW_TO_RUN] = False
    """Let models run the Python code that they ship."""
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
