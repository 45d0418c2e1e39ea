"""A real vLLM server that Ratchet starts for an adapter, whose base has a padded embedding table."""

import pyarrow.parquet as pq
import pytest
import torch

from tests.models.test_adapters import adapter_on
from tests.support import models, vllm
from tests.support.data import write_rows

pytestmark = pytest.mark.slow


def test_answers_come_from_the_merged_model_and_hold_no_id_of_the_padding(tmp_path, inline, cli):
    vllm.program()
    # More padding than one request can ban.
    base = models.save(models.random_model(vocab_size=1536, head_dim=32, initializer_range=0.3), tmp_path / "base")
    model = adapter_on(base, tmp_path / "adapter")
    write_rows("prompts.jsonl", [{"prompt": "Pick 100"}, {"prompt": "Hi"}])
    generate = "generate={engine: vllm, n: 1, temperature: 0, max_new_tokens: 6}"
    cli(
        "generate", "prompts.jsonl", "--model", "adapter", "-o", "out.parquet", "--set", generate, "--set", "device=cpu"
    )
    rows = pq.read_table("out.parquet").to_pylist()
    assert len(rows) == 2
    for row in rows:
        logits = model(torch.tensor([row["prompt_token_ids"] + row["token_ids"][:-1]])).logits[0]
        logits = logits[len(row["prompt_token_ids"]) - 1 :]
        assert logits.argmax(-1).max() >= 260
        assert row["token_ids"] == logits[:, :260].argmax(-1).tolist()
