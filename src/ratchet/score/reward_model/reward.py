"""Shows a reward model each text under its own tokenizer and template, and reads the score from its outputs."""

import logging
from collections.abc import Iterator, Sequence

import torch

from ratchet.engines.build import warn_if_hybrid
from ratchet.errors import InputError, suggest
from ratchet.models.device import choose_placement
from ratchet.models.load import context_length
from ratchet.models.locate import ModelFolder
from ratchet.models.reward_checkpoint import Checkpoint, Encoding
from ratchet.models.reward_text import RewardText
from ratchet.models.template import REFUSALS
from ratchet.models.vocabulary import UnknownToken, Vocabulary
from ratchet.recipe import Recipe
from ratchet.recipe.rewards import ModelReward
from ratchet.records import Sample
from ratchet.score.neural import ARGUMENTS_SETTING, engine_recipe, scorer_devices
from ratchet.score.reward import Reward, Score
from ratchet.score.reward_model.local import LocalNetwork
from ratchet.score.reward_model.served import ServedNetwork

log = logging.getLogger(__name__)


class RewardModel(Reward):
    def __init__(self, settings: ModelReward, folder: ModelFolder, recipe: Recipe) -> None:
        self._settings = settings
        self._name = folder.name
        checkpoint = self._checkpoint = Checkpoint(folder, recipe.trust_remote_code, settings)
        self._network = self._build_network(recipe)
        self._label = self._label_index()
        self._text = RewardText(checkpoint.tokenizer, recipe._clock, settings.reads, checkpoint.family)
        self._vocabulary = Vocabulary(self._name, checkpoint.tokenizer, checkpoint.config)

    def prepare(self, weights: bool) -> None:
        if weights:
            self._network.load()

    def park(self) -> None:
        self._network.park()

    def score(self, samples: Sequence[Sample]) -> Iterator[Score]:
        results = [self._encode(sample) for sample in samples]
        logits = iter(self._network.logits([self._fit(each) for each in results if not isinstance(each, Score)]))
        self._checkpoint.folder.require_unchanged()
        for each in results:
            is_long = not isinstance(each, Score) and len(each["input_ids"]) > self._longest
            yield each if isinstance(each, Score) else Score(self._value(next(logits)), truncated=is_long)

    def _build_network(self, recipe: Recipe) -> LocalNetwork | ServedNetwork:
        settings, checkpoint, tokenizer = self._settings, self._checkpoint, self._checkpoint.tokenizer
        devices = scorer_devices(recipe, placement := choose_placement(recipe))
        own = engine_recipe(settings, recipe, len(devices))
        warn_if_hybrid(self._name, checkpoint.config, own.generate, ARGUMENTS_SETTING)
        if own.generate.engine == "transformers":
            return LocalNetwork(checkpoint, devices, placement.dtype, settings.batch_tokens)
        reads_pairs = settings.reads == "conversation" and not tokenizer.chat_template and tokenizer.sep_token
        if reads_pairs and any(tokenizer("a", "b").get("token_type_ids", ())):
            raise InputError(
                f"{self._name} reads a pair of texts with token types, which vLLM's /classify does not take. Set the "
                "reward's engine to transformers, and give no url."
            )
        return ServedNetwork(checkpoint, own, placement, f"the reward '{settings.name}'")

    @property
    def _longest(self) -> int:
        checkpoint = self._checkpoint
        limits = checkpoint.tokenizer.model_max_length, context_length(checkpoint.config), self._network.context
        return min(limit for limit in (*limits, self._settings.truncate_to) if limit)

    def _fit(self, encoding: Encoding) -> Encoding:
        """The last token stays, since the head is read there."""
        kept = self._longest - 1
        return {name: values[:-1][:kept] + values[-1:] for name, values in encoding.items()}

    def _encode(self, sample: Sample) -> Encoding | Score:
        """The model's inputs, or the Score that says why there are none."""
        try:
            encoding = dict(self._text.tokenize(sample, self._longest))
            self._vocabulary.require_embeddings(encoding["input_ids"], "The text")
        except UnknownToken as error:
            return Score(None, f"{error.reason}: {error}")
        except REFUSALS as error:
            return Score(None, f"unrenderable: {error}")
        length, longest = len(encoding["input_ids"]), self._longest
        if length > longest and not self._settings.truncate_to:
            return Score(None, f"too_long: more than the {longest} tokens that {self._name} reads")
        return encoding if length else Score(None, "empty")

    def _value(self, logits: list[float]) -> float:
        config = self._checkpoint.config
        if self._checkpoint.family == "openrlhf":
            return (logits[0] - getattr(config, "mean", 0)) / (getattr(config, "std", 1) or 1)
        if self._label is None or config.problem_type == "regression":
            return logits[self._label or 0]
        row = torch.tensor(logits)
        independent = config.problem_type == "multi_label_classification"
        return (row.sigmoid() if independent else row.softmax(-1))[self._label].item()

    def _label_index(self) -> int | None:
        labels = {str(name): index for index, name in self._checkpoint.config.id2label.items()}
        wanted = self._settings.label
        if len(labels) == 1:
            if wanted is not None:
                log.warning("The reward's label is ignored, because %s has one output.", self._name)
            return None
        if wanted is None:
            raise InputError(f"{self._name} has the labels {', '.join(labels)}. Set the reward's label to one.")
        matches = [index for name, index in labels.items() if name.lower() == wanted.lower()]
        if not matches:
            raise InputError(f"{self._name} has no label '{wanted}'. {suggest(wanted, labels)}")
        return labels.get(wanted, matches[0])
