"""A crew with no models, for tests that make thousands of runs. Its weights are a hash of all that trained them."""

import hashlib
from contextlib import nullcontext
from dataclasses import replace
from math import ceil

from ratchet.loop import driver
from ratchet.preflight.check import Findings
from ratchet.records import Outcome, Sample, Step, Workload
from ratchet.repair import remake
from tests.support.data import write_recipe, write_rows

START = "start"
BEST_THIRD_OF_FIVE = ["iterations=5", "evaluate.gate='off'", "data.prompts_per_iteration=4"]
"""Overrides under which head is the fifth checkpoint, and best the third."""


def install(monkeypatch, folder):
    """From now on runs have this crew. Returns a recipe for them."""
    for module in (driver, remake):
        monkeypatch.setattr(
            module, "start_workers", lambda recipe, *_: nullcontext(WorkerPool(recipe, lambda *_: None))
        )
    monkeypatch.setattr(driver, "check", lambda *_, **__: Findings())
    (folder / "model").mkdir()
    for name in ("config.json", "model.safetensors"):
        (folder / "model" / name).write_text("{}")
    recipe = write_recipe(folder, folder / "model")
    for name, numbers in {"train": range(5), "valid": range(10, 13), "test": [20]}.items():
        write_rows(folder / f"{name}.jsonl", [{"prompt": f"Pick {number}", "answer": "2"} for number in numbers])
    return recipe


def mixed(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()


class Trainer:
    """It reads and writes its checkpoints through the real store, so one that is missing or wrong shows."""

    def __init__(self, recipe):
        self._settings = recipe.train
        self.weights, self._optimizer = START, ""

    def load(self, weights):
        self.weights, self._optimizer = START, ""
        if files := weights.resume_state or weights.model:
            self.weights, other = (weights.store.read_checked(file).decode() for file in files)
            self._optimizer = other if weights.resume_state else ""
        else:
            assert weights.iteration == 0, "weights between checkpoints cannot be loaded"

    def begin(self, samples, seed, steps_before):
        self._batch = mixed([(each.iteration, each.draw, each.k, each.response) for each in samples], seed)
        self._steps_before, self._reference = steps_before, None
        steps = ceil(len(samples) / self._settings.batch_size)
        return Workload(steps, len(samples), int(self._settings.uses_reference), {})

    def measure(self, span, at_start):
        return [{"old": [float(int(mixed(self.weights)[:4], 16))], "reference": None}]

    def recall(self, start, measured):
        self._reference = measured
        return True

    def step(self, index):
        self._optimizer = mixed(self._optimizer, self._batch, index, self._reference)
        self.weights = mixed(self.weights, self._optimizer, self._settings.learning_rate)
        return Step(self._steps_before + index + 1, 0.5, 1.0, self._settings.learning_rate, 1, 1, {})

    def save_model(self, folder):
        return self.weights

    def upload_model(self, folder, store, prefix):
        return [store.write(f"{prefix}/weights", self.weights.encode()), store.write(f"{prefix}/config", b"{}")]

    def save_state(self, store, prefix):
        parts = self.weights, self._optimizer
        return [store.write(f"{prefix}/part-{rank}", part.encode()) for rank, part in enumerate(parts)]


class WorkerPool:
    """`on_work` is told of each shard that is sampled or scored and each model that is saved."""

    def __init__(self, recipe, on_work):
        self._trainer, self._holds, self._on_work = Trainer(recipe), None, on_work

    def load_trainer(self, weights, to_change=False):
        if weights.iteration is None or self._holds != weights.iteration:
            self._holds = None
            self._trainer.load(weights)
        self._holds = None if to_change else weights.iteration
        return self._trainer

    load_sampler = load_trainer

    def trainer_holds(self, iteration):
        return self._holds == iteration

    def trained(self, iteration, folder=None):
        self._holds = iteration

    def new_folder(self):
        self._on_work("train", None)

    def has_room_for_state(self, model):
        return False

    def sample(self, shards, sampling, seed, weights, first_k):
        """Each set of weights has its own chance of a right answer, so the gate both accepts and rejects."""
        current = self.load_sampler(weights).weights
        skill = 0.3 if current == START else 0.15 + 0.8 * int(current[:2], 16) / 255
        for shard in shards:
            samples = []
            for draw in shard:
                for k in range(first_k, first_k + sampling.n):
                    key = mixed(current, seed, draw.iteration, draw.draw, k)
                    response = f"{'right' if int(key[:2], 16) < 256 * skill else 'wrong'} {key[:8]}"
                    samples.append(Sample(**vars(draw), k=k, response=response, token_ids=[1], logprobs=[-1.0]))
            self._on_work("samples", samples[0])
            yield Outcome([replace(each, weights_from=weights.iteration) for each in samples])

    def scores_beside_sampler(self, rewards):
        return True

    def score(self, samples, rewards):
        self._on_work("scores", samples[0])
        return [replace(each, reward=float(each.response.startswith("right"))) for each in samples]
