import random
from dataclasses import replace

import pytest
import torch

from ratchet import InputError
from ratchet.calls import from_calls, to_calls, to_rows
from ratchet.models.chat import ChatFormat
from ratchet.models.locate import locate_model
from ratchet.records import Example
from ratchet.select.conditional import Conditional
from ratchet.train.examples import to_examples
from ratchet.train.logprobs import outputs
from ratchet.train.micro_batches import MicroBatchItem, TokenBudget
from tests.support import models
from tests.support.data import sample, settings
from tests.support.distilling import one_by_one
from tests.train.test_loop import gradient, run

CPU = torch.device("cpu")
EXTENDED = [([0, 9], [7, 6, 1]), ([0, 9, 7, 6, 1, 20, 21], [8, 1])]
REWRITTEN = [*EXTENDED, ([0, 9, 6, 1, 22], [5, 1]), ([0, 9, 6, 1, 22, 5, 1, 23], [4]), ([3, 3], [2, 1])]


def example(calls, **fields):
    return Example(**from_calls(calls)._asdict(), **fields)


def test_a_new_row_starts_only_where_history_is_rewritten():
    assert to_rows(*from_calls(REWRITTEN)) == [
        ([0, 9, 7, 6, 1, 20, 21, 8, 1], [range(2, 5), range(7, 9)]),
        ([0, 9, 6, 1, 22, 5, 1, 23, 4], [range(5, 7), range(8, 9)]),
        ([3, 3, 2, 1], [range(2, 4)]),
    ]
    assert [call.added for call in from_calls(REWRITTEN).calls] == [[20, 21], [6, 1, 22], [23], [3, 3]]


def test_any_calls_come_back_as_they_were():
    rng = random.Random(0)
    for _ in range(300):
        calls, before = [], []
        for _ in range(rng.randint(1, 5)):
            seen = before[: rng.choice([None, rng.randint(0, 9)])] + rng.choices([1, 2], k=rng.randint(1, 3))
            calls.append((seen, written := rng.choices([1, 2], k=rng.randint(0, 3))))
            before = seen + written
        assert list(to_calls(*from_calls(calls))) == calls
        assert example(calls).row_lengths == [len(row.ids) for row in to_rows(*from_calls(calls))]


@pytest.mark.parametrize("packed", [False, True])
def test_each_token_is_predicted_from_what_its_call_saw(packed):
    model, episodes = models.random_model(initializer_range=0.2), [REWRITTEN, EXTENDED[:1], EXTENDED]
    found = outputs(model, [example(calls) for calls in episodes], CPU, packed=packed)
    for output, calls in zip(found, episodes, strict=True):
        torch.testing.assert_close(output.logprobs, one_by_one(model, calls), atol=1e-5, rtol=0)


@pytest.mark.parametrize("micro_batch_tokens", [1, 1000])
def test_an_episode_is_one_item_of_a_batch_and_one_sequence_of_an_average(micro_batch_tokens):
    model, advantages = models.random_model(), [1.0, -0.5]
    examples = [example(calls, advantage=each) for calls, each in zip([REWRITTEN, EXTENDED], advantages, strict=True)]
    options = {"loss": "grpo", "grpo": {"average": "sequence"}, "micro_batch_tokens": micro_batch_tokens}
    [step], [found] = run(model, examples, batch_size=2, **options)
    (-(one_by_one(model, REWRITTEN).mean() - 0.5 * one_by_one(model, EXTENDED).mean()) / 2).backward()
    torch.testing.assert_close(found, gradient(model), atol=1e-6, rtol=1e-4)
    assert (step.examples, step.tokens) == (2, 22 + 9)


def many_rows(seed, **fields):
    """Each call forgets all but the last token of the one before, as if that were its reasoning."""
    rng, history, calls = random.Random(seed), [0, 9], []
    for _ in range(7):
        calls.append((history, written := rng.choices(range(4, 200), k=rng.randint(9, 12))))
        history = [*history, written[-1], 20]
    made = example(calls, **fields)
    made.reference_logprobs = [rng.uniform(-6, -5) for _ in made.token_ids]
    return made


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("loss", ["sft", "dpo", "gspo"])
def test_an_episode_of_many_rows_takes_several_passes_and_gives_the_same_step(loss, packed):
    model, passes = models.random_model(initializer_range=0.2), []
    model.config._attn_implementation = "sdpa" if packed else "eager"
    model.model.embed_tokens.register_forward_pre_hook(lambda _, given: passes.append(given[0].numel()))
    examples = [many_rows(0, advantage=1.0), many_rows(1, advantage=-1.0)]
    examples[0].beats = examples[1:]
    options = {"loss": loss, "grpo": {"kl_weight": 0.1, "entropy_weight": 0.3}}
    [whole], [expected] = run(model, examples, micro_batch_tokens=1000, **options)
    assert passes.pop() > 150 and not passes
    [split], [found] = run(model, examples, micro_batch_tokens=1, **options)
    assert max(passes) <= 64
    assert split.row == pytest.approx(whole.row, abs=1e-4)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


def test_the_budget_counts_rows_and_what_they_share():
    items = [MicroBatchItem([example(REWRITTEN)], [])]
    assert (TokenBudget(0, packed=False).cost(items), TokenBudget(0, packed=True).cost(items)) == (3 * 9, 20)


def test_the_context_limits_each_row_and_a_long_one_drops_the_whole_episode(tiny_model):
    chat = ChatFormat(locate_model(str(tiny_model)), settings())
    episode = replace(sample(), origin="sampled", **from_calls(REWRITTEN)._asdict())
    chat.context = 9
    assert [len(each) for each in to_examples([episode], chat)[0]] == [22]
    chat.context = 8
    assert to_examples([episode], chat) == ([], {"too_long": [episode.place]})


def test_conditional_refuses_an_episode_of_several_calls():
    episode = replace(sample(reward=1.0), **from_calls(EXTENDED)._asdict())
    with pytest.raises(InputError, match="conditional rewrites the prompt, and a response to s:0 is an episode"):
        Conditional().select([episode], random.Random(0))
