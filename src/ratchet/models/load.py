"""Configs, tokenizers and weights from a folder, with transformers' failures put in plain words."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from ratchet.errors import InputError, first_line
from ratchet.models.inert import refuse_hub_kernels, require_safetensors
from ratchet.models.locate import ModelFolder
from ratchet.models.long_text import MOST_TOKENS

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

FILE_BYTES = 5 * 10**9
"""A file is what a failed transfer repeats, and several travel at once. transformers' own limit is ten times this."""


def load_config(model: ModelFolder, trust_remote_code: bool) -> Any:
    with explained(model, "config"):
        config = transformers.AutoConfig.from_pretrained(model.path, trust_remote_code=trust_remote_code)
        require_safetensors(model, config)
    if not trust_remote_code:
        refuse_hub_kernels(model, config)
    return config


def load_tokenizer(model: ModelFolder, trust_remote_code: bool) -> Any:
    with explained(model, "tokenizer"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(model.path, trust_remote_code=trust_remote_code)
    # Without tokenizer files, transformers builds an empty tokenizer from the config.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise InputError(f"{model.name} has no tokenizer. Save one into it with save_pretrained.")
    return tokenizer


def load_weights(
    auto_class: Any,
    model: ModelFolder,
    dtype: torch.dtype,
    trust_remote_code: bool,
    supplied: Collection[str] = (),
    **options: Any,
) -> Any:
    """A model on the CPU with dropout off. Refuses a checkpoint that would leave any part of it random.

    `supplied` names the weights that the caller will fill in.
    """
    load_config(model, trust_remote_code)  # for its refusals, which a stored checkpoint has not met yet
    with explained(model, "weights"):
        module, report = auto_class.from_pretrained(
            model.path,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
            **options,
        )
    if missing := sorted(set(report["missing_keys"]).difference(supplied)):
        raise InputError(
            f"{model.name} has no weights for {', '.join(missing[:3])}, so it is not a trained "
            f"{type(module).__name__}. Choose a checkpoint that was saved as one."
        )
    # Tensors mapped from a file are aligned as its header happens to leave them, and alignment changes how a CPU
    # rounds. A copy makes loaded weights compute exactly as they did before they were saved. bfloat16 weights are
    # bound for a GPU, and stay mapped, so that all ranks share one copy in host memory.
    for parameter in module.parameters() if dtype == torch.float32 else ():
        parameter.data = parameter.data.clone()
    model.require_unchanged()
    return module.eval()


def sees_images(model: ModelFolder, config: Any) -> bool:
    is_vision_model = hasattr(config, "vision_config") and not config.is_encoder_decoder
    known = is_vision_model and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return known and any(model.path.glob("*processor_config.json"))


def generating_class(model: ModelFolder, config: Any) -> Any:
    """The auto class that loads a model to sample from or train."""
    return transformers.AutoModelForImageTextToText if sees_images(model, config) else transformers.AutoModelForCausalLM


def require_language_model(model: ModelFolder, config: Any) -> None:
    if config.model_type == "paligemma":  # in training, its answer would count as prompt and see its own future
        raise InputError(f"{model.name} attends both ways within a prompt, which is not supported. Choose another.")
    known = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or hasattr(config, "auto_map")
    has_other_head = any("Classification" in name or "MaskedLM" in name for name in config.architectures or ())
    if has_other_head or not (known or sees_images(model, config)):
        kind = next(iter(config.architectures or ()), config.model_type)
        if hasattr(config, "vision_config") and not any(model.path.glob("*processor_config.json")):
            raise InputError(f"{model.name} is a {kind} with no processor. Save one into it with save_pretrained.")
        raise InputError(f"{model.name} is a {kind}, which does not generate text. Choose a causal language model.")


def context_length(config: Any) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or MOST_TOKENS


@contextmanager
def explained(model: ModelFolder, part: str) -> Iterator[None]:
    """For a block that reads the model's files."""
    model.require_unchanged()
    try:
        yield
    except (OSError, ValueError, KeyError, RuntimeError, ImportError, AssertionError, SafetensorError) as error:
        model.require_unchanged()
        if "Padding_idx" in str(error):
            raise InputError(
                f"The pad_token_id in the config of {model.name} is beyond its embedding table. Remove it, or call "
                "resize_token_embeddings and save the model again."
            ) from error
        if "trust_remote_code" in str(error):
            raise InputError(f"{model.name} needs its own code. If you trust it, set trust_remote_code.") from error
        raise InputError(f"Cannot load the {part} of {model.name}: {first_line(error)}.") from error
    model.require_unchanged()
