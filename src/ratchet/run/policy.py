"""The worker that holds the model being improved. Sampling and training share its one copy of the weights."""

import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from ratchet.errors import InputError
from ratchet.generate.embedded import EmbeddedEngine
from ratchet.generate.stage import generate, preview
from ratchet.models.chat import ChatFormat
from ratchet.models.device import choose_placement, out_of_memory_advice
from ratchet.models.load import load_weights, require_language_model
from ratchet.models.locate import ModelFolder
from ratchet.progress import tally
from ratchet.recipe import Recipe
from ratchet.recipe.sections import Sampling
from ratchet.records import Draw, Outcome, Preview, Prompt, Sample, Step
from ratchet.store.entries import File
from ratchet.store.objects import Store
from ratchet.train.backend import Backend
from ratchet.train.examples import to_examples
from ratchet.train.export import seal
from ratchet.train.logprobs import recompute_activations
from ratchet.train.loop import train
from ratchet.train.single import SingleBackend


class Policy:
    _backend: Backend

    def __init__(self, recipe: Recipe, start: ModelFolder, scratch: Path, trains: bool) -> None:
        self._recipe = recipe
        self._start = start
        self._scratch = scratch
        self._placement = choose_placement(recipe)
        self._weights_dtype = torch.float32 if trains else self._placement.dtype
        self._chat = ChatFormat(start, recipe)
        require_language_model(start, self._chat.config)

    def preview(self, prompts: Sequence[Prompt], sampling: Sampling) -> Preview:
        return preview(prompts, self._chat, sampling)

    def load_start(self) -> None:
        self._load(self._start)

    def load_checkpoint(self, store: Store, model: Sequence[File], resume_state: Sequence[File]) -> None:
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            store.download_folder(model, Path(folder, "model"))
            self._load(ModelFolder(store.url, Path(folder, "model")))
            if resume_state:
                store.download_folder(resume_state, Path(folder, "state"))
                self._backend.load_state(Path(folder, "state"))

    def sample(self, shards: Sequence[Sequence[Draw]], sampling: Sampling, seed: int) -> Iterator[Outcome[Sample]]:
        engine = EmbeddedEngine(self._backend.model, self._chat, self._placement, self._recipe.generate.batch_size)
        return generate(shards, engine, self._chat, sampling, seed)

    def train(self, samples: Sequence[Sample], seed: int, steps_before: int) -> tuple[list[Step], Counter[str]]:
        """The steps taken, and counts of the samples that could not be used."""
        examples, dropped = to_examples(samples, self._chat)
        if not examples:
            raise InputError(f"{self._start.name} can be trained on none of the rows: {tally(dropped)}.")
        return train(examples, self._backend, self._recipe.train, seed, steps_before), dropped

    def save_model(self, folder: Path) -> str:
        """Write a plain Hugging Face folder, and return the hash of its tensors."""
        self._backend.save_model(folder)
        self._chat.save(folder)
        return seal(folder)

    def save_checkpoint(self, store: Store, prefix: str) -> tuple[str, list[File], list[File]]:
        """Upload the model and its resume state. Returns the hash of its tensors, and the files of each."""
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            weights = self.save_model(Path(folder))
            model = store.upload_folder(Path(folder), f"{prefix}/model")
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            self._backend.save_state(Path(folder))
            return weights, model, store.upload_folder(Path(folder), f"{prefix}/state")

    def _load(self, folder: ModelFolder) -> None:
        vars(self).pop("_backend", None)  # the old weights leave the device before the new ones arrive
        model = load_weights(AutoModelForCausalLM, folder, self._weights_dtype, self._recipe.trust_remote_code)
        if self._recipe.train.gradient_checkpointing:
            recompute_activations(model)
        with out_of_memory_advice("Choose a smaller model"):
            self._backend = SingleBackend(model, self._placement, self._recipe.train)
