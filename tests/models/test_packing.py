import pytest
import torch

from ratchet.engines.protocol import Request
from ratchet.engines.transformers.packed import PackedBatch, fill_gaps
from ratchet.models.linear import suit_to_cpu
from ratchet.models.packing import ARCHITECTURES, Packed, can_pack, logits_at
from ratchet.recipe.generate import Sampling
from ratchet.records import Example
from ratchet.train.logprobs import outputs
from ratchet.train.softmax import logprobs_and_entropy
from tests.support import models

CPU = torch.device("cpu")
WINDOW = {"sliding_window": 6}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
SETTINGS = {
    "gemma3_text": MIXED | {"final_logit_softcapping": 5.0},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "granite": {"attention_multiplier": 0.5, "logits_scaling": 2.0},
    "mistral": WINDOW,
    "mixtral": WINDOW,
    "olmo3": MIXED,
    "phi3": WINDOW,
    "qwen2": MIXED | {"use_sliding_window": True},
    "qwen3": MIXED | {"use_sliding_window": True},
    "qwen3_moe": WINDOW | {"use_sliding_window": True, "num_experts": 8, "moe_intermediate_size": 8},
    "smollm3": MIXED | {"use_sliding_window": True, "no_rope_layers": [0, 1]},
}
LONG, SHORT = [0, 9, 8, *range(20, 30)], [0, 9, 7]
EXAMPLES = [
    Example(LONG, [5, 6, 7, 1]),
    Example(SHORT, list(range(40, 52))),
    Example(LONG, [5, 6, 9, 9, 1]),
    Example(LONG, [5, 6, 7, 1]),
    Example(LONG[:5], LONG[5:8]),
]


def build(kind, **settings):
    model = models.random_model(kind, initializer_range=0.2, **SETTINGS.get(kind, {}), **settings)
    assert can_pack(model)
    return model


def test_a_common_beginning_stands_once():
    packed = Packed([[1, 2, 3], [1, 2, 4, 3], [5, 2], [1, 2]], CPU)
    assert (packed.ids.tolist(), packed.positions.tolist()) == ([1, 2, 3, 4, 3, 5, 2], [0, 1, 2, 2, 3, 0, 1])
    assert packed.places == [[0, 1, 2], [0, 1, 3, 4], [5, 6], [0, 1]]


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_packed_logprobs_and_gradients_are_the_padded_ones(kind):
    model = build(kind)

    def measured(packed):
        logprobs = torch.cat([each.logprobs for each in outputs(model, EXAMPLES, CPU, 0.7, packed)])
        return logprobs, torch.autograd.grad(logprobs @ torch.linspace(0, 0.1, len(logprobs)), model.parameters())

    torch.testing.assert_close(measured(packed=True), measured(packed=False), atol=3e-5, rtol=1e-4)


@pytest.mark.usefixtures("each_kernel")
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("kind", ARCHITECTURES)
@pytest.mark.slow
def test_a_model_suited_to_the_cpu_adds_up_the_same_gradients_over_micro_batches(kind, tied):
    def gradients(packed):
        model = build(kind, tie_word_embeddings=tied)
        if packed:
            suit_to_cpu(model)
        for examples in (EXAMPLES[:2], EXAMPLES[2:]):
            logprobs = torch.cat([each.logprobs for each in outputs(model, examples, CPU, 0.7, packed)])
            (logprobs @ torch.linspace(0, 0.1, len(logprobs))).backward()
        return {name: each.grad for name, each in model.named_parameters()}

    torch.testing.assert_close(gradients(packed=True), gradients(packed=False), atol=3e-5, rtol=1e-4)


@pytest.mark.usefixtures("each_kernel")
@pytest.mark.parametrize("kind", ARCHITECTURES)
@torch.no_grad()
def test_decoding_gives_each_row_its_own_logits_while_rows_branch_leave_and_join(kind):
    model = build(kind)
    batch, texts, tokens = PackedBatch(model, CPU, most_rows=5), [], iter(range(50, 250))

    def compare(logits, rows):
        alone = [model(input_ids=torch.tensor([text])).logits[0, -1] for text in rows]
        torch.testing.assert_close(logits, torch.stack(alone), atol=3e-5, rtol=1e-4)

    def add(*prompts):
        texts.extend(map(list, prompts))
        compare(batch.add([Request(prompt, 0, Sampling()) for prompt in prompts]), prompts)

    def copy(*copies):
        batch.keep(rows := fill_gaps(copies))
        texts[:] = [list(texts[row]) for row in rows]

    def step(times):
        for _ in range(times):
            for text in texts:
                text.append(next(tokens))
            logits = batch.step(torch.tensor([text[-1] for text in texts]))
        compare(logits, texts)

    add(SHORT, [0, 4, 4, 4])
    copy(1, 2)
    step(2)
    copy(2, 0, 3)
    step(1)
    copy(0, 0, 0, 0, 1)
    add(LONG, [0])
    copy(1, 3, 1)
    step(5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_decoding_in_bfloat16_follows_the_trainer_where_attention_scores_are_large(request, device):
    device = request.getfixturevalue(device) if device == "cuda" else CPU
    model = models.random_model("qwen2", initializer_range=0.2, head_dim=64, num_hidden_layers=1)
    attention = model.model.layers[0].self_attn
    for layer in (attention.q_proj, attention.k_proj):  # in the channel that positions turn least
        layer.weight[31::32], layer.bias[31::64] = 0, 64
    model.to(device, torch.bfloat16)
    batch, tokens = PackedBatch(model, device, most_rows=1), list(range(50, 70))
    batch.add([Request(LONG, 0, Sampling())])
    found = torch.cat([batch.step(torch.tensor([token], device=device)) for token in tokens])
    expected = logits_at(model, Packed([LONG + tokens], device))[len(LONG) :].float()
    assert (found - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("gemma2", {}), ("qwen2_moe", {"num_experts": 4}), ("gemma3_text", {"use_bidirectional_attention": True})],
)
def test_other_kinds_of_attention_are_not_packed(kind, settings):
    assert not can_pack(models.random_model(kind, **settings))


@pytest.mark.parametrize("weights", [(1, 0), (0, 1), (1, 1)])
def test_the_softmax_in_chunks_has_autograds_gradient(weights):
    torch.manual_seed(0)
    logits = (3 * torch.randn(25, 60_000)).requires_grad_()
    targets, mix = torch.randint(60_000, [25]), torch.randn(25)
    whole = torch.distributions.Categorical(logits=logits.double() / 0.7)

    def with_gradient(*values):
        total = sum(each.float() @ mix for each, weight in zip(values, weights, strict=True) if weight)
        return [each.float() for each in values], torch.autograd.grad(total, logits)

    found = with_gradient(*logprobs_and_entropy(logits, targets, 0.7))
    torch.testing.assert_close(found, with_gradient(whole.log_prob(targets), whole.entropy()), atol=1e-4, rtol=1e-4)


def test_a_masked_token_leaves_entropy_and_gradient_finite():
    logits = torch.tensor([[0.0, 0.0, -torch.inf]], requires_grad=True)
    logprob, entropy = logprobs_and_entropy(logits, torch.tensor([0]), 1.0)
    (logprob + entropy).backward()
    assert (entropy.item(), logits.grad.tolist()) == (
        pytest.approx(0.693147),
        [pytest.approx([0.5, -0.5, 0], abs=1e-6)],
    )
