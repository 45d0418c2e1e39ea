import pytest
import torch

from ratchet.models import attention


@pytest.mark.parametrize("window", [None, 1, 3, 4, 9, 22, 23, 40])
def test_bands_give_the_outputs_and_gradients_of_a_dense_mask_and_no_mask_is_larger_than_one(window, monkeypatch):
    masks, real = [], attention.scaled_dot_product_attention

    def watched(*tensors, **options):
        masks.extend(tensors[3:])
        return real(*tensors, **options)

    monkeypatch.setattr(attention, "QUERIES_IN_A_BAND", 4)
    monkeypatch.setattr(attention, "scaled_dot_product_attention", watched)
    torch.manual_seed(0)
    query, key, value = inputs = [torch.randn(2, heads, 23, 8).double().requires_grad_() for heads in (4, 2, 2)]
    distance = torch.arange(23)[:, None] - torch.arange(23)
    scores = 0.3 * query @ key.repeat_interleave(2, 1).mT
    weights = scores.masked_fill((distance < 0) | (distance >= (window or 23)), -torch.inf).softmax(-1)
    found, expected = attention.causal_attention(*inputs, 0.3, window), weights @ value.repeat_interleave(2, 1)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), inputs) for each in (found, expected)))
    assert all(mask.numel() <= 4 * (4 + window) for mask in masks)
