"""Each backend on one GPU, against one process on the CPU."""

import os
from functools import partial
from importlib.util import find_spec

import pytest

from ratchet import RatchetError
from ratchet.models.locate import locate_model
from ratchet.roles.trainer import Trainer
from ratchet.store.location import open_store
from ratchet.workers.worker import Worker
from tests.support import models
from tests.support.data import sample, settings
from tests.support.gpu import MeasuredTrainer
from tests.train.test_ranks import FRUGAL, ROWS, TRAIN, assert_same_steps, stage

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda")]

SINGLE, FSDP = {"backend": "single"}, {"backend": "fsdp"}
ZERO = {stage: {"backend": "deepspeed", "zero_stage": stage} for stage in (1, 2, 3)}
BACKENDS = [SINGLE, FSDP, *ZERO.values()]
PAIRS = [
    sample(row.response, number // 2, k=number % 2, beats=[1][number % 2 :]) for number, row in enumerate(ROWS[:8])
]


def name(train):
    return "-".join(str(value if key in (*ZERO[1], "loss") else key) for key, value in train.items())


@pytest.fixture
def on_gpu(tmp_path, monkeypatch, pytestconfig):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath), prepend=os.pathsep)
    workers = []

    def start(model, train):
        if train["backend"] == "deepspeed" and not find_spec("deepspeed"):
            pytest.skip("needs DeepSpeed")
        recipe = settings(device="cuda", train=train)
        workers.append(Worker("trainer", partial(MeasuredTrainer, recipe, model, tmp_path)))
        return workers[-1].remote

    yield start
    for worker in workers:
        worker.stop()


def saved(folder, **shape):
    return locate_model(str(models.save(models.random_model(**shape), folder / "start")))


@pytest.mark.parametrize(
    "train",
    [
        *BACKENDS,
        *(backend | {"offload": True, "loss": "dpo"} for backend in (FSDP, ZERO[2], ZERO[3])),
        *(backend | FRUGAL | {"loss": "dpo"} for backend in (SINGLE, FSDP, ZERO[3])),
        SINGLE | {"loss": "dpo"},
    ],
    ids=name,
)
def test_a_backend_trains_parks_saves_and_resumes_as_the_cpu_does(on_gpu, tmp_path, train):
    start, store = saved(tmp_path, tie_word_embeddings=True), open_store("store")
    rows, shared = PAIRS if "loss" in train else ROWS, {key: train[key] for key in train.keys() & {"loss", "lora"}}
    cpu, gpu = Trainer(settings(device="cpu", train=TRAIN | shared), start, tmp_path), on_gpu(start, TRAIN | train)
    for steps_before in (0, 3):
        assert_same_steps(stage(gpu, rows, steps_before), stage(cpu, rows, steps_before), tolerance=0.01)
    gpu.park()
    gpu.unpark()
    state, weights = gpu.save_state(store, "state"), gpu.save_model(tmp_path / "before")
    later = stage(gpu, rows, 6)
    assert_same_steps(later, stage(cpu, rows, 6), tolerance=0.01)
    assert gpu.save_model(tmp_path / "later") != weights
    gpu.restore(store, state, 6)
    assert gpu.save_model(tmp_path / "after") == weights
    assert_same_steps(stage(gpu, rows, 6), later, tolerance=1e-3)


@pytest.mark.parametrize("train", [*BACKENDS, *(backend | {"lora": {}} for backend in BACKENDS)], ids=name)
def test_a_parked_trainer_leaves_the_gpu(on_gpu, tmp_path, train):
    trainer = on_gpu(saved(tmp_path, hidden_size=1024, intermediate_size=8192, num_hidden_layers=8), train)
    trainer.begin([sample()], 0, 0)
    trainer.step(0)
    held = trainer.gpu_bytes()
    trainer.park()
    assert trainer.gpu_bytes() < 150e6 < held / 2  # cuBLAS keeps its workspaces
    trainer.unpark()
    assert trainer.step(0).loss > 0


def test_running_out_of_memory_names_the_setting(on_gpu, tmp_path):
    start = saved(tmp_path, intermediate_size=2**20, num_hidden_layers=1, max_position_embeddings=2**18)
    trainer = on_gpu(start, SINGLE)
    trainer.begin([sample("a" * 200_000)], 0, 0)  # one layer's activations take 400 GB
    with pytest.raises(RatchetError, match=r"Out of memory.*micro_batch_tokens"):
        trainer.step(0)
