"""The recipe, made of its sections. A setting's docstring becomes the reference page and the JSON schema."""

from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from ratchet.recipe.base import HOW_TO_RUN, LOCATION, NEEDED_BY_LOOP, Arguments, Section
from ratchet.recipe.cluster import Ray
from ratchet.recipe.data import Data
from ratchet.recipe.evaluate import Evaluate
from ratchet.recipe.generate import Generate, Sampling
from ratchet.recipe.hardware import Gpus
from ratchet.recipe.rewards import AnyReward
from ratchet.recipe.sandbox import SandboxSettings
from ratchet.recipe.score import Score
from ratchet.recipe.select import Select
from ratchet.recipe.teacher import Teacher
from ratchet.recipe.trackers import TrackerName
from ratchet.recipe.train import Train, Turns


class Recipe(Section):
    """One post-training job."""

    name: Annotated[str | None, HOW_TO_RUN] = None
    """The run's default name. Defaults to the recipe file's stem."""
    model: Annotated[str, LOCATION, NEEDED_BY_LOOP] = ""
    """The starting model: a Hugging Face hub name, a folder with safetensors weights, or `run:NAME`."""
    image_processor: Arguments = {}
    """Settings for a vision model's image processor, such as `max_pixels` or `do_image_splitting`."""
    seed: int = 0
    """The order of prompts, every sample and the order of training all derive from it."""
    iterations: Annotated[PositiveInt, HOW_TO_RUN] = 3
    """Raise it and run again to go on."""
    checkpoint_every: PositiveInt = 1
    """Save, evaluate and gate after every this many iterations, and after the last. In between, new weights go
    straight to the sampler."""
    stall_after: Annotated[PositiveInt, HOW_TO_RUN] = 3
    """Give up after this many iterations in a row with nothing to train on."""
    keep_checkpoints: Annotated[Annotated[int, Field(ge=0)] | None, HOW_TO_RUN] = None
    """Delete the models of all but this many of the latest checkpoints as the run goes. Best, head and those that a
    rerun needs always stay. By default all are kept."""
    stuck_after_minutes: Annotated[float, Field(gt=0), HOW_TO_RUN] = 30
    """A worker that makes no progress for this long is reported, with where it is stuck, and started again."""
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
    ray: Ray = Ray()
    sandbox: SandboxSettings = SandboxSettings()
    data: Data = Data()
    teacher: Teacher | None = None
    """A stronger model, to write the responses or to distil from."""
    generate: Generate = Generate()
    score: Score = Score()
    select: Select = Select()
    train: Train = Train()
    evaluate: Evaluate = Evaluate()
    phases: Annotated[list[dict[str, Any]], Field(exclude_if=lambda phases: not phases), HOW_TO_RUN] = []
    """Runs to do [one after another](phases.md). Each has a `name`, and the keys that it changes."""

    _clock: datetime | None = None
    """What a chat template takes for the present. A run sets it to its own start, so that its prompts stay the same."""

    _has_tools: bool = False
    """Whether conversations that are to be trained on define or call tools. Whoever reads them sets it."""

    @property
    def epochs_in_an_iteration(self) -> int:
        return 1 if self.generate.by == "data" else self.train.epochs

    @model_validator(mode="after")
    def _tell_sources_what_a_task_is(self) -> Self:
        tasks = (*self.data.sources, *self.evaluate.sources, *self.evaluate.test)
        for source in tasks:
            source._whole_rows = bool(self.generate.environment or self.generate.agent)
        for source in (*tasks, *self.select.fixed):
            source.expect([*self.score.rewards, *self.evaluation_rewards])
            source._instruction = self.data.instruction
        return self

    @property
    def turns(self) -> Turns:
        return self.train.turns or ("all" if self.generate.by == "data" else "last")

    @property
    def evaluation_rewards(self) -> list[AnyReward]:
        return self.evaluate.rewards or self.score.rewards

    @property
    def evaluation_sampling(self) -> Sampling:
        n, temperature = self.evaluate.answers, self.evaluate.temperature
        if temperature is None:
            estimates_divergence = self.teacher and self.generate.by == "model" and not self.evaluation_rewards
            temperature = self.generate.temperature if n > 1 or estimates_divergence else 0.0
        max_new_tokens = self.evaluate.max_new_tokens or self.generate.max_new_tokens
        return self.generate.model_copy(update={"n": n, "temperature": temperature, "max_new_tokens": max_new_tokens})
