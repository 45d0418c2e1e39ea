"""LoRA, through peft."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from ratchet.errors import InputError, first_line
from ratchet.recipe import Recipe
from ratchet.seeds import derive_seed


def add_adapter(model: Any, recipe: Recipe, without: Sequence[torch.nn.Module] = ()) -> Any:
    """The model with its weights frozen and a new adapter, which is the same on every rank and at every attempt."""
    import peft  # takes seconds

    from ratchet.models.merge import adapts_a_tied_layer

    settings = recipe.train.lora
    assert settings
    targets = settings.target_modules or "all-linear"
    is_classifier = type(model).__name__.endswith("ForSequenceClassification")
    task = "SEQ_CLS" if is_classifier else "CAUSAL_LM"  # peft trains the whole of a classifier's head
    config = peft.LoraConfig(r=settings.rank, lora_alpha=settings.alpha, target_modules=targets, task_type=task)
    if left_out := [re.escape(name) for name, module in model.named_modules() if module in without]:
        config.exclude_modules = rf"({'|'.join(left_out)})(\..*)?"
    torch.manual_seed(derive_seed(recipe.seed, "lora"))
    try:
        model = peft.get_peft_model(model, config, autocast_adapter_dtype=False).eval()
    except ValueError as error:
        raise InputError(f"train.lora does not fit the model: {first_line(error)}.") from None
    if recipe.generate.engine == "vllm" and adapts_a_tied_layer(model):
        raise InputError(
            "train.lora.target_modules names the embeddings or the output layer, which this model has tied, and vLLM "
            "cannot load them apart. Take that name out, or set generate.engine to transformers."
        )
    return model


def load(model: Any, adapter_folder: Path) -> Any:
    """Give a model's new adapter the weights that `save` wrote."""
    import peft

    peft.set_peft_model_state_dict(model, load_file(adapter_folder / "adapter_model.safetensors"))
    return model


@contextmanager
def adapter_disabled(model: Any) -> Iterator[None]:
    """The model computes as the starting one. peft's own switch also changes which weights are trained."""
    from peft.tuners.lora import LoraLayer

    scales = [(each.scaling, each.scaling["default"]) for each in model.modules() if isinstance(each, LoraLayer)]
    for scaling, _ in scales:
        scaling["default"] = 0.0
    try:
        yield
    finally:
        for scaling, scale in scales:
            scaling["default"] = scale


@torch.no_grad()
def randomize(model: Any) -> None:
    """Each layer's update gets a tenth of the norm of its weights."""
    from peft.tuners.lora import LoraLayer

    generator = torch.Generator().manual_seed(0)
    layers: list[Any] = [each for each in model.modules() if isinstance(each, LoraLayer)]
    for layer in layers:
        factors = [each for name, each in layer.named_parameters() if name.startswith("lora_")]
        for factor in factors:
            factor.data = torch.randn(factor.shape, generator=generator)
        weights = torch.stack([each.norm().float() for each in layer.get_base_layer().parameters()]).norm()
        scale = 0.1 * weights / layer.get_delta_weight("default").norm()
        for factor in factors:
            factor.mul_(scale.sqrt())


def save(model: Any, folder: Path, base_name: str) -> None:
    model.peft_config["default"].base_model_name_or_path = base_name
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # an empty template


def merge(model: Any) -> Any:
    """The plain model that this one amounts to. Whoever shares its frozen weights keeps them as they are."""
    from peft.tuners.lora import LoraLayer

    from ratchet.models.merge import merge_in

    for layer in (each for each in model.modules() if isinstance(each, LoraLayer)):
        for parameter in layer.get_base_layer().parameters():
            parameter.data = parameter.data.clone()  # peft merges in place
    return merge_in(model)
