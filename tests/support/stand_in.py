"""Workers with no models, for tests that make thousands of runs. Their weights are a hash of all that trained them.

The pool, the turns on a GPU and the weight sync that drive them are the real ones.
"""

import hashlib
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from math import ceil
from pathlib import Path

from ratchet.loop import driver, dry_run, job
from ratchet.preflight.check import Findings
from ratchet.records import Assessed, Outcome, Sample, Step, Workload
from ratchet.repair import remake
from ratchet.runtime.gpus import ROLES, GpuAssignment
from ratchet.runtime.launcher import LocalLauncher
from ratchet.runtime.workers import Workers
from ratchet.store.receipts import write_receipt
from ratchet.train.losses import needs_of
from tests.support.data import write_recipe, write_rows
from tests.support.workers import InlineWorker

START = "start"
BEST_THIRD_OF_FIVE = ["iterations=5", "evaluate.gate='off'", "data.prompts_per_iteration=4"]
"""Overrides under which head is the fifth checkpoint, and best the third."""
FROM_DATA = ["generate={by: data}", "score.rewards=[]", "data.rows_per_iteration=2"]
"""Overrides under which it trains on the rows' own responses, in two iterations a pass."""


def install(monkeypatch, folder, **options):
    """From now on runs have these workers. Returns a recipe for them."""
    for module in (driver, dry_run, job, remake):
        monkeypatch.setattr(module, "start_workers", lambda *given: nullcontext(workers(*given[:3], **options)))
    for module in (driver, dry_run, job):
        monkeypatch.setattr(module, "check", lambda *_, **__: Findings(overlap=None))
    (folder / "model").mkdir()
    for name in ("config.json", "model.safetensors"):
        (folder / "model" / name).write_text("{}")
    recipe = write_recipe(folder, folder / "model")
    for name, numbers in {"train": range(5), "valid": range(10, 13), "test": [20]}.items():
        rows = [{"prompt": f"Pick {number}", "answer": "2", "response": "right"} for number in numbers]
        write_rows(folder / f"{name}.jsonl", rows)
    return recipe


def mixed(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def workers(recipe, models, roles, on_work=lambda *_: None, sampler_apart=True, own_gpus=False):
    """`on_work` is told of each shard that is sampled or scored and each checkpoint that is uploaded."""
    made = Workers(recipe, models, roles, Launcher(recipe, on_work, own_gpus))
    made.scorer, made.pool.trainer_samples = Scorer(on_work), not (sampler_apart or recipe.generate.lag)
    return made


class Launcher(LocalLauncher):
    """One GPU for all or for each, and a disk in memory. Models come from the real store, so a wrong one shows."""

    shares_disk = False

    def __init__(self, recipe, on_work, own_gpus=False):
        gpus = {role: [role if own_gpus else "0"] for role in ROLES}
        super().__init__(GpuAssignment(gpus, 1, 1), Path("scratch"))
        self.disk, self.started, self.recipe, self.on_work = {}, [], recipe, on_work

    def start_sampler(self, *_):
        return self._start(Sampler)

    def start_trainer(self, *_):
        return self._start(Trainer)

    def _start(self, kind):
        self.started.append(InlineWorker(kind.__name__, partial(kind, self)))
        return self.started[-1]

    def make_scratch(self, role):
        return self.scratch

    def fetch(self, folder, store, files):
        if folder not in self.disk:
            self.disk[folder], _ = (store.read_checked(file).decode() for file in files)

    def discard(self, folder):
        del self.disk[folder]

    def read(self, model):
        if (of_another_run := model.path / "weights").exists():
            return of_another_run.read_text()
        return self.disk[model.path] if model.path.parent == self.scratch else START


class Sampler:
    """Like vLLM, it keeps no weights while it is parked, and reads its folder again."""

    def __init__(self, launcher):
        self._launcher, self._model, self.weights, self.is_parked = launcher, None, None, True

    def load(self, model):
        self._model, self.weights = model, self._launcher.read(model)

    def park(self):
        self.is_parked, self.weights = True, None

    def unpark(self):
        is_free = all(each.role.is_parked for each in self._launcher.started if each.alive)
        assert is_free or not self._launcher.gpus.overlap("sampler", "trainer"), "two roles are on one GPU"
        self.is_parked = False

    def sample(self, shards, sampling, seed, first_k, same_seeds):
        """Each set of weights has its own chance of a right answer, so the gate both accepts and rejects."""
        for shard in shards:
            assert not self.is_parked
            current = self.weights or self._launcher.read(self._model)
            skill = 0.3 if current == START else 0.15 + 0.8 * int(current[:2], 16) / 255
            samples = []
            for draw in shard:
                for k in range(first_k, first_k + sampling.n):
                    key = mixed(current, seed, draw.iteration, draw.draw, k)
                    response = f"{'right' if int(key[:2], 16) < 256 * skill else 'wrong'} {key[:8]}"
                    samples.append(
                        Sample(**vars(draw), k=k, origin="sampled", response=response, token_ids=[1], logprobs=[-1.0])
                    )
            self._launcher.on_work("samples", samples[0])
            yield Outcome(samples)


class Trainer(Sampler):
    def __init__(self, launcher):
        super().__init__(launcher)
        self._settings = launcher.recipe.train

    def park(self):
        self.is_parked = True

    def reset(self, model):
        self.weights, self._optimizer = self._launcher.read(model), ""

    def restore(self, store, files, steps):
        self.weights, self._optimizer = (store.read_checked(file).decode() for file in files)

    def notices(self, prompts):
        return []

    def begin(self, samples, seed, steps_before, earlier_steps=0):
        self._batch = mixed([(each.iteration, each.draw, each.k, each.response) for each in samples], seed)
        self._steps_before, self._reference = steps_before, None
        steps = ceil(len(samples) / self._settings.batch_size)
        return Workload(steps, len(samples), int(needs_of(self._settings).needs_reference), {})

    def measure(self, span, at_start):
        return [{"old": [float(int(mixed(self.weights)[:4], 16))], "reference": None}]

    def assess(self, samples, at_start):
        assert not self.is_parked
        return [Assessed(each.place, None, int(mixed(self.weights, each.draw)[:2], 16) / 64, 1) for each in samples]

    def recall(self, start, measured):
        self._reference = measured
        return True

    def step(self, index):
        assert not self.is_parked
        self._optimizer = mixed(self._optimizer, self._batch, index, self._reference)
        self.weights = mixed(self.weights, self._optimizer, self._settings.learning_rate)
        return Step(self._steps_before + index + 1, 0.5, 1.0, self._settings.learning_rate, 1, 1, {})

    def save_model(self, folder, seal=True):
        self._launcher.disk[folder] = self.weights
        return self.weights

    def upload_model(self, folder, store, prefix):
        if "/checkpoint-" in prefix:  # and not the weights of a sampler that lags
            self._launcher.on_work("train", None)
        return [
            store.write(f"{prefix}/weights", self._launcher.disk[folder].encode()),
            store.write(f"{prefix}/config", b"{}"),
        ]

    def save_state(self, store, prefix, model=None):
        assert not model or self._launcher.read(model) == self.weights
        return self._write(store, prefix, (self.weights, self._optimizer))

    def start_saving_state(self, store, prefix):
        """The upload is as slow as it can be: it ends when it is waited for."""
        assert not self.is_parked
        self._upload = store, prefix, (self.weights, self._optimizer)

    def finish_saving_state(self):
        store, prefix, parts = self._upload
        write_receipt(store, prefix, 0, 1, self._write(store, prefix, parts))

    def _write(self, store, prefix, parts):
        return [store.write(f"{prefix}/part-{rank}", part.encode()) for rank, part in enumerate(parts)]


class Scorer:
    def __init__(self, on_work):
        self._on_work = on_work

    def works_beside_sampler(self, rewards):
        return True

    def score_ahead(self, samples, rewards): ...

    def score(self, samples, rewards):
        self._on_work("scores", samples[0])
        scores = [(each, float(each.response.startswith("right"))) for each in samples]
        return [replace(each, reward=score, rewards={rewards[0].name: score}) for each, score in scores]
