"""What a server on GPUs is asked as it sleeps and gets new weights. The server is a simulation.

As vLLM does, it holds its tensors in bfloat16, fused and split over two GPUs, and loses them in a sleep of level 2.
"""

import hashlib
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from ratchet import RatchetError
from ratchet.engines.vllm.managed import ManagedServer
from ratchet.errors import TransientError
from ratchet.models.device import Placement
from ratchet.models.locate import ModelFolder
from tests.support.data import settings


def as_vllm_holds(tensors):
    held = {}
    for rank in range(2):
        for kind in ("weight", "bias"):
            parts = [tensors[f"{part}_proj.{kind}"].chunk(2)[rank] for part in "qkv"]
            held[f"tp{rank}:qkv_proj.{kind}"] = torch.cat(parts).bfloat16()
        held[f"tp{rank}:norm.weight"] = tensors["norm.weight"].bfloat16()
    return held


class Simulated(ManagedServer):
    skips = "nothing"

    def _launch(self):
        if not self._process:
            self._process, self.calls = SimpleNamespace(stop=lambda: None), []
            self.held = as_vllm_holds(load_file(self._start.path / "model.safetensors"))

    def _wait_until_ready(self): ...

    async def send(self, method, route, body=None, timeout=None):
        self.calls.append(route)
        if route == "/sleep?level=2" or body == {"action": "reset"}:
            self.held = {name: torch.full_like(each, 0 if body else torch.nan) for name, each in self.held.items()}
        elif route == "/weight_checker":
            as_bytes = {name: each.view(torch.uint8).numpy() for name, each in self.held.items()}
            return {"checksums": {name: hashlib.sha256(each).hexdigest() for name, each in as_bytes.items()}}
        elif route == "/collective_rpc":
            new = as_vllm_holds(load_file(f"{body['kwargs']['weights_path']}/model.safetensors"))
            self.held |= {name: each for name, each in new.items() if self.skips not in name}
        return {"choices": [{}], "world_size": 2}

    def holds(self, weights):
        expected = as_vllm_holds(load_file(weights.path / "model.safetensors"))
        return all(torch.equal(self.held[name], each) for name, each in expected.items())


@pytest.fixture
def model(tmp_path):
    """Gives the starting model, moved by a step of some size. Its biases stay zero."""

    def model(step):
        torch.manual_seed(0)
        tensors = {f"{part}_proj.weight": torch.randn(8, 8) for part in "qkv"} | {"norm.weight": torch.ones(8)}
        tensors = {name: each + step * torch.randn_like(each) for name, each in tensors.items()}
        (folder := tmp_path / str(step)).mkdir(exist_ok=True)
        save_file(tensors | {f"{part}_proj.bias": torch.zeros(8) for part in "qkv"}, folder / "model.safetensors")
        (folder / "config.json").write_text("{}")
        return ModelFolder(f"step {step}", folder)

    return model


@pytest.fixture
def start(model, tmp_path):
    def start(gets_weights=True, args=(), path="files", **more):
        recipe = settings(
            generate={"engine": "vllm", "vllm": {"command": "sh", "args": list(args), "weight_sync": path}}, **more
        )
        gpu, first = Placement(torch.device("cuda"), torch.bfloat16), model(0)
        server = Simulated(recipe, first, gpu, tmp_path, 0, True, gets_weights)
        server.load(first)
        return server

    return start


@pytest.mark.parametrize("step", [1e-7, 1e-5, 1e-3, 1, 1e6])
def test_right_weights_pass_and_stale_ones_do_not_whatever_the_size_of_the_update(start, model, step):
    server = start()
    server.load(new := model(step))
    assert server.holds(new)
    server.skips = "qkv_proj.weight"
    with pytest.raises(RatchetError, match=r"other values in qkv_proj\.weight"):
        server.load(model(2 * step))


def test_a_sampler_in_a_loop_sleeps_without_a_copy_and_reads_only_the_weights_that_it_needs(start, model):
    server = start()
    server.park()
    server.unpark()
    server.load(new := model(1))
    assert "/sleep?level=2" in server.calls and server.calls.count("/collective_rpc") == 1 and server.holds(new)
    server.park()
    server.unpark()
    server.recover()  # as the engine does before it asks anything
    assert server.holds(new) and "/v1/completions" not in server.calls


@pytest.mark.parametrize("options", [{"gets_weights": False}, {"args": ["--speculative-config={}"]}])
def test_a_server_that_cannot_or_need_not_read_its_weights_again_keeps_an_unrounded_copy(start, model, options):
    server = start(**options)
    server.park()
    server.unpark()
    server.recover()
    assert "/sleep?level=1" in server.calls and "/collective_rpc" not in server.calls and server.holds(model(0))
    assert server.environment["PYTORCH_ALLOC_CONF"] == "pinned_max_cached_size_mb:16"


def send(server):
    server.calls.clear()
    server.begin_update()
    server.receive_bucket({})
    server.finish_update("new")


def test_on_a_shared_gpu_only_the_weights_wake_until_the_trainer_has_left(start):
    server = start(path="ipc")
    assert '--weight-transfer-config={"backend": "ipc"}' in server.command
    server.park()
    send(server)
    assert server.calls == ["/wake_up?tags=weights", "/start_weight_update", "/update_weights", "/finish_weight_update"]
    server.unpark()
    assert server.calls[4:] == ["/wake_up?tags=kv_cache"]
    server.recover()
    assert "/collective_rpc" not in server.calls


@pytest.mark.parametrize("loss", ["park", "close"])
def test_sent_weights_that_a_sleep_or_a_restart_has_dropped_are_never_made_up_for(start, loss):
    server = start(path="nccl")
    send(server)
    assert (server.calls[0], server.calls[-1]) == ("/pause?mode=abort&clear_cache=true", "/resume")
    getattr(server, loss)()
    server.unpark()
    with pytest.raises(TransientError, match="has lost the weights"):
        server.recover()


def test_a_server_that_cannot_start_with_adapters_starts_without(start, monkeypatch):
    def wait(server):
        server._log.write_text("ValueError: GPT2LMHeadModel does not support LoRA yet.")
        commands.append("--enable-lora" in server.command)
        if commands[-1]:
            raise RatchetError("vLLM did not start.")

    commands = []
    monkeypatch.setattr(Simulated, "_wait_until_ready", wait)
    start(checkpoint_every=2, train={"lora": True})
    assert commands == [True, False]
