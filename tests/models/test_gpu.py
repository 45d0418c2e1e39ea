"""Packed attention and decoding on a GPU, against transformers' own forward pass in float32."""

import pytest
import torch

from ratchet.engines.protocol import Request
from ratchet.engines.transformers.packed import PackedBatch
from ratchet.models.packing import ARCHITECTURES, Packed
from ratchet.recipe.generate import Sampling
from ratchet.records import Example
from ratchet.train.logprobs import outputs
from tests.models.test_packing import EXAMPLES, LONG, SHORT, build

pytestmark = pytest.mark.gpu

SEQUENCES = [[*range(300)], [*range(170), *range(500, 533)], [*range(40)], [7], [*range(170), *range(500, 700)], [7]]


def error(found, expected):
    return ((found.float() - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("window", [None, 1, 6, 150, 4096])
@pytest.mark.parametrize(("heads", "key_heads", "channels"), [(4, 4, 64), (12, 2, 128), (4, 1, 256), (4, 2, 20)])
def test_attention_in_bfloat16_is_the_one_in_float32(cuda, window, heads, key_heads, channels):
    torch.manual_seed(0)
    packed = Packed(SEQUENCES, cuda)
    query, key, value, mix = (
        torch.randn(len(packed.ids), each, channels, device=cuda).bfloat16()
        for each in (heads, *[key_heads] * 2, heads)
    )

    def attended(dtype):
        inputs = [each.to(dtype).detach().requires_grad_() for each in (query, key, value)]
        output = packed.attend(0, *inputs, channels**-0.5, window)
        return output, torch.cat([each.flatten() for each in torch.autograd.grad(output, inputs, mix.to(dtype))])

    for found, expected in zip(attended(torch.bfloat16), attended(torch.float32), strict=True):
        assert error(found, expected) < 0.01


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_packed_logprobs_and_gradients_are_as_near_as_the_padded_ones(cuda, kind, dtype):
    model = build(kind).to(cuda)
    examples = [*EXAMPLES, Example(LONG, list(range(60, 250)))]

    def measured(packed, dtype):
        with torch.autocast(cuda.type, dtype, enabled=dtype != torch.float32):
            logprobs = torch.cat([each.logprobs for each in outputs(model, examples, cuda, 0.7, packed)])
        gradients = torch.autograd.grad(logprobs.sum(), list(model.parameters()))
        return logprobs, torch.cat([each.flatten() for each in gradients])

    for found, padded, exact in zip(
        measured(True, dtype), measured(False, dtype), measured(False, torch.float32), strict=True
    ):
        assert error(found, exact) < 3 * error(padded, exact) + 1e-4


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)], ids=str)
@pytest.mark.parametrize("kind", ARCHITECTURES)
@torch.no_grad()
def test_decoding_gives_each_row_its_own_logits(cuda, kind, dtype, tolerance):
    model = build(kind).to(cuda)
    batch, texts = PackedBatch(model, cuda, most_rows=3), [list(SHORT), list(LONG), list(LONG)]
    with torch.autocast(cuda.type, dtype, enabled=dtype != torch.float32):
        batch.add([Request(prompt, 0, Sampling()) for prompt in (SHORT, LONG)])
        batch.keep([0, 1, 1])
        found = []
        for step in range(10):
            for row, text in enumerate(texts):
                text.append(50 + 3 * step + row)
            found.append(batch.step(torch.tensor([text[-1] for text in texts], device=cuda)))
    alone = [model(input_ids=torch.tensor([text], device=cuda)).logits[0, -10:] for text in texts]
    assert error(torch.stack(found, 1), torch.stack(alone)) < tolerance
