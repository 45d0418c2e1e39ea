import pytest
import torch

from ratchet.engines.vllm.engine import is_after_truncation


@pytest.mark.parametrize("logits", [[9.0, 8.0, 1.0], [9.0, 9.0, 8.0], [9.0, 9.0, 9.0, 2.0], [9.0, -3.0]])
def test_a_servers_kind_of_logprobs_is_recognised_also_when_its_likeliest_tokens_are_tied(logits):
    raw = torch.tensor(logits)
    truncated = raw.masked_fill(raw < raw.max(), -torch.inf)
    assert is_after_truncation(truncated.log_softmax(0)[0].item())
    assert not is_after_truncation(raw.log_softmax(0)[0].item())
