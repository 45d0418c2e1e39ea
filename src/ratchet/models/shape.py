"""A model's sizes, from its config alone, and those of the device."""

import logging
from typing import Any

import torch
from transformers import AutoModel
from transformers.pytorch_utils import Conv1D

from ratchet.errors import first_line
from ratchet.models.device import Placement
from ratchet.models.load import context_length, generating_class, load_config, sees_images
from ratchet.models.locate import ModelFolder
from ratchet.models.machine import Device, Shape
from ratchet.models.vision import vision_modules

log = logging.getLogger(__name__)


def described(placement: Placement) -> Device:
    gpus = range(torch.cuda.device_count() if placement.device.type == "cuda" else 0)
    memory = min((torch.cuda.get_device_properties(index).total_memory for index in gpus), default=0)
    return Device(placement.device.type, placement.dtype.itemsize, memory)


def shape_of(folder: ModelFolder, writes: bool, trust_remote_code: bool) -> Shape | None:
    """Unless it `writes`, it is a reward model, which has no output layer. None if its sizes cannot be told."""
    while folder.base:
        folder = folder.base
    config = load_config(folder, trust_remote_code)
    is_bfloat16 = str(config.dtype).endswith("bfloat16")
    try:
        with torch.device("meta"):
            auto_class = generating_class(folder, config) if writes else AutoModel
            model = auto_class.from_config(config, trust_remote_code=trust_remote_code)
        return _measured(model, folder, writes, is_bfloat16)
    except Exception as error:  # a model's own code may fail in any way, and the job can run without an estimate
        log.warning("The size of %s cannot be told from its config: %s.", folder.name, first_line(error))
        return None


def _measured(model: Any, folder: ModelFolder, writes: bool, is_bfloat16: bool) -> Shape:
    text = model.config.get_text_config()
    vision = vision_modules(model) if writes and sees_images(folder, model.config) else []
    apart = {*(module for each in vision for module in each.modules()), model.get_output_embeddings()}
    modules = {name: module for name, module in model.named_modules() if module not in apart}
    stack = max((each for each in modules.values() if isinstance(each, torch.nn.ModuleList)), key=_count)

    def setting(*names: str, default: int) -> int:
        """The largest, where each layer has its own."""
        value = next((getattr(text, name) for name in names if getattr(text, name, None)), default)
        return max(value) if isinstance(value, list | tuple) else value

    hidden, heads = text.hidden_size, setting("num_attention_heads", default=1)
    head = setting("head_dim", default=hidden // heads)
    feed_forward = setting("moe_intermediate_size", "intermediate_size", "n_inner", "hidden_dim", default=4 * hidden)
    linears = {name: each.weight.shape[::-1] for name, each in modules.items() if isinstance(each, torch.nn.Linear)}
    linears |= {name: each.weight.shape for name, each in modules.items() if isinstance(each, Conv1D)}
    return Shape(
        parameters=_count(model),
        layers=len(stack),
        in_a_layer=_count(stack) // len(stack),
        in_vision=sum(map(_count, vision)),
        vocabulary=text.vocab_size if writes else 0,
        hidden=hidden,
        queries=heads * head,
        keys=setting("num_key_value_heads", default=heads) * head,
        feed_forward=feed_forward * setting("num_experts_per_tok", default=1),
        normalizes_heads=any(name.endswith("q_norm") for name in modules),
        context=context_length(model.config),
        linears={name: (inputs, outputs) for name, (inputs, outputs) in linears.items()},
        is_bfloat16=is_bfloat16,
        other_bytes=sum(path.stat().st_size for path in folder.files if path.suffix != ".safetensors"),
    )


def _count(module: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
