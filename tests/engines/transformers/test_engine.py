import json
import random
from collections import Counter
from itertools import pairwise

import pytest
import torch
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import WordLevel
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from ratchet import InputError
from ratchet.engines.transformers.engine import TransformersEngine
from ratchet.engines.transformers.next_token import choose
from ratchet.generate.stage import generate
from ratchet.models.chat import ChatFormat
from ratchet.models.device import Placement
from ratchet.models.locate import locate_model
from ratchet.recipe.generate import Sampling
from ratchet.records import Example
from ratchet.train.examples import to_examples
from ratchet.train.logprobs import response_logprobs
from tests.engines.contract import EngineContract, request, wait
from tests.support import models
from tests.support.data import draw, sample, settings

CPU = Placement(torch.device("cpu"), torch.float32)
DRAWS = [draw(prompt, number) for number, prompt in enumerate(["Hi", "A rather longer prompt", "Middling one"])]


class Sampler:
    def __init__(self, folder, *overrides):
        self.model = AutoModelForCausalLM.from_pretrained(folder)
        self.chat = ChatFormat(locate_model(str(folder)), settings(*overrides))

    def engine(self, batch_size=64):
        return TransformersEngine(self.model, self.chat, CPU, settings(generate={"batch_size": batch_size}))

    def outcomes(self, shards, seed=0, batch_size=64, **sampling):
        engine = self.engine(batch_size)
        return list(generate(shards, engine, self.chat, Sampling(**{"max_new_tokens": 12} | sampling), seed))

    def __call__(self, draws=DRAWS, **options):
        return self.outcomes([draws], **options)[0].kept


def build(folder, kind="llama", generation=None, **config):
    models.save(models.random_model(kind, initializer_range=0.3, **config), folder)
    (folder / "generation_config.json").write_text(json.dumps(generation or {}))
    return Sampler(folder)


@pytest.fixture
def sampler(tmp_path):
    return build(tmp_path)


class TestContract(EngineContract):
    long = 24

    @pytest.fixture
    def engine(self, sampler, monkeypatch):
        sampler.chat.end_ids.clear()
        monkeypatch.setattr("ratchet.engines.transformers.engine.release_memory", lambda: None)
        return sampler.engine()

    @pytest.fixture
    def tokens_computed(self, sampler):
        rows = []
        sampler.model.register_forward_pre_hook(lambda *call: rows.append(len(call[2]["layout"].ids)), with_kwargs=True)
        return lambda: sum(rows)


ARCHITECTURES = [("llama", {}), ("gpt2", {}), ("qwen3", {}), ("gemma2", {"sliding_window": 8}), ("mamba", {})]


@pytest.mark.parametrize("penalty", [1.0, 1.3])
@pytest.mark.parametrize(("kind", "config"), ARCHITECTURES)
def test_greedy_answers_in_a_batch_are_those_of_transformers_alone(tmp_path, kind, config, penalty):
    sampler = build(tmp_path, kind, **config)
    for each in sampler(n=1, temperature=0, repetition_penalty=penalty):
        ids = torch.tensor([each.prompt_token_ids])
        options = {"max_new_tokens": 12, "repetition_penalty": penalty, "eos_token_id": models.END}
        expected = sampler.model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **options)
        assert each.token_ids == expected[0, ids.shape[1] :].tolist()


@pytest.mark.parametrize(("kind", "config"), ARCHITECTURES)
def test_answers_that_share_a_row_until_they_differ_are_those_sampled_alone(tmp_path, kind, config):
    sampler = build(tmp_path, kind, **config)
    together, alone = (sampler(DRAWS[:2], n=6, temperature=0.2, batch_size=size) for size in (12, 1))
    assert len({tuple(each.token_ids[:2]) for each in together}) < len({tuple(each.token_ids) for each in together})
    assert [each.token_ids for each in together] == [each.token_ids for each in alone]


@pytest.mark.parametrize(("kind", "config"), ARCHITECTURES)
@pytest.mark.slow
def test_logprobs_are_the_trainers_while_rows_finish_and_the_cache_grows(tmp_path, kind, config):
    sampler = build(tmp_path, kind, {"eos_token_id": list(range(1, 4))}, **config)
    samples = sampler(n=8, temperature=2, top_k=200, top_p=0.99, max_new_tokens=140, batch_size=16)
    lengths = {len(each.token_ids) for each in samples}
    assert len(lengths) > 5 and max(lengths) > 130
    examples = [Example(each.prompt_token_ids, each.token_ids) for each in samples]
    for each, expected in zip(samples, response_logprobs(sampler.model, examples, CPU.device, 2), strict=True):
        assert each.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_requests_get_their_own_answers_whatever_joins_or_leaves_the_batch(tmp_path, kind):
    engine, chance = build(tmp_path, kind).engine(batch_size=8), random.Random(0)
    styles = [{}, {"temperature": 0.3}, {"temperature": 2, "top_k": 5}, {"repetition_penalty": 1.5}]
    requests = [
        request(chance.randint(1, 9), seed, [0, *range(40, 41 + seed // 6)], **chance.choice(styles))
        for seed in range(30)
    ]
    futures = []
    for start, stop in pairwise([0, 2, 8, 9, 17, 30]):  # the first two size the cache
        futures += map(engine.submit, requests[start:stop])
        futures[-1].cancel()
        engine.run_until(iter([False, False, True]).__next__)  # two steps
    engine.run_until(lambda: all(future.done() for future in futures))
    kept = [(each, future.result()) for each, future in zip(requests, futures, strict=True) if not future.cancelled()]
    assert len(kept) == 25
    for each, together in kept:
        alone = wait(engine, engine.submit(each))
        assert together.token_ids == alone.token_ids and together.logprobs == pytest.approx(alone.logprobs, abs=1e-4)


def test_a_shard_has_the_same_bits_alone_as_among_others_or_after_abandoned_work(sampler):
    engine, sampling = sampler.engine(batch_size=8), Sampling(max_new_tokens=12)
    among_others = list(generate([DRAWS[:1], DRAWS[1:], DRAWS[:1]], engine, sampler.chat, sampling, 0))[1]
    abandoned = engine.submit(request(100))
    wait(engine, engine.submit(request(2)))
    assert abandoned.cancel()
    assert list(generate([DRAWS[1:]], engine, sampler.chat, sampling, 0)) == [among_others]
    assert sampler(DRAWS[1:], batch_size=8) == among_others.kept


def test_a_model_that_keeps_a_state_of_its_own_is_refused(tmp_path):
    with pytest.raises(InputError, match="A rwkv model remembers its text in a way of its own"):
        build(tmp_path, "rwkv")()


def tokens_in_each_pass(folder, kind, draws=DRAWS, **options):
    sampler, sizes = build(folder, kind, {"eos_token_id": list(range(1, 40))}), []

    def count(model, _, inputs):
        sizes.append((inputs["layout"].ids if "layout" in inputs else inputs["input_ids"]).numel())

    sampler.model.register_forward_pre_hook(count, with_kwargs=True)
    return sampler(draws, **options), sizes


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_what_answers_have_in_common_is_computed_once_and_finished_rows_are_dropped(tmp_path, kind):
    samples, (first, *later) = tokens_in_each_pass(tmp_path, kind, n=8, temperature=0.3)
    lengths, common = [len(each.prompt_token_ids) for each in samples[::8]], len(["<s>", "<turn>", "u", ":"])
    assert first == (sum(lengths) - 2 * common if kind == "llama" else 3 * max(lengths))
    texts = [(each.draw, *each.token_ids[:length]) for each in samples for length in range(1, len(each.token_ids))]
    assert sum(later) == len(set(texts)) < len(texts)


def test_waiting_answers_take_the_rows_of_finished_ones(tmp_path):
    draws = [draw(f"Prompt {number}", number) for number in range(24)]
    samples, sizes = tokens_in_each_pass(tmp_path, "llama", draws, n=1, batch_size=4, max_new_tokens=40)
    lengths = [len(each.token_ids) for each in samples]
    in_lockstep = sum(max(lengths[start : start + 4]) - 1 for start in range(0, 24, 4))
    assert sum(size <= 4 for size in sizes) < in_lockstep  # a pass over prompts has more tokens
    together, _ = tokens_in_each_pass(tmp_path, "llama", draws, n=1, max_new_tokens=40)
    assert [each.token_ids for each in samples] == [each.token_ids for each in together]


def test_samples_differ_by_k_draw_iteration_and_run_seed(sampler):
    same_prompt = [draw("Hi", 0), draw("Hi", 1), draw("Hi", 0, iteration=1)]
    samples = sampler(same_prompt) + sampler(same_prompt, seed=1)
    assert len({each.seed for each in samples}) == len({tuple(each.token_ids) for each in samples}) == 24


def test_shards_batches_and_other_randomness_change_no_sample(sampler):
    together = sampler()
    torch.manual_seed(123)
    state = torch.get_rng_state()
    apart = [each for outcome in sampler.outcomes([[one] for one in DRAWS], batch_size=3) for each in outcome.kept]
    assert [(each.seed, each.token_ids) for each in apart] == [(each.seed, each.token_ids) for each in together]
    assert torch.equal(torch.get_rng_state(), state)


def test_the_models_generation_config_does_not_shape_sampling(tmp_path):
    opinionated = build(tmp_path / "a", generation={"do_sample": True, "top_k": 20, "repetition_penalty": 1.5})
    assert opinionated() == build(tmp_path / "b")()


def test_any_end_token_finishes_an_answer_and_stays_out_of_its_text(tmp_path):
    ends = [models.END, *range(200, 260)]
    sampler = build(tmp_path, generation={"eos_token_id": ends[1:]})
    samples = sampler(n=8, max_new_tokens=4)
    assert {each.finish_reason for each in samples} == {"stop", "length"}
    for each in samples:
        assert each.finished == (each.token_ids[-1] in ends)
        assert not set(each.token_ids[:-1]) & set(ends)
        assert each.response == sampler.chat.decode(each.token_ids[:-1] if each.finished else each.token_ids)


def test_the_templates_end_of_turn_is_an_end_token_even_if_no_config_says_so(tmp_path):
    models.save(models.random_model(), tmp_path, models.TEMPLATE.replace("<end>", "<other_end>"))
    assert Sampler(tmp_path).chat.end_ids == [models.OTHER_END, models.END]


def test_a_stop_text_of_several_tokens_finishes_an_answer(tiny_model):
    sampler = Sampler(tiny_model, "data.format=plain")
    [each] = sampler([draw("<turn>u:")], n=1, temperature=0, stop=["never", "ck "])
    assert (each.response, each.finish_reason) == ("Pi", "stop")
    assert sampler.chat.decode(each.token_ids) == "Pick "


def test_the_response_is_exactly_the_generated_text(tiny_model):
    sampler = Sampler(tiny_model)
    assert sampler([draw()], n=1, temperature=0)[0].response == "1"
    text = "\n  <turn>é , x "
    assert sampler.chat.response(sampler.chat.prompt_ids(draw()), [*sampler.chat.encode(text), models.END]) == text


def test_a_sentencepiece_response_keeps_its_leading_space(tmp_path):
    core = Tokenizer(WordLevel({"?": 0, "</s>": 1, "▁one": 2, "▁two": 3, "▁three": 4}, unk_token="?"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    models.random_model().save_pretrained(tmp_path)
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(tmp_path)
    assert Sampler(tmp_path).chat.response([2], [3, 4, 1]) == " two three"


@pytest.mark.parametrize(
    ("format", "prompt", "expected"),
    [("chat", "Hi", "<s><turn>u:Hi<end><turn>a:"), ("plain", "Hi", "<s>Hi"), ("plain", "<s>Hi", "<s>Hi")],
)
def test_engine_and_trainer_see_the_same_ids_with_one_start_token(tiny_model, format, prompt, expected):
    sampler = Sampler(tiny_model, f"data.format={format}")
    [sampled] = sampler([draw(prompt)], n=1)
    (from_ids, from_text), _ = to_examples([sampled, sample(prompt=prompt)], sampler.chat)
    assert sampler.chat.decode(sampled.prompt_token_ids) == expected
    assert (from_ids.prompt_token_ids, from_ids.token_ids) == (sampled.prompt_token_ids, sampled.token_ids)
    assert from_text.prompt_token_ids == sampled.prompt_token_ids


def test_a_prompt_that_is_too_long_is_skipped_and_the_others_keep_their_answers(sampler):
    draws = [draw("x" * 250 if number == 3 else f"Prompt {number}", number) for number in range(10)]
    [outcome] = sampler.outcomes([draws], n=2)
    assert [(drop.draw, drop.reason) for drop in outcome.dropped] == [(3, "prompt_too_long")] * 2
    alone = [each for one in draws for each in sampler([one], n=2)]
    assert [(each.prompt, each.token_ids) for each in outcome.kept] == [(each.prompt, each.token_ids) for each in alone]


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        ({}, [0.1, 0.5, 0.15, 0.25]),
        ({"temperature": 0.5}, [0.01 / 0.345, 0.25 / 0.345, 0.0225 / 0.345, 0.0625 / 0.345]),
        ({"top_k": 2}, [0, 2 / 3, 0, 1 / 3]),
        ({"top_p": 0.8}, [0, 5 / 9, 1.5 / 9, 2.5 / 9]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
        ({"temperature": 0}, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_the_right_probabilities(sampling, expected):
    logits = torch.tensor([0.1, 0.5, 0.15, 0.25]).log().expand(1000, 4)
    tokens, _ = choose(logits, torch.arange(1, 1001) / 1000, None, Sampling(**sampling))
    counts = Counter(tokens.tolist())
    assert [counts[token] / 1000 for token in range(4)] == pytest.approx(expected, abs=0.002)


def test_top_p_reaches_deep_into_a_flat_vocabulary():
    tokens, _ = choose(-torch.arange(5000.0)[None] / 1e6, torch.ones(1), None, Sampling(top_p=0.9))
    assert tokens.item() == pytest.approx(4500, abs=5)


def test_tokens_of_a_large_vocabulary_are_drawn_with_the_right_probabilities():
    chances = {3: 0.125, 255: 0.25, 256: 0.125, 900: 0.5}
    logits = torch.full([801, 1000], -torch.inf)
    logits[:, list(chances)] = torch.tensor(list(chances.values())).log()
    tokens, logprobs = choose(logits, torch.tensor([*range(1, 1600, 2), 1600]) / 1600, None, Sampling())
    assert Counter(tokens.tolist()) == {3: 100, 255: 200, 256: 100, 900: 401}
    assert logprobs.exp().tolist() == pytest.approx([chances[token] for token in tokens.tolist()])
