"""The part of a trainer that needs no weights: its settings, its checks, and how rows become tokens."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from ratchet.calls import Episode
from ratchet.errors import InputError
from ratchet.generate.episodes import Episodes
from ratchet.generate.stage import skipped
from ratchet.models.chat import ChatFormat
from ratchet.models.device import choose_placement
from ratchet.models.hybrid import warn_of_missing_kernels
from ratchet.models.load import require_language_model
from ratchet.models.locate import ModelFolder
from ratchet.models.machine import Device, Shape
from ratchet.models.shape import described, shape_of
from ratchet.models.unshown import unshown
from ratchet.progress import tally
from ratchet.recipe import Recipe
from ratchet.recipe.base import is_code
from ratchet.records import Draw, Drop, Example, Outcome, Place, Preview, Prompt, Sample
from ratchet.train.choose_backend import backend_class
from ratchet.train.examples import to_examples
from ratchet.train.losses import built_in_loss
from ratchet.train.losses.base import Needs
from ratchet.train.losses.user import UserLoss
from ratchet.train.marked import marked
from ratchet.train.model import for_training
from ratchet.train.reward_model import RewardTraining


class TrainerSetup:
    def __init__(self, recipe: Recipe, start: ModelFolder, scratch: Path) -> None:
        self._recipe = recipe
        self._start = start
        self._scratch = scratch
        self._chat = ChatFormat(start, recipe)
        self._episodes = Episodes(self._chat) if recipe.generate.plays_episodes else None
        self._placement = choose_placement(recipe)
        self._backend_class = backend_class(recipe.train.backend, self._placement)
        self._loss = UserLoss(recipe.train) if is_code(recipe.train.loss) else built_in_loss(recipe.train)
        self._needs = Needs.model_validate(self._loss)
        self._reward = RewardTraining(self._chat) if self._needs.trains_reward_model else None
        if not self._reward:
            require_language_model(start, self._chat.config)

    def check(self, given_gpus: bool) -> None:
        self._placement.warn_if_unplanned(given_gpus)
        warn_of_missing_kernels(self._start.name, self._chat.config)
        if isinstance(self._loss, UserLoss):
            self._loss.try_out(self._placement.device)
        if self._recipe.train.lora:
            with torch.device("meta"):
                for_training(self._empty_model(), self._chat, self._recipe)

    def device(self) -> Device:
        return described(self._placement)

    def shape(self, model: ModelFolder, writes: bool) -> Shape | None:
        return shape_of(model, writes, self._recipe.trust_remote_code)

    def notices(self, prompts: Sequence[Prompt]) -> list[str]:
        """Of what the model would not be shown."""
        return unshown(prompts, self._chat)

    def skipped(self, draws: Sequence[Draw]) -> dict[int, str]:
        """By number, the draws that the model could not be asked, and why."""
        return skipped(draws, self._chat, self._recipe.generate)

    def tokenize(self, samples: Sequence[Sample]) -> Outcome[Sample]:
        """Gives responses that came as text the ids that they will be trained on."""
        examples, left_out = to_examples(samples, self._chat)
        by_place, outcome = {sample.place: sample for sample in samples}, Outcome[Sample]()
        for each in examples:
            assert each.place
            ids = Episode(each.prompt_token_ids, each.token_ids, list(each.calls))
            outcome.kept.append(replace(by_place[each.place], **ids._asdict()))
        for reason, places in left_out.items():
            outcome.dropped += [Drop(by_place[place].prompt_id, place.draw, place.k, reason) for place in places]
        return outcome

    def survey(self, samples: Sequence[Sample]) -> Preview:
        """How the responses that some rows hold would reach the model."""
        examples, left_out = self._to_examples(samples, refusals := dict[str, str]())
        reasons = {reason: len({place.draw for place in places}) for reason, places in left_out.items()}
        if not examples:
            none = f"{self._start.name} can take none of the first rows of '{samples[0].source}': {tally(reasons)}."
            raise InputError(" ".join([none, *refusals.values()]))
        first, rows = self._chat.decode(examples[0].prompt_token_ids), len({each.draw for each in samples})
        skipped = len({place.draw for places in left_out.values() for place in places})
        warnings = [*self.notices(samples), *refusals.values()]
        shown = None if self._reward else marked(samples, self._chat)
        most = max(length for each in examples for length in each.row_lengths)
        return Preview(first, fmean(map(len, examples)), rows, skipped, warnings, shown, most)

    def _to_examples(
        self, samples: Sequence[Sample], refusals: dict[str, str] | None = None
    ) -> tuple[list[Example], dict[str, list[Place]]]:
        if self._reward:
            return self._reward.to_examples(samples, refusals)
        return to_examples(samples, self._chat, refusals)

    def _empty_model(self) -> Any:
        if self._reward:
            return self._reward.empty_model()
        return self._chat.auto_class.from_config(self._chat.config, trust_remote_code=self._recipe.trust_remote_code)
