"""Every assistant turn of a conversation gets loss as its template writes it, and nothing else does."""

import re
from dataclasses import replace

import pytest

from ratchet.calls import to_calls
from ratchet.models.chat import ChatFormat
from ratchet.models.locate import locate_model
from ratchet.models.unshown import unshown
from ratchet.roles.trainer import Trainer
from ratchet.train.examples import to_examples
from ratchet.train.marked import marked
from tests.models.test_replies import TEMPLATES, chat_under
from tests.support import models, vision
from tests.support.data import sample, settings

ENDS = ["<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|return|>", "<|call|>", "<turn|>", "<|tool_response>"]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "add",
            "description": "Adds.",
            "parameters": {"type": "object", "properties": {"a": {"type": "integer", "description": "A."}}},
        },
    }
]


def user(text):
    return {"role": "user", "content": text}


def assistant(text, reasoning=None, **fields):
    return {"role": "assistant", "content": text, **({"reasoning_content": reasoning} if reasoning else {}), **fields}


def calling(number, reasoning=None):
    call = {"type": "function", "id": f"call{number:05}", "function": {"name": "add", "arguments": {"a": number}}}
    return assistant("", reasoning, tool_calls=[call])


def result(text, number=7001):
    return {"role": "tool", "content": text, "name": "add", "tool_call_id": f"call{number:05}"}


PLAIN = [user("U1"), assistant("A1"), user("U2"), assistant("A2"), user("U3"), assistant("A3")]
THINKING = [user("U1"), assistant("A1", "R1"), user("U2"), assistant("A2", "R2")]
AGENT = [user("U1"), calling(7001), result("T1"), assistant("A1"), user("U2"), calling(7002)]
THINKING_AGENT = [user("U1"), calling(7001, "R1"), result("T1"), assistant("A1", "R2"), user("U2"), assistant("A2")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("talker")
    words = models.tokenizer()
    words.add_tokens(["<think>", "</think>"])
    words.add_tokens([*ENDS, "<|end|>"], special_tokens=True)
    ends = words.convert_tokens_to_ids(["<end>", *ENDS])
    models.random_model(vocab_size=len(words), max_position_embeddings=2**15, eos_token_id=ends).save_pretrained(folder)
    words.save_pretrained(folder)
    return locate_model(str(folder))


def conversation(messages, **fields):
    tools = TOOLS if any("tool_calls" in each for each in messages) else None
    return sample(messages[-1]["content"], prompt=messages[:1], transcript=messages[1:], tools=tools, **fields)


def trained(chat, messages, **fields):
    """What gets loss in each row."""
    return [pieces[1::2] for pieces in marked([conversation(messages, **fields)], chat).rows]


def thought(reasoning, rest):
    return f"<think>\n{reasoning}\n</think>\n\n{rest}<|im_end|>"


QWEN_CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 7001}}\n</tool_call>'
LLAMA_CALL = '{"name": "add", "parameters": {"a": %d}}<|eot_id|>'
ANALYSIS, FINAL = "<|channel|>analysis<|message|>%s<|end|><|start|>assistant", "<|channel|>final<|message|>%s<|return|>"
HARMONY_CALL = ' to=functions.add<|channel|>commentary json<|message|>{"a": 7001}<|call|>'
GEMMA_CALL = "<|tool_call>call:add{a:%d}<tool_call|><|tool_response>"


@pytest.mark.parametrize(
    ("name", "messages", "rows"),
    [
        ("llama3", PLAIN, [["A1<|eot_id|>", "A2<|eot_id|>", "A3<|eot_id|>"]]),
        ("llama3_1", AGENT, [[LLAMA_CALL % 7001, "A1<|eot_id|>", LLAMA_CALL % 7002]]),
        ("gemma", PLAIN, [["A1<end_of_turn>", "A2<end_of_turn>", "A3<end_of_turn>"]]),
        ("gemma3", PLAIN, [["A1<end_of_turn>", "A2<end_of_turn>", "A3<end_of_turn>"]]),
        ("gemma4", AGENT, [[GEMMA_CALL % 7001, "A1<turn|>", GEMMA_CALL % 7002]]),
        ("qwen3", THINKING, [[thought("R1", "A1")], [thought("R2", "A2")]]),
        ("qwen3", THINKING_AGENT, [[thought("R1", QWEN_CALL), thought("R2", "A1")], [thought("", "A2")]]),
        ("qwen3_training", THINKING, [[thought("R1", "A1"), thought("R2", "A2")]]),
        ("gptoss", THINKING, [[ANALYSIS % "R1" + FINAL % "A1"], [ANALYSIS % "R2" + FINAL % "A2"]]),
        (
            "gptoss",
            THINKING_AGENT,
            [[ANALYSIS % "R1" + HARMONY_CALL, ANALYSIS % "R2" + FINAL % "A1"], [FINAL % "A2"]],
        ),
    ],
)
def test_what_gets_loss_under_real_templates(folder, name, messages, rows):
    assert trained(chat_under(folder, name), messages) == rows


def test_under_qwen3_a_turn_does_not_see_the_reasoning_that_the_template_drops(folder):
    assert marked([conversation(THINKING)], chat_under(folder, "qwen3")).rows[1][0] == (
        "<|im_start|>user\nU1<|im_end|>\n<|im_start|>assistant\nA1<|im_end|>\n"
        "<|im_start|>user\nU2<|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize("name", ["qwen3", "gptoss"])
def test_reasoning_means_the_same_under_each_key_and_between_tags(folder, name):
    def ids(spell):
        messages = [
            {key: value for key, value in each.items() if key != "reasoning_content"}
            | (spell(each["reasoning_content"], each["content"]) if "reasoning_content" in each else {})
            for each in THINKING_AGENT
        ]
        [example], _ = to_examples([conversation(messages)], chat)
        return example.prompt_token_ids, example.token_ids, example.calls

    chat = chat_under(folder, name)
    expected = ids(lambda text, _: {"reasoning_content": text})
    assert ids(lambda text, _: {"thinking": text}) == ids(lambda text, _: {"reasoning": text}) == expected
    assert ids(lambda text, content: {"content": f"<think>\n{text}\n</think>\n\n{content}"}) == expected


@pytest.mark.slow
def test_every_real_template_gives_a_right_mask_or_a_reason(folder):
    names = [path.stem for path in sorted(TEMPLATES.glob("*.jinja"))]
    names = [name for name in names if not re.search("_training|idefics|llava_next|smolvlm", name)]
    with_tools = 0
    for name in names:
        chat = chat_under(folder, name)
        for messages in (PLAIN, THINKING, AGENT, THINKING_AGENT):
            given = conversation(messages)
            examples, _ = to_examples([given], chat, refusals := {})
            if not examples:
                assert given.tools and "chat template" in next(iter(refusals.values())), name
                continue
            with_tools += messages is AGENT
            calls = to_calls(examples[0].prompt_token_ids, examples[0].token_ids, examples[0].calls)
            places = [place for place, each in enumerate(messages) if each["role"] == "assistant"]
            for (seen, written), place in zip(calls, places, strict=True):
                seen_text, text = chat.decode(seen), chat.decode(written)
                own = set(re.findall(r"[AR]\d|700\d", str(messages[place])))
                if "tool_calls" in messages[place] and name in ("llama3_1", "llama3_2", "gemma4_v2", "gemma4_v6"):
                    own -= {"R1"}  # they have no place for it before a call
                assert set(re.findall(r"[ARTU]\d|700\d", text)) == own, (name, place)
                assert written[-1] in chat.end_ids and chat.encode(seen_text) == seen, (name, place)
                assert re.findall(r"U\d", seen_text) == re.findall(r"U\d", str(messages[:place])), (name, place)
                if messages in (PLAIN, AGENT):
                    whole = chat.template(messages[: place + 1], tools=given.tools)
                    asked = chat.template(messages[:place], tools=given.tools, add_generation_prompt=True)
                    assert asked.startswith(seen_text), (name, place)
                    assert seen_text[-12:] + text.removesuffix("<end>") in whole, (name, place)
    assert len(names) > 90 and with_tools > 60


@pytest.mark.parametrize(
    ("name", "messages"),
    [
        ("gemma", [user("U1"), calling(7001)]),
        ("gptoss", [user("U1"), assistant("", tool_calls=calling(1)["tool_calls"] + calling(2)["tool_calls"])]),
    ],
)
def test_a_tool_call_that_the_template_does_not_write_is_refused(folder, name, messages):
    given = conversation(messages)
    assert to_examples([given], chat_under(folder, name), refusals := {})[1] == {
        "tool_calls_unrenderable": [given.place]
    }
    assert "does not write every tool call of s:0" in refusals["tool_calls_unrenderable"]


def test_tool_results_that_the_template_leaves_out_get_a_notice(folder):
    template = models.TEMPLATE.replace("in messages", "in messages if message.role != 'tool'")
    chat = ChatFormat(folder, settings(data={"chat_template": template}))
    [notice] = unshown([conversation([user("U1"), assistant("A1"), result("T1"), assistant("A2")])], chat)
    assert "leaves out messages of the role 'tool'" in notice


def test_a_turn_of_no_weight_is_only_history_and_only_the_last_may_be_cut_off(folder):
    messages = [*PLAIN[:3], assistant("A2", weight=0), *PLAIN[4:]]
    assert trained(chat_under(folder, "llama3"), messages, finish_reason="length") == [["A1<|eot_id|>", "A3"]]


def test_a_long_conversation_is_rendered_whole_once_a_turn_and_tokenised_once(folder):
    chat, rendered, encoded = chat_under(folder, "llama3"), [], []
    render, encode = chat.tokenizer.apply_chat_template, chat.encode
    chat.tokenizer.apply_chat_template = lambda turns, **more: rendered.append(len(turns)) or render(turns, **more)
    chat.encode = lambda text: encoded.append(len(text)) or encode(text)
    [example], _ = to_examples([conversation([user("U" * 200), assistant("A" * 200)] * 40)], chat)
    assert len(example.calls) == 39 and sum(count > 2 for count in rendered) == 39
    assert sum(encoded) < 2 * len(example)


@pytest.mark.parametrize("kind", ["llava", "qwen2_vl"])
def test_images_may_come_in_any_turn(tmp_path, kind):
    chat = ChatFormat(locate_model(str(vision.save(kind, tmp_path))), settings())
    messages = [user("U1"), assistant("A1"), user("<image>U2"), assistant("A2"), user("<image>U3"), assistant("A3")]
    given = conversation(messages, images=[vision.WIDE, vision.TALL])
    [example], _ = to_examples([given], chat)
    whole = chat.process(chat.render(replace(given, prompt=messages[:-1])))
    *_, (seen, _) = to_calls(example.prompt_token_ids, example.token_ids, example.calls)
    assert seen == whole.token_ids == example.images().token_ids and len(example.row_lengths) == 1
    assert chat.decode(example.token_ids) == "A1<end>A2<end>A3<end>"

    trainer = Trainer(settings(device="cpu"), chat.model, tmp_path)
    turns = [
        sample(messages[at]["content"], at, prompt=messages[:at], images=given.images[: at // 2]) for at in (1, 3, 5)
    ]
    [together], apart = trainer.assess([given]), trainer.assess(turns)
    assert together.value == pytest.approx(sum(each.value for each in apart) / 3, abs=1e-5)

    messages[1] = assistant("<think>R1</think>A1")  # the first row then ends before the images
    chat.tokenizer.chat_template = chat.tokenizer.chat_template.replace("part.text", "part.text.split('</think>')[-1]")
    assert list(to_examples([conversation(messages, images=given.images)], chat)[1]) == ["images_rewritten"]


@pytest.mark.parametrize(("name", "notices"), [("llama3_1", 1), ("qwen3", 0), ("gptoss", 0)])
def test_reasoning_that_a_template_drops_beside_a_tool_call_gets_a_notice(folder, name, notices):
    found = unshown([conversation(AGENT), conversation(THINKING_AGENT)], chat_under(folder, name))
    assert ["beside a tool call" in each for each in found] == [True] * notices


def test_of_a_pair_the_chosen_response_is_shown(folder):
    pair = [sample("Chosen, and longer", beats=[1]), sample("No", k=1)]
    assert marked(pair, chat_under(folder, "llama3")).rows[0][1] == "Chosen, and longer<|eot_id|>"
