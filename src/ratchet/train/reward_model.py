"""What differs when a reward model is trained: its head, the text that it reads, and its padding."""

from collections.abc import Iterable
from copy import deepcopy
from itertools import groupby, takewhile
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from ratchet.errors import InputError, first_line
from ratchet.models.chat import ChatFormat
from ratchet.models.load import load_config, load_weights, require_language_model
from ratchet.models.locate import ModelFolder
from ratchet.models.parts import Unrenderable
from ratchet.models.reward_checkpoint import HEAD, find_foreign_head, is_classifier, tensor_homes
from ratchet.models.reward_text import RewardText, up_to_padding
from ratchet.models.template import REFUSALS
from ratchet.records import Example, Place, Sample
from ratchet.seeds import derive_seed
from ratchet.train.examples import to_examples
from ratchet.train.scores import score_every_token


class RewardTraining:
    def __init__(self, chat: ChatFormat) -> None:
        """It adapts `chat`, which saves the tokenizer."""
        self._chat, self._name = chat, chat.model.name
        self._text = RewardText(chat.tokenizer, chat.recipe._clock)
        self._longest = min(chat.tokenizer.model_max_length, chat.context)
        self._require_a_decoder()
        if is_classifier(chat.config):
            chat.auto_class = AutoModelForSequenceClassification
        self._pad_id = self._choose_padding()
        chat.tokenizer.pad_token_id = self._pad_id

    def load(self, folder: ModelFolder, dtype: torch.dtype) -> Any:
        """A language model gets a new head, which is the same on every rank and at every attempt."""
        recipe = self._chat.recipe
        new = [] if is_classifier(load_config(folder, recipe.trust_remote_code)) else [HEAD]
        auto_class = AutoModelForSequenceClassification
        model = load_weights(auto_class, folder, dtype, recipe.trust_remote_code, supplied=new, num_labels=1)
        if new:
            generator = torch.Generator().manual_seed(derive_seed(recipe.seed, "reward head"))
            deviation = getattr(model.config, "initializer_range", None) or 0.02
            model.score.weight.data = (deviation * torch.randn(model.score.weight.shape, generator=generator)).to(dtype)
        score_every_token(model)
        return model

    def empty_model(self) -> Any:
        config = deepcopy(self._chat.config)
        config.num_labels = 1
        with torch.device("meta"):
            trusted = self._chat.recipe.trust_remote_code
            return AutoModelForSequenceClassification.from_config(config, trust_remote_code=trusted)

    def prepare_export(self, model: Any) -> None:
        """So that transformers and vLLM both give the head's raw output, at the token that it was trained on."""
        model.config.get_text_config().pad_token_id = self._pad_id
        model.config.problem_type = "regression"
        model.score.to(model.dtype)  # an adapter's head is float32

    def to_examples(
        self, samples: Iterable[Sample], refusals: dict[str, str] | None = None
    ) -> tuple[list[Example], dict[str, list[Place]]]:
        """From the text alone. What a group's conversations share counts as the prompt, which is computed once."""
        examples, left_out = to_examples(samples, self._chat, refusals, self._to_example)
        for group in (list(members) for _, members in groupby(examples, key=lambda example: example.group)):
            columns = zip(*(each.token_ids[:-1] for each in group), strict=False)
            shared = len(list(takewhile(lambda column: len(set(column)) == 1, columns)))
            for each in group:
                each.prompt_token_ids, each.token_ids = each.token_ids[:shared], each.token_ids[shared:]
        return examples, left_out

    def _to_example(self, sample: Sample, group: int, chat: ChatFormat) -> Example | str:
        """With the ids that a `model` reward reads, or the reason to drop the sample."""
        if sample.images:
            raise InputError(
                f"{sample.prompt_id} has images, and a reward model reads only text. Set the source's columns.images "
                "to false to leave them out."
            )
        if not chat.tokenizer.chat_template and (sample.transcript or len(sample.messages) > 2):
            raise Unrenderable(f"{sample.prompt_id} has several turns, which need a chat template.")
        try:
            ids = self._encode(sample)
        except REFUSALS as error:
            raise Unrenderable(f"The chat template refuses {sample.prompt_id}: {first_line(error)}.") from None
        if len(ids) > self._longest:
            return "too_long"
        chat.vocabulary.require_embeddings(ids, sample.prompt_id)
        return Example([], up_to_padding(ids, self._pad_id), group, place=sample.place) if ids else "empty"

    def _encode(self, sample: Sample) -> list[int]:
        return self._text.tokenize(sample, self._longest)["input_ids"]

    def _choose_padding(self) -> int | None:
        """transformers reads the last token that is not padding, and vLLM the last. So padding must not end a text.

        A trained head keeps its own, since that says where it reads.
        """
        chat = self._chat
        own = getattr(chat.config.get_text_config(), "pad_token_id", None)
        if own is not None and is_classifier(chat.config):
            return own
        try:
            usual = self._encode(Sample(prompt_id="", source="", prompt="?", response="a"))
        except REFUSALS:
            usual = []
        special = [id for id, token in chat.tokenizer.added_tokens_decoder.items() if token.special]
        special.sort(key=lambda id: (id in chat.end_ids, id in usual))
        candidates = (id for id in (own, chat.tokenizer.pad_token_id, *special) if id is not None)
        return next((id for id in candidates if 0 <= id < chat.vocabulary.size and [id] != usual[-1:]), None)

    def _require_a_decoder(self) -> None:
        chat, advice = self._chat, "Start from a causal language model, or from a reward model that is built on one."
        if head := find_foreign_head(chat.config, tensor_homes(chat.model)):
            raise InputError(
                f"{self._name} has OpenRLHF's or Athene's head, {head}, which is read at another token than Ratchet "
                "trains on. Start from a causal language model, or from a ...ForSequenceClassification."
            )
        if not is_classifier(chat.config):
            require_language_model(chat.model, chat.config)
        elif chat.config.num_labels != 1:
            raise InputError(f"{self._name} has {chat.config.num_labels} labels, and a reward is one number. {advice}")
        if chat.images:
            raise InputError(f"{self._name} takes images, and a reward model reads only text. Start from a text model.")
        try:
            model = self.empty_model()
        except ValueError:
            raise InputError(f"transformers has no classifier for {self._name}, a {chat.config.model_type}.") from None
        is_stock = type(model).__module__.startswith("transformers.")
        if not (is_stock and isinstance(getattr(model, "score", None), torch.nn.Linear)):
            raise InputError(
                f"{self._name} is a {type(model).__name__}, and Ratchet trains only transformers' own decoders, whose "
                f"head is one linear layer on the last token. {advice}"
            )
