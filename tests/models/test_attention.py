"""What a CPU can show of the kernels that a GPU would use."""

import pytest
import torch

from ratchet.models.locate import locate_model
from ratchet.roles.sampler import Sampler
from ratchet.roles.trainer import Trainer
from tests.support import models
from tests.support.data import settings, write_recipe
from tests.support.rewards import build

WORKERS = {
    "trainer": lambda model, scratch: Trainer(settings(), model, scratch),
    "sampler": lambda model, scratch: Sampler(settings(), model, scratch, 1, False, False),
    "judge": lambda model, scratch: build({"kind": "judge", "model": model.name, "max_new_tokens": 4}),
}


@pytest.mark.parametrize("worker", WORKERS)
def test_no_worker_uses_cudnn_attention(worker, tiny_model, tmp_path):
    torch.backends.cuda.enable_cudnn_sdp(True)
    WORKERS[worker](locate_model(str(tiny_model)), tmp_path)
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 8}
    layers = ["linear_attention", "full_attention"]
    model = models.random_model("qwen3_5_text", layer_types=layers, linear_value_head_dim=8, **heads)
    return models.save(model, tmp_path_factory.mktemp("hybrid"))


def test_check_says_what_a_hybrid_model_needs(cli, inline, hybrid, tiny_model, tmp_path, monkeypatch):
    def warnings(model, arguments="''"):
        engine = f"--set=generate={{engine: vllm, max_new_tokens: 4, vllm: {{command: sh, args: {arguments}}}}}"
        shown = cli("check", write_recipe(tmp_path, model), engine)
        return [each in shown.out + shown.err for each in ("--max-num-seqs", "flash-linear-attention")]

    assert warnings(hybrid) == [True, True]
    assert warnings(tiny_model) == [False, False]
    monkeypatch.setattr("ratchet.models.hybrid.find_spec", lambda _: True)
    assert warnings(hybrid, "--max_num_seqs=64") == [False, False]
