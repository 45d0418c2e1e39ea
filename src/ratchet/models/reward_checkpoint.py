"""A reward model's files: which head they hold, and how to present them as an ordinary classifier."""

import json
import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

from ratchet.errors import InputError
from ratchet.models.load import explained, load_config, load_tokenizer, load_weights
from ratchet.models.locate import ModelFolder
from ratchet.recipe.rewards import ModelReward

log = logging.getLogger(__name__)

Encoding = dict[str, list[int]]
"""The inputs that the tokenizer makes of one text."""

_INDEX = "model.safetensors.index.json"
HEAD = "score.weight"
_OPENRLHF_CLASSES = {"RewardModel", "LLMForSequenceRegression"}


class Checkpoint:
    """OpenRLHF's and Athene's heads are one linear layer on the last token, as a decoder classifier's is.

    So they need no code of their own: only another name, and the token that they were trained to read.
    """

    def __init__(self, folder: ModelFolder, trust_remote_code: bool, settings: ModelReward | None = None) -> None:
        self.folder = folder
        self.config = load_config(folder, trust_remote_code)
        self.tokenizer = load_tokenizer(folder, trust_remote_code)
        self._trust = trust_remote_code
        self._homes = tensor_homes(folder)
        self._foreign_head = find_foreign_head(self.config, self._homes, settings)
        if settings and (prefix := settings.value_head_prefix) and self._homes and not self._reads_head(prefix):
            log.warning("The reward's value_head_prefix is ignored: %s has its head under another name.", folder.name)
        self.family: Literal["classifier", "openrlhf", "athene"] = "classifier"
        if self._foreign_head:
            is_athene = self._foreign_head == "v_head.weight" and not hasattr(self.config, "value_head_prefix")
            self.family = "athene" if is_athene else "openrlhf"
            self.config.num_labels, self.config.problem_type = 1, None
            self.config.get_text_config().pad_token_id = None  # or a last token that equals it would be skipped
        self._require_trained_head()
        self.pad_id: int | None = getattr(self.config.get_text_config(), "pad_token_id", None)
        """A decoder is read at its last token that is not this one."""

    def load(self, dtype: torch.dtype) -> Any:
        renamed = {"key_mapping": {f"^{self._foreign_head}$": HEAD}} if self._foreign_head not in (None, HEAD) else {}
        auto_class = AutoModelForSequenceClassification
        return load_weights(auto_class, self.folder, dtype, self._trust, config=self.config, **renamed)

    def lay_out_as_classifier(self, folder: Path) -> None:
        """Fill a new folder for vLLM. It holds links, and a copy of the one shard whose head needs another name."""
        folder.mkdir()
        for file in self.folder.files:
            (folder / file.name).symlink_to(file)
        if not self._foreign_head:
            return

        def fresh(name: str) -> Path:
            (folder / name).unlink(missing_ok=True)  # or the write would go through the link
            return folder / name

        architecture = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES[self.config.model_type]
        config = json.loads((self.folder.path / "config.json").read_bytes())
        config = {key: value for key, value in config.items() if key not in ("auto_map", "num_labels")}
        config |= {"architectures": [architecture], "id2label": {0: "reward"}, "label2id": {"reward": 0}}
        fresh("config.json").write_text(json.dumps(config))
        if self._foreign_head != HEAD:
            homes = dict(self._homes)
            shard = homes[HEAD] = homes.pop(self._foreign_head)
            tensors = load_file(self.folder.path / shard)
            tensors[HEAD] = tensors.pop(self._foreign_head)
            save_file(tensors, fresh(shard), {"format": "pt"})
            fresh(_INDEX).write_text(json.dumps({"metadata": {}, "weight_map": homes}))

    def _reads_head(self, prefix: str) -> bool:
        return f"{prefix}.weight" == (self._foreign_head or HEAD)

    def _require_trained_head(self) -> None:
        name = self.folder.name
        trained = bool(self._foreign_head) or is_classifier(self.config)
        if trained:
            head = self._head_of_classifier()
            if self._foreign_head and head != {HEAD}:
                raise InputError(
                    f"{name} has a value head on a {self.config.model_type}, and Ratchet reads those of decoders "
                    "alone. Call it from a python reward."
                )
            needed = {self._foreign_head} if self._foreign_head else head
            trained = not self._homes or needed <= self._homes.keys()
        if not trained:
            raise InputError(
                f"{name} has no trained reward head, so its scores would be random. Choose a model that was saved "
                "as a ...ForSequenceClassification, or with OpenRLHF's or Athene's head."
            )
        last = {"athene": "cls_token", "openrlhf": "eos_token"}.get(self.family)
        if last and not getattr(self.tokenizer, last):
            raise InputError(
                f"The head of {name} is read at a {last}, and its tokenizer has none. "
                "Save the model's own tokenizer into it."
            )

    def _head_of_classifier(self) -> set[str]:
        if self.config.model_type not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES and not self._trust:
            raise InputError(
                f"transformers has no classifier for {self.folder.name}, a {self.config.model_type}. If it ships its "
                "own code and you trust that, set trust_remote_code."
            )
        with torch.device("meta"):
            empty = AutoModelForSequenceClassification.from_config(self.config, trust_remote_code=self._trust)
        return {name for name in empty.state_dict() if not name.startswith(f"{empty.base_model_prefix}.")}


def is_classifier(config: Any) -> bool:
    return any("ForSequenceClassification" in each for each in config.architectures or ())


def find_foreign_head(config: Any, homes: Collection[str], settings: ModelReward | None = None) -> str | None:
    """The name of OpenRLHF's or Athene's head, if the model has one."""
    if prefix := getattr(config, "value_head_prefix", None):
        return f"{prefix}.weight"
    prefixes = [settings and settings.value_head_prefix, "value_head", "v_head"]
    if found := next((f"{each}.weight" for each in prefixes if f"{each}.weight" in homes), None):
        return found
    classes = set(config.architectures or ())
    has_labels = config.num_labels > 1 and is_classifier(config)
    if settings and settings.reads == "rendered" and HEAD in homes and not has_labels:
        return HEAD  # no template ends the text, so it gets OpenRLHF's end token
    if not homes and "CustomAutoModelForSequenceClassification" in classes:
        return "v_head.weight"
    return HEAD if classes & _OPENRLHF_CLASSES or hasattr(config, "normalize_reward") else None


def tensor_homes(folder: ModelFolder) -> dict[str, str]:
    """The file of each tensor. Empty while a hub model's only file is not yet fetched."""
    with explained(folder, "weights"):
        if (folder.path / _INDEX).is_file():
            return json.loads((folder.path / _INDEX).read_bytes())["weight_map"]
        files = folder.path.glob("model*.safetensors")
        return {name: file.name for file in files for name in safe_open(file, "pt").keys()}  # noqa: SIM118
