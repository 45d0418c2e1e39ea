"""A reply that is given as text is trained on as its template writes that turn."""

import re
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers import AutoModelForSequenceClassification

from ratchet.blend.filter import wanted_rows
from ratchet.files.cells import Line
from ratchet.files.columns import answer_fields, to_sample
from ratchet.files.examples import read_examples
from ratchet.models.chat import ChatFormat
from ratchet.models.locate import locate_model
from ratchet.recipe.sources import Source
from ratchet.train.examples import to_examples
from ratchet.train.losses import LOSSES
from tests.support import models
from tests.support.data import sample, settings, write_rows
from tests.support.rewards import build

TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")
QUESTION = {"role": "user", "content": "Why?"}
WITH_REASONING = "<think>\nBecause.\n</think>\n\nSo."


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinker")
    words = models.tokenizer()
    words.add_tokens(["<|im_end|>", "<|return|>", "<think>", "</think>", "<|END_RESPONSE|>", "<|END_OF_TURN_TOKEN|>"])
    ends = words.convert_tokens_to_ids(["<end>", "<|END_OF_TURN_TOKEN|>"])
    model = models.random_model(vocab_size=len(words), max_position_embeddings=8192, eos_token_id=ends)
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return locate_model(str(folder))


def chat_under(folder, name, *overrides):
    return ChatFormat(folder, settings(*overrides, data={"chat_template": (TEMPLATES / f"{name}.jinja").read_text()}))


def trained_on(chat, response, **fields):
    [example], _ = to_examples([sample(response, **{"prompt": "Why?"} | fields)], chat)
    return chat.decode(example.prompt_token_ids), chat.decode(example.token_ids)


@pytest.mark.slow
def test_every_real_template_writes_the_turn_and_keeps_the_reasoning_once(folder):
    names = [path.stem for path in sorted(TEMPLATES.glob("*.jinja")) if not path.stem.endswith("_training")]
    takes_text = [name for name in names if not re.fullmatch("idefics.|llava_next|smolvlm", name)]
    assert len(takes_text) > 90
    for name in takes_text:
        chat = chat_under(folder, name)
        for response, reasoning in [("So.", {}), (WITH_REASONING, {"reasoning_content": "Because."})]:
            turn = {"role": "assistant", "content": "So.", **reasoning}
            expected = chat.tokenizer.apply_chat_template([QUESTION, turn], tokenize=False)
            prompt, answer = trained_on(chat, response)
            assert "Why?" in prompt, name
            assert answer.count("So.") == 1 and answer.count("Because.") == len(reasoning), name
            assert chat.encode(answer)[-1] in chat.end_ids, name
            turn_text = (prompt + answer).rpartition("Why?")[2]
            assert turn_text.count("<think>") <= 1 and turn_text.count("</think>") <= 1, name
            if not reasoning or "Because." in expected:
                assert expected.startswith((prompt + answer).removesuffix("<end>")), name
            else:
                assert re.search(r"<think>\s*Because\.\s*</think>\s*So\.", turn_text), name


HARMONY = "<|channel|>analysis<|message|>Because.<|end|><|start|>assistant<|channel|>final<|message|>So."


@pytest.mark.parametrize(
    ("name", "response", "prompt_end", "answer"),
    [
        ("deepseek_r1_distill", WITH_REASONING, "<think>\n", "Because.\n</think>\n\nSo.<end>"),
        ("deepseek_r1_distill", "Because.\n</think>\n\nSo.", "<think>\n", "Because.\n</think>\n\nSo.<end>"),
        ("qwen3_5_think", "<think>Because.</think>So.", "<think>\n", "Because.\n</think>\n\nSo.<|im_end|>"),
        ("qwen3", "So.", "assistant\n", "<think>\n\n</think>\n\nSo.<|im_end|>"),
        ("olmo3_think", "So.", "assistant\n", "So.<end>"),
        ("gptoss", WITH_REASONING, "assistant", f"{HARMONY}<|return|>"),
        ("gptoss", HARMONY, "assistant", f"{HARMONY}<|return|>"),
        ("gemma4", "<|channel>thought\nHm.<channel|>So.", "model\n", "<|channel>thought\nHm.<channel|>So.<turn|><end>"),
        ("cohere2", "So.", "<|START_RESPONSE|>", "So.<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"),
    ],
)
def test_what_is_learnt_under_real_templates(folder, name, response, prompt_end, answer):
    found = trained_on(chat_under(folder, name), response)
    assert found[0].endswith(prompt_end)
    assert found[1].replace("<｜end▁of▁sentence｜>", "") == answer  # noqa: RUF001


def test_a_reply_that_was_cut_off_while_thinking_goes_on_from_the_prompt(folder):
    chat = chat_under(folder, "qwen3_5_think")
    for response in ("<think>\nBecause", "Because"):
        prompt, answer = trained_on(chat, response, finish_reason="length")
        assert prompt.endswith("assistant\n<think>\n") and answer == "Because"


def test_a_prompt_that_is_already_rendered_or_has_a_suffix_gets_no_second_think(folder):
    plain = ChatFormat(folder, settings("data.format=plain"))
    suffixed = ChatFormat(folder, settings(generate={"prompt_suffix": "<think>\n"}))
    expected = "Because.\n</think>\n\nSo.<end>"
    assert trained_on(plain, WITH_REASONING, prompt="Why? <think>\n")[1] == expected
    assert trained_on(suffixed, WITH_REASONING) == ("<s><turn>u:Why?<end><turn>a:<think>\n", expected)


def test_the_prompt_is_never_learnt_where_a_template_writes_it_differently_before_a_reply(folder):
    moves_system = (
        "{% for m in messages if m.role != 'system' %}<turn>"
        "{{ messages[0].content if m == messages[-1] != messages[0] and m.role == 'user' }}"
        "{{ '[' ~ m.reasoning_content ~ ']' if m.reasoning_content }}{{ m.content }}<end>{% endfor %}"
    )
    chat = ChatFormat(folder, settings(data={"chat_template": moves_system}))
    messages = [{"role": "system", "content": "Be brief. "}, QUESTION]
    assert trained_on(chat, WITH_REASONING, prompt=messages) == (
        "<turn>Be brief. Why?<end>",
        "<turn>[Because.]So.<end>",
    )


def test_sampled_ids_are_used_as_they_are(folder):
    chat = chat_under(folder, "qwen3")
    [example], _ = to_examples([sample("x", prompt_token_ids=[5, 6], token_ids=[7, 8], origin="sampled")], chat)
    assert (example.prompt_token_ids, example.token_ids) == ([5, 6], [7, 8])


@pytest.mark.parametrize("loss", ["sft", "dpo"])
@pytest.mark.parametrize(
    "reply",
    [
        *({"content": "So.", key: "Because."} for key in ("reasoning_content", "thinking", "reasoning")),
        {"content": [{"type": "thinking", "thinking": "Because."}, {"type": "text", "text": "So."}]},
        {"content": WITH_REASONING, "reasoning_content": "Because."},
    ],
)
def test_a_files_reply_keeps_its_reasoning_under_any_name(folder, tmp_path, loss, reply):
    good, bad = ([QUESTION, {"role": "assistant", **each}] for each in (reply, {"content": "So."}))
    row = {"messages": good} if loss == "sft" else {"chosen": good, "rejected": bad}
    source, dropped = Source(path=str(write_rows(tmp_path / "a.jsonl", [row]))), Counter()
    chat = ChatFormat(folder, settings())
    examples, _ = to_examples(
        read_examples(wanted_rows(source, dropped), source, LOSSES[loss].trains_on, dropped), chat
    )
    assert [chat.decode(each.token_ids) for each in examples] == [f"{WITH_REASONING}<end>", "So.<end>"][: len(row)]


def test_a_column_of_reasoning_is_trained_on_but_not_scored_nor_given_to_a_sampled_response():
    source, row = Source(path="a.jsonl"), {"prompt": "Why?", "response": "So.", "reasoning_content": "Because."}
    assert answer_fields(Line("", row), source)["response"] == WITH_REASONING
    assert answer_fields(Line("", row | {"finish_reason": "stop"}), source)["response"] == "So."
    reply = {"role": "assistant", "content": "So.", "reasoning_content": "Because."}
    assert [to_sample(Line("", each), source, 0).response for each in (row, {"messages": [QUESTION, reply]})] == [
        "So."
    ] * 2


def test_a_reward_model_reads_no_second_block_of_reasoning(tmp_path):
    template = (TEMPLATES / "laguna_v4.jinja").read_text()
    model = models.random_model(auto_class=AutoModelForSequenceClassification, num_labels=1)
    reward = build({"kind": "model", "model": str(models.save(model, tmp_path, template))}, weights=False)
    assert "<assistant><think>Because.</think>So." in reward._text._conversation(sample(WITH_REASONING))
