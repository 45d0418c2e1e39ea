"""The settings of training."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from ratchet.recipe.base import (
    HOW_TO_RUN,
    LOCATION,
    OR_BUILT_IN,
    Function,
    Keywords,
    Section,
    Switch,
    Texts,
    one_of_or_class,
)

LossName = Literal["sft", "dpo", "grpo", "dr_grpo", "gspo", "cispo", "distill", "reward"]
TrainsOn = Literal["responses", "pairs", "advantages"]
"""What a selector gives, and a loss takes."""
Turns = Literal["all", "last"]


class Lora(Section):
    """The adapter that `train.lora` describes. It carries over from one iteration to the next."""

    rank: PositiveInt = 16
    """Of each layer's update."""
    alpha: PositiveInt = 32
    """The update is scaled by alpha / rank."""
    target_modules: Texts | None = None
    """Names of the layers to adapt, such as `q_proj`. Defaults to every linear layer but the output."""


class Dpo(Section):
    beta: Annotated[float, Field(gt=0)] = 0.1
    """Higher keeps the model nearer the reference. With `length_normalize` it needs to be some tens of times larger."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    """The assumed chance that a pair is the wrong way round."""
    length_normalize: bool = False
    """Compare responses by their mean log-ratio a token, and not by its sum."""
    nll_weight: Annotated[float, Field(ge=0)] = 0.0
    """Add this much of the `sft` loss on the chosen responses, which keeps them from becoming less likely too."""


class Grpo(Section):
    clip_low: Annotated[float, Field(gt=0, le=1)] = 0.2
    """A token is pushed down no further once its probability has fallen by this share within an iteration."""
    clip_high: Annotated[float, Field(gt=0)] = 0.2
    """The same, for a token that is pushed up."""
    average: Literal["token", "sequence"] = "token"
    """Whether every token of a step counts alike, or every response. `gspo` and `dr_grpo` set their own."""
    kl_weight: Annotated[float, Field(ge=0)] = 0.0
    """Of the KL divergence from `train.reference`. This key and the next two apply to every loss on advantages."""
    entropy_weight: Annotated[float, Field(ge=0)] = 0.0
    """Of a bonus for the mean entropy of a token."""
    importance_cap: Annotated[float, Field(ge=1)] | None = 2.0
    """A token is weighted by its probability in the trainer over that in the sampler, up to this. null turns the
    weight off."""


class Gspo(Section):
    clip_low: Annotated[float, Field(gt=0, le=1)] = 3e-4
    """A response is pushed down no further once the geometric mean of its tokens' probabilities has fallen by this
    share within an iteration."""
    clip_high: Annotated[float, Field(gt=0)] = 4e-4
    """The same, for a response that is pushed up."""


class Cispo(Section):
    max_ratio: Annotated[float, Field(ge=1)] = 5.0
    """A token is weighted by its probability now over that at the start of the iteration, up to this."""


class RewardLoss(Section):
    center_weight: Annotated[float, Field(ge=0)] = 0.0
    """Of a penalty that keeps the scores around 0, which the pairs alone do not. 0.01 is usual."""


class Distill(Section):
    weight: Annotated[float, Field(gt=0)] = 1.0
    """Of the divergence from the teacher, beside the advantages that `select.method` gives."""


class Train(Section):
    """How the model is updated. The optimizer is AdamW, and its state carries over from one iteration to the next."""

    loss: Annotated[LossName | Function, one_of_or_class(LossName), LOCATION, OR_BUILT_IN] = "sft"
    """`sft` imitates responses, `dpo` learns from pairs, `reward` trains a reward model on pairs, `distill` learns from
    the `teacher`'s log-probs, and the others from advantages. It must fit `select.method`. `file.py:Class` is
    [a loss of your own](extending.md)."""
    loss_args: Keywords = {}
    """Keyword arguments for the class of a loss of your own."""
    turns: Turns | None = None
    """Which assistant turns of a conversation in a file get loss. Defaults to `all` under `generate.by: data` and
    for a reward model, and to `last` elsewhere. Every turn of an episode that was sampled gets loss."""
    dpo: Dpo = Dpo()
    grpo: Grpo = Grpo()
    gspo: Gspo = Gspo()
    cispo: Cispo = Cispo()
    reward: RewardLoss = RewardLoss()
    distill: Distill = Distill()
    reference: Literal["start", "previous"] = "start"
    """What `dpo` and `grpo.kl_weight` hold the model near: the starting model, or the weights that each iteration's
    training begins with."""
    restart: bool = False
    """Train the starting model, with a fresh optimizer, in every iteration. Sampling still uses the latest weights."""
    backend: Annotated[Literal["single", "fsdp", "deepspeed"], HOW_TO_RUN] = "single"
    """`single` trains in one process. `fsdp` and `deepspeed` shard the work over several."""
    processes: Annotated[PositiveInt | None, HOW_TO_RUN] = None
    """Ranks for `fsdp` and `deepspeed`, one to a GPU. Defaults to the trainer's GPUs, or 1 without any."""
    zero_stage: Annotated[int, Field(ge=1, le=3), HOW_TO_RUN] = 3
    """What `deepspeed` shards: 1 the optimizer, 2 gradients too, 3 weights too."""
    offload: Annotated[bool, HOW_TO_RUN] = False
    """With `fsdp` or `deepspeed`, keep what is sharded in host memory."""
    lora: Annotated[Lora | None, Switch] = None
    """Train an adapter instead of all weights. `true` or `{}` takes the defaults."""
    freeze_vision: bool = True
    """In a vision-language model, train only the language model, and not the vision encoder and its projector."""
    learning_rate: Annotated[float, Field(ge=0)] = 1e-5
    """The highest rate, which the warm-up ends at."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """After the warm-up, the rate stays, or falls towards 0 at `total_steps`."""
    total_steps: PositiveInt | None = None
    """The step at which a `linear` or `cosine` schedule ends, and training with it. Defaults to the steps that the data
    gives, where those are known: see [Schedules](training.md#schedules)."""
    warmup_steps: Annotated[int, Field(ge=0)] = 0
    """The rate rises linearly over this many of the run's first steps."""
    batch_size: PositiveInt = 32
    """Examples in one optimizer step, over all ranks: responses, or for `dpo` and `reward` pairs."""
    epochs: PositiveInt = 1
    """Passes over an iteration's examples, or under `generate.by: data` over all of the data."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    """Applied to matrices, not to biases and norms."""
    max_grad_norm: Annotated[float, Field(gt=0)] | None = 1.0
    """Gradients are clipped to this norm. null turns clipping off."""
    micro_batch_tokens: Annotated[PositiveInt, HOW_TO_RUN] = 2048
    """Tokens in one forward pass. A prompt counts once for its responses, or where the model cannot be packed, padding
    counts. A longer example goes alone, and other ranks then take as many tokens."""
    gradient_checkpointing: Annotated[bool, HOW_TO_RUN] = False
    """Recompute activations in the backward pass, to save memory."""
    snapshot_minutes: Annotated[float, Field(ge=0), HOW_TO_RUN] = 30
    """How often training saves a snapshot to resume from."""

    @model_validator(mode="after")
    def _one_process_is_single(self) -> Self:
        if self.backend == "single" and (self.processes or 1) > 1:
            raise ValueError("the single backend is one process; set backend to fsdp or deepspeed")
        return self
