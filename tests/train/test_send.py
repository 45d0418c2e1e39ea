"""The trainer's side of direct weight sync, without vLLM. tests/engines/vllm/syncing.py has both sides."""

import base64
import os
import pickle
import sys

import pytest
import torch
from safetensors.torch import load_file

from ratchet import InputError
from ratchet.models.locate import locate_model
from ratchet.roles.trainer import Trainer
from ratchet.runtime.direct import require_gpus_to_fit
from ratchet.runtime.gpus import assign_gpus
from ratchet.train import send
from ratchet.workers.worker import Worker
from tests.support import models
from tests.support.data import settings

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


def trainer_of(folder, path, kind="llama", device="cpu", train=None, **shape):
    start = locate_model(str(models.save(models.random_model(kind, **shape), folder / "start")))
    generate = {"engine": "vllm", "vllm": {"weight_sync": path}}
    trainer = Trainer(settings(device=device, generate=generate, train=train or {}), start, folder)
    trainer.reset(start)
    return trainer


@pytest.mark.parametrize(
    ("kind", "shape"), [("llama", {"tie_word_embeddings": True}), ("mixtral", EXPERTS), ("gpt2", {}), ("phi3", {})]
)
def test_buckets_are_bounded_and_hold_what_a_checkpoint_does(tmp_path, monkeypatch, kind, shape):
    monkeypatch.setattr(send, "BUCKET_BYTES", 110_000)
    trainer = trainer_of(tmp_path, "nccl", kind, **shape)
    trainer.save_model(tmp_path / "saved")
    saved, buckets = (
        load_file(tmp_path / "saved/model.safetensors"),
        [*send.buckets(trainer._backend, trainer._skeleton.copy())],
    )
    sent = {name: each for bucket in buckets for name, each in bucket.items()}
    assert len(buckets) > 1 and all(sum(each.nbytes for each in bucket.values()) <= 110_000 for bucket in buckets)
    assert sent.keys() == {*saved, "lm_head.weight"} and all(torch.equal(sent[name], saved[name]) for name in saved)
    assert ("lm_head.weight" in buckets[0]) == ("lm_head.weight" not in saved)  # vLLM refuses a tied one by itself


@pytest.mark.parametrize(
    ("path", "gpus", "advice"),
    [
        ("nccl", {"trainer": [0], "sampler": [0]}, "set it to ipc"),
        ("ipc", {"trainer": [0], "sampler": [1]}, "set it to nccl"),
        ("ipc", {"trainer": [0], "sampler": [0, 1]}, "set it to files"),
    ],
)
def test_a_path_that_the_gpus_do_not_allow_names_one_that_they_do(path, gpus, advice):
    def require(path):
        recipe = settings(device="cuda", gpus=gpus, generate={"engine": "vllm", "vllm": {"weight_sync": path}})
        require_gpus_to_fit(recipe, assign_gpus(recipe, ["sampler", "trainer"], ["0", "1"]))

    with pytest.raises(InputError, match=advice):
        require(path)
    require(advice.split()[-1])


@pytest.mark.parametrize("path", ["nccl", "ipc"])
def test_without_a_gpu_the_error_says_what_to_set(tmp_path, path):
    with pytest.raises(InputError, match=r"needs CUDA GPUs\. Set it to files"):
        trainer_of(tmp_path, path).connect({}, [])
    recipe = settings(generate={"engine": "vllm", "vllm": {"weight_sync": path}})
    with pytest.raises(InputError, match=r"needs CUDA GPUs\. Set it to files"):
        require_gpus_to_fit(recipe, assign_gpus(recipe, ["sampler", "trainer"], []))


class Receiver:
    """In another process on the same GPU, it takes buckets in the way that vLLM's IPC engine does."""

    def __init__(self):
        self._tensors, self._mapped = {}, None

    def take(self, info):
        handles = pickle.loads(base64.b64decode(info["ipc_handles_pickled"]))
        arguments = list(handles[str(torch.cuda.get_device_properties(0).uuid)])
        arguments[6] = 0
        if not (self._mapped and self._mapped[0] == arguments):
            self._mapped = arguments, torch.multiprocessing.reductions.rebuild_cuda_tensor(*arguments)
        parts = self._mapped[1][: sum(info["tensor_sizes"])].split(info["tensor_sizes"])
        for name, kind, shape, part in zip(info["names"], info["dtype_names"], info["shapes"], parts, strict=True):
            self._tensors[name] = part.view(getattr(torch, kind)).view(shape).cpu()

    def differing(self, path):
        self._mapped = None
        return [name for name, each in load_file(path).items() if not torch.equal(each, self._tensors[name])]


@pytest.mark.gpu
def test_over_ipc_another_process_gets_the_checkpoints_tensors_and_the_buffer_is_freed(cuda, tmp_path, monkeypatch):
    monkeypatch.setattr(send, "BUCKET_BYTES", 2**22)
    trainer = trainer_of(tmp_path, "ipc", device="cuda", hidden_size=512, intermediate_size=2048)
    trainer.check(True)
    trainer.save_model(saved := tmp_path / "saved")
    receiver = Worker("receiver", Receiver, environment={"PYTHONPATH": os.pathsep.join(sys.path)})
    try:
        assert trainer.connect({"server": 1}, [0]) == {"server": {"packed": True}}
        before = torch.cuda.memory_allocated()
        for perturbed in (True, False):
            trainer.begin_sending(perturbed)
            assert len([receiver.remote.take(info) for info in iter(trainer.send_bucket, None)]) > 2
            differing = receiver.remote.differing(saved / "model.safetensors")
            trainer.finish_sending()
            assert len(differing) == perturbed * len(load_file(saved / "model.safetensors"))
            assert torch.cuda.memory_allocated() == before
    finally:
        receiver.stop()


@pytest.mark.gpu
def test_nccl_takes_every_call_in_a_group_of_one(cuda, tmp_path):
    """Two ranks would need two GPUs. This shows that the library is found, and is called with the right types."""
    trainer = trainer_of(tmp_path, "nccl", device="cuda")
    trainer.check(True)
    before = trainer.save_model(tmp_path / "before")
    for _ in range(2):
        assert trainer.connect({}, []) == {}
        trainer._sender.wait()
        assert len(trainer._sender._group.unique_id) == 128
        trainer.begin_sending(False)
        assert "model.norm.weight" in [name for info in iter(trainer.send_bucket, None) for name in info["names"]]
    trainer.disconnect()
    assert trainer.save_model(tmp_path / "after") == before
