"""Merges a PEFT adapter into its base, which gives a folder that every engine and backend can load."""

import shutil
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors import safe_open

from ratchet import progress
from ratchet.errors import InputError
from ratchet.models.load import FILE_BYTES, explained, generating_class, load_config, load_weights
from ratchet.models.locate import ADAPTER_WEIGHTS, TOKENIZER, ModelFolder, matching
from ratchet.recipe import Recipe

_TABLES = ("embed_tokens", "wte", "word_embeddings", "lm_head")
_HEADS = ("score.weight", "classifier.weight", "classifier.out_proj.weight")


class Merger:
    def __init__(self, recipe: Recipe) -> None:
        self._trust = recipe.trust_remote_code
        # Where the model may compute in float32, bfloat16 would round much of the adapter away.
        on_gpu = recipe.device == "cuda" or (recipe.device == "auto" and torch.cuda.is_available())
        is_half = recipe.precision == "bfloat16" or (recipe.precision == "auto" and on_gpu)
        self._dtype = torch.bfloat16 if is_half else torch.float32

    def merge(self, adapter: ModelFolder, base: ModelFolder, folder: Path) -> None:
        """If the base's weights have not been downloaded, `folder` gets all files but the weights."""
        with explained(adapter, "adapter"):
            settings = peft.PeftConfig.from_pretrained(str(adapter.path))
            with safe_open(adapter.path / ADAPTER_WEIGHTS, "pt") as file:
                shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        if settings.is_prompt_learning:
            raise InputError(f"{adapter.name} is a learnt prompt, which cannot be merged into weights. Use LoRA.")
        model = self._base_model(_without_adapter(base, folder.with_suffix(".base")), settings, shapes)
        if model.device.type == "meta":
            model.config.architectures = [type(model).__name__]
            model.config.save_pretrained(folder)
        else:
            model = _merged(model, adapter, settings)
            model.generation_config = transformers.GenerationConfig()  # the real one is copied below
            model.save_pretrained(folder, max_shard_size=FILE_BYTES)
        _copy_the_rest(adapter, base, folder)
        adapter.require_unchanged()

    def _base_model(self, base: ModelFolder, settings: Any, shapes: dict[str, list[int]]) -> Any:
        """With the output layer and the number of embeddings that the adapter was trained with."""
        config = load_config(base, self._trust)
        auto_class, supplied = generating_class(base, config), set()
        if settings.task_type == "SEQ_CLS":
            auto_class = transformers.AutoModelForSequenceClassification
            supplied = {name.removeprefix("base_model.model.") for name in shapes}
            config.num_labels = next((shapes[name][0] for name in shapes if name.endswith(_HEADS)), config.num_labels)
        if base.commit and not any(base.path.glob("model*.safetensors")):
            with torch.device("meta"), explained(base, "config"):
                model = auto_class.from_config(config, trust_remote_code=self._trust)
        else:
            model = load_weights(auto_class, base, self._dtype, self._trust, supplied=supplied, config=config)
        endings = tuple(f"{table}.{part}" for table in _TABLES for part in ("weight", "base_layer.weight"))
        if rows := next((shapes[name][0] for name in shapes if name.endswith(endings)), None):
            model.resize_token_embeddings(rows, mean_resizing=False)
        return model


def _merged(model: Any, adapter: ModelFolder, settings: Any) -> Any:
    progress.pulse()
    with explained(adapter, "adapter"), warnings.catch_warnings(action="ignore"):
        wrapped = peft.get_peft_model(model, settings)
        try:
            report = wrapped.load_adapter(str(adapter.path), "default", torch_device="cpu")
        except RuntimeError as error:  # its first line names no cause
            raise RuntimeError(str(error).splitlines()[-1]) from error
        if strays := [*report.missing_keys, *report.unexpected_keys]:  # peft itself only warns
            raise InputError(
                f"The adapter {adapter.name} does not fit its base model, a {type(model).__name__}: only one of them "
                f"has {strays[0]}. Correct its adapter_config.json."
            )
        return merge_in(wrapped)


def adapts_a_tied_layer(wrapped: Any) -> bool:
    """Whether the embeddings and the output layer are one matrix, and either has an adapter."""
    layers = [wrapped.get_input_embeddings(), wrapped.get_output_embeddings()]
    is_tied = layers[1] is not None and _bare(layers[0]).weight is _bare(layers[1]).weight
    return is_tied and any(isinstance(layer, BaseTunerLayer) for layer in layers)


def merge_in(wrapped: Any) -> Any:
    """The plain model that computes as this one does. peft would merge one tied layer's adapter into both."""
    if adapts_a_tied_layer(wrapped):
        head = _bare(wrapped.get_output_embeddings())
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
    model = wrapped.merge_and_unload()
    inputs, outputs = model.get_input_embeddings(), model.get_output_embeddings()
    if outputs is not None and outputs.weight.data_ptr() != inputs.weight.data_ptr():
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return model


def _bare(layer: Any) -> Any:
    return getattr(layer, "base_layer", layer)


def _without_adapter(base: ModelFolder, links: Path) -> ModelFolder:
    """transformers would apply an adapter that lies beside the weights, unmerged."""
    links.mkdir()
    for file in base.files:
        (links / file.name).symlink_to(file)
    return replace(base, path=links)


def _copy_the_rest(adapter: ModelFolder, base: ModelFolder, folder: Path) -> None:
    """The adapter's tokenizer replaces all of the base's, and its other files replace those of the same name."""
    has_own_tokenizer = bool(matching(adapter.path, ["tokenizer.json", "vocab.*", "*.model", "*.tiktoken"]))
    others = ["generation_config.json", "*processor_config.json"]
    of_base = matching(base.path, [*others, *([] if has_own_tokenizer else TOKENIZER)])
    for file in (*of_base, *matching(adapter.path, others + TOKENIZER)):
        shutil.copyfile(file, folder / file.name)
    for file in base.files:
        if file.suffix == ".py":
            shutil.copyfile(file, folder / file.name)
