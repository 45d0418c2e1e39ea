"""The `model` reward: a sequence classifier, which reads the text under its own tokenizer and template."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import jinja2
import torch
from safetensors import safe_open
from transformers import AutoModelForSequenceClassification

from ratchet.errors import InputError, suggest
from ratchet.models.batches import by_token_budget, pad
from ratchet.models.device import choose_placement, out_of_memory_advice, release_memory
from ratchet.models.load import context_length, load_config, load_tokenizer, load_weights
from ratchet.models.locate import ModelFolder
from ratchet.recipe import Recipe
from ratchet.recipe.rewards import ModelReward
from ratchet.records import Sample
from ratchet.score.reward import Reward, Score


class Classifier(Reward):
    def __init__(self, settings: ModelReward, folder: ModelFolder, recipe: Recipe) -> None:
        self._settings = settings
        self._folder = folder
        self._trust = recipe.trust_remote_code
        self._placement = choose_placement(recipe)
        config = load_config(folder, self._trust)
        self._require_trained_head(config)
        self._label = self._label_index(config)
        self._tokenizer = load_tokenizer(folder, self._trust)
        self._longest = min(self._tokenizer.model_max_length, context_length(config) or 2**31)
        self._pad_id = getattr(config.get_text_config(), "pad_token_id", None)
        self._model: Any = None

    def prepare(self, weights: bool) -> None:
        if weights and self._model is None:
            dtype = self._placement.dtype
            self._model = load_weights(AutoModelForSequenceClassification, self._folder, dtype, self._trust)
        if weights:
            with out_of_memory_advice("Choose a smaller reward model, or give it a GPU of its own in gpus.scorer"):
                self._model.to(self._placement.device)

    def park(self) -> None:
        if self._model is not None:
            self._model.to("cpu")
            release_memory()

    def score(self, samples: Sequence[Sample]) -> Iterator[Score]:
        results = [self._encode(sample) for sample in samples]
        readable = [(row, encoding) for row, encoding in enumerate(results) if not isinstance(encoding, Score)]
        lengths = [len(encoding["input_ids"]) for _, encoding in readable]
        for batch in by_token_budget(lengths, self._settings.batch_tokens):
            values = self._forward([readable[index][1] for index in batch])
            for index, value in zip(batch, values, strict=True):
                results[readable[index][0]] = Score(value)
        return iter(results)

    def _encode(self, sample: Sample) -> Any:
        """The model's inputs, or the Score that says why there are none. Nothing is truncated."""
        tokenizer = self._tokenizer
        if self._settings.reads == "response":
            encoding = tokenizer(sample.response)
        elif tokenizer.chat_template:
            conversation = [*sample.messages, {"role": "assistant", "content": sample.response}]
            try:
                encoding = tokenizer(
                    tokenizer.apply_chat_template(conversation, tokenize=False), add_special_tokens=False
                )
            except jinja2.TemplateError as error:
                return Score(None, f"unrenderable: {error}")
        elif tokenizer.sep_token:
            encoding = tokenizer([(sample.question, sample.response)]).data
            encoding = {name: rows[0] for name, rows in encoding.items()}
        else:
            encoding = tokenizer(f"{sample.question}\n\n{sample.response}")
        length = len(encoding["input_ids"])
        if length > self._longest:
            return Score(None, f"too_long: {length} tokens, and {self._folder.name} reads {self._longest}")
        return encoding if length else Score(None, "empty")

    def _forward(self, encodings: list[Any]) -> list[float]:
        rows, device = [encoding["input_ids"] for encoding in encodings], self._placement.device
        pad_id = self._pad_id
        if pad_id is None:
            # A decoder is read at its last token that is not padding, so pad with one that ends no row.
            pad_id = next(id for id in count() if all(row[-1] != id for row in rows))
            self._model.config.get_text_config().pad_token_id = pad_id
        ids, mask = pad(rows, device, value=pad_id)
        inputs = {"input_ids": ids, "attention_mask": mask}
        if "token_type_ids" in encodings[0]:
            inputs["token_type_ids"] = pad([encoding["token_type_ids"] for encoding in encodings], device)[0]
        with out_of_memory_advice("Lower the reward's batch_tokens"), torch.no_grad():
            logits = self._model(**inputs).logits.float()
        if self._label is None:
            return logits[:, 0].tolist()
        independent = self._model.config.problem_type == "multi_label_classification"
        if self._model.config.problem_type != "regression":
            logits = logits.sigmoid() if independent else logits.softmax(-1)
        return logits[:, self._label].tolist()

    def _require_trained_head(self, config: Any) -> None:
        trained = any("ForSequenceClassification" in name for name in config.architectures or ())
        if trained and (files := list(self._folder.path.glob("model*.safetensors"))):
            with torch.device("meta"):
                empty = AutoModelForSequenceClassification.from_config(config, trust_remote_code=self._trust)
            head = {name for name in empty.state_dict() if not name.startswith(f"{empty.base_model_prefix}.")}
            trained = head <= {name for file in files for name in safe_open(file, "pt").keys()}  # noqa: SIM118
        if not trained:
            raise InputError(
                f"{self._folder.name} has no trained reward head, so its scores would be random. "
                "Choose a model that was saved as a ...ForSequenceClassification."
            )

    def _label_index(self, config: Any) -> int | None:
        labels = {str(name): index for index, name in config.id2label.items()}
        wanted = self._settings.label
        if len(labels) == 1:
            return None
        if wanted is None:
            raise InputError(f"{self._folder.name} has the labels {', '.join(labels)}. Set the reward's label to one.")
        matches = [index for name, index in labels.items() if name.lower() == wanted.lower()]
        if not matches:
            raise InputError(f"{self._folder.name} has no label '{wanted}'. {suggest(wanted, labels)}")
        return labels.get(wanted, matches[0])
