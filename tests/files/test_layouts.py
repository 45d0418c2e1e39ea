"""The layouts of well-known public sets, each with its own column names."""

import json
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ratchet import InputError
from ratchet.blend.filter import wanted_rows
from ratchet.blend.pool import read_pools
from ratchet.files.examples import loss_for, read_examples
from ratchet.recipe.data import Data
from ratchet.train.losses import LOSSES
from tests.support.data import read_rows, write_rows
from tests.support.sources import pool, prompts


def chat(*texts, system=None):
    turns = [{"role": ["user", "assistant"][place % 2], "content": text} for place, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def sharegpt(*turns):
    return [{"from": speaker, "value": text} for speaker, text in turns]


def one(row, ending="jsonl", **source):
    if ending == "jsonl":
        write_rows("a.jsonl", [row])
    else:
        pq.write_table(pa.Table.from_pylist([row]), "a.parquet")
    return pool(f"a.{ending}", **source)


TRANSCRIPT = "\n\nHuman: Q\n\nAssistant: A\n\nHuman: More?\n\nAssistant: "
PAIRS = {
    "hh-rlhf": ({"chosen": TRANSCRIPT + "good", "rejected": TRANSCRIPT + "bad"}, chat("Q", "A", "More?")),
    "UltraFeedback, binarized": (
        {"prompt": "Q", "chosen": chat("Q", "good"), "rejected": chat("Q", "bad"), "messages": chat("Q", "good")},
        "Q",
    ),
    "TRL, implicit prompt": ({"chosen": chat("Q", "good"), "rejected": chat("Q", "bad")}, chat("Q")),
    "TRL, explicit prompt": (
        {"prompt": chat("Q"), "chosen": chat("Q", "good")[1:], "rejected": chat("Q", "bad")[1:]},
        chat("Q"),
    ),
    "Orca pairs": ({"system": "S", "question": "Q", "chosen": "good", "rejected": "bad"}, chat("Q", system="S")),
    "LLaMA-Factory": (
        {
            "conversations": sharegpt(("human", "Q")),
            "chosen": {"from": "gpt", "value": "good"},
            "rejected": {"from": "gpt", "value": "bad"},
        },
        chat("Q"),
    ),
}
LAYOUTS = {name: (row, prompt, None) for name, (row, prompt) in PAIRS.items()} | {
    "Alpaca": ({"instruction": "Add.", "input": "1, 2", "output": "3", "text": "Below is"}, "Add.\n\n1, 2", None),
    "Alpaca, with history": (
        {"instruction": "More?", "input": "", "output": "No", "system": "S", "history": [["Q", "A"]]},
        chat("Q", "A", "More?", system="S"),
        None,
    ),
    "Dolly": ({"instruction": "Who?", "context": "Text", "response": "She"}, "Who?\n\nText", None),
    "ShareGPT": (
        {"conversations": sharegpt(("system", "S"), ("human", "Q"), ("gpt", "A"), ("human", "More?"), ("gpt", "No"))},
        chat("Q", "A", "More?", system="S"),
        None,
    ),
    "OpenOrca": ({"system_prompt": "S", "question": "Q", "response": "A"}, chat("Q", system="S"), None),
    "UltraChat": ({"prompt": "Q", "prompt_id": "f0e3", "messages": chat("Q", "A")}, "Q", None),
    "UltraFeedback": ({"instruction": "Q", "completions": [{"response": "A"}], "correct_answers": ["None"]}, "Q", None),
    "KTO": ({"prompt": chat("Q"), "completion": chat("Q", "A")[1:], "label": False}, chat("Q"), None),
    "verl": (
        {"prompt": chat("Q"), "reward_model": {"style": "rule", "ground_truth": "007"}, "extra_info": {"answer": "x"}},
        chat("Q"),
        "007",
    ),
    "DAPO, processed": (
        {"prompt": "Q", "solution": "34", "source_prompt": chat("Solve Q"), "reward_model": {"ground_truth": "34"}},
        "Q",
        "34",
    ),
    "NuminaMath": (
        {"problem": "Q", "solution": r"First \boxed{1}, so $\boxed{\frac{1}{2}}$.", "messages": chat("Q", "A")},
        chat("Q"),
        r"\frac{1}{2}",
    ),
    "OpenR1": (
        {"problem": "Q", "solution": "Long", "answer": "4", "generations": ["A"], "messages": chat("Q", "A")},
        chat("Q"),
        "4",
    ),
    "MATH": ({"problem": "Q", "level": "Level 1", "solution": r"It is $\boxed 2$."}, "Q", "2"),
    "MetaMathQA": ({"query": "Q", "original_question": "P", "response": "So.\nThe answer is: 5"}, "Q", "5"),
    "OpenMathInstruct": ({"problem": "Q", "generated_solution": "A", "expected_answer": "5"}, "Q", "5"),
    "OlympiadBench": ({"question": "Q", "solution": ["Long"], "final_answer": ["$5$"]}, "Q", "$5$"),
    "AIME": ({"ID": "2024-I-1", "Problem": "Q", "Solution": "Long", "Answer": 204}, "Q", "204"),
    "Alpaca, with no input": ({"instruction": "Q", "input": "<no input>", "output": "A"}, "Q", None),
    "ChatGLM, from a CSV file": ({"query": "More?", "history": '[["Q", "A"]]'}, chat("Q", "A", "More?"), None),
    "Anthropic": ({"system": [{"type": "text", "text": "S"}], "messages": chat("Q")}, chat("Q", system="S"), None),
    "A system message": ({"system_message": "S", "prompt": "Q"}, chat("Q", system="S"), None),
    "Skywork-OR1": ({"prompt": chat("Q"), "reward_model": {"ground_truth": '["007"]'}}, chat("Q"), "007"),
    "R1-V": ({"problem": "Q", "solution": "<think>One, two and\nthree.</think> <answer> 3 </answer>"}, "Q", "3"),
    "BIG-Bench Hard": ({"input": "Q", "target": "(A)"}, "Q", "(A)"),
}


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_known_layout_needs_no_mapping_and_gives_no_warning(name, ending):
    row, prompt, answer = LAYOUTS[name]
    read = one(row, ending)
    assert ([(each.prompt, each.answer) for each in read.prompts], read.doubts) == ([(prompt, answer)], [])


@pytest.mark.parametrize("name", PAIRS)
def test_a_preference_set_gives_its_pair(name):
    source = one(PAIRS[name][0]).source
    examples = read_examples(wanted_rows(source, Counter()), source, LOSSES[loss_for(source)].trains_on, Counter())
    assert [(each.response, each.beats) for each in examples] == [("good", [1]), ("bad", [])]


@pytest.mark.parametrize(("good", "bad"), [(True, False), (1.0, 0.0), (1, -1)])
def test_of_a_kto_set_only_the_desirable_answers_are_imitated(good, bad):
    labels = {"good": good, "bad": bad}
    write_rows("a.jsonl", [{"prompt": "Q", "completion": text, "label": label} for text, label in labels.items()])
    source, dropped = pool("a.jsonl").source, Counter()
    assert [each.response for each in read_examples(wanted_rows(source, dropped), source, "responses", dropped)] == [
        "good"
    ]
    assert dropped == {"undesirable": 1}


ADD = {"name": "add", "parameters": {"type": "object"}}
CALL = {"name": "add", "arguments": {"a": 1}}


@pytest.mark.parametrize(
    "row",
    [
        {
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": "Q"}]},
                {"role": "assistant", "content": None, "tool_calls": [{"function": CALL | {"arguments": '{"a": 1}'}}]},
                {"role": "tool", "content": "1"},
                {"role": "assistant", "content": "It is 1"},
            ],
            "tools": [{"type": "function", "function": ADD}],
        },
        {
            "conversations": sharegpt(
                ("human", "Q"), ("function_call", json.dumps(CALL)), ("observation", "1"), ("gpt", "It is 1")
            ),
            "tools": json.dumps([ADD]),
        },
    ],
)
def test_tool_calls_and_definitions_come_in_the_form_that_templates_take(row):
    [prompt] = one(row).prompts
    called = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]}
    assert prompt.prompt == [*chat("Q"), called, {"role": "tool", "content": "1"}]
    assert prompt.tools == [{"type": "function", "function": ADD}]


@pytest.mark.parametrize(
    ("row", "role", "candidates"),
    [
        ({"question": "Q", "instruction": "P"}, "prompt", ["question", "instruction"]),
        ({"messages": chat("Q"), "problem": "P"}, "prompt", ["messages", "problem"]),
        ({"prompt": "Q", "gt_answer": "1", "ground_truth": "2"}, "answer", ["gt_answer", "ground_truth"]),
    ],
)
def test_two_readings_are_listed_and_naming_one_settles_it(row, role, candidates):
    with pytest.raises(InputError, match=f"line 1: .* '{candidates[0]}' or '{candidates[1]}'.* columns.{role}"):
        one(row)
    [prompt] = one(row, columns={role: candidates[1]}).prompts
    assert getattr(prompt, role) == row[candidates[1]]


def test_a_column_that_the_prompt_may_need_is_pointed_out_and_can_be_joined_to_it():
    row = {"context": "Text", "question": "Who?", "answers": {"text": ["She", "Her"]}}
    [doubt] = one(row).doubts
    assert "come from question, without context" in doubt
    read = one(row, columns={"prompt": ["context", "question"], "answer": "answers.text.0"})
    assert (read.prompts[0].prompt, read.prompts[0].answer, read.doubts) == ("Text\n\nWho?", "She", [])
    assert read.read_as == "prompt from context + question; answer from answers.text.0"


@pytest.mark.parametrize(
    ("more", "unread"),
    [
        ({"A": "1", "B": "2", "C": "3", "D": "4"}, "a and b and c and d"),
        ({"option_1": "x", "article": "Text"}, "article and option_1"),
        ({"history": [{"user": "Hi", "bot": "Ho"}]}, "history"),
        ({"img_path": "photos/a.JPG"}, "the files in img_path"),
        ({"prompt": "Q", "question": None, "messages": chat("Q", "A", system="S")}, "messages"),
        ({"audio": {"path": "a.wav"}}, "the files in audio"),
    ],
)
def test_choices_earlier_turns_and_files_that_are_not_read_are_pointed_out(more, unread):
    [doubt] = one({"question": "Q"} | more).doubts
    assert f"without {unread}." in doubt


@pytest.mark.parametrize("choices", [{"text": ["x", "y"], "label": ["A", "B"]}, {"A": "x", "B": "y"}])
def test_joined_choices_keep_their_labels(choices):
    [prompt] = one({"question": "Q", "choices": choices}, columns={"prompt": ["question", "choices"]}).prompts
    assert prompt.prompt == "Q\n\nA: x\nB: y"


def test_an_unknown_last_speaker_whose_answer_would_be_in_the_prompt_is_pointed_out():
    [doubt] = one({"messages": [*chat("Q"), {"role": "agent", "content": "A"}]}).doubts
    assert "end with a turn of ['agent']" in doubt


def test_a_conversation_is_not_joined_to_a_text():
    with pytest.raises(InputError, match="'messages' holds a conversation"):
        one({"context": "Text", "messages": chat("Q")}, columns={"prompt": ["context", "messages"]})


def test_conversations_that_ask_nothing_are_counted_but_an_unknown_speaker_is_an_error():
    turns = [[], sharegpt(("gpt", "Hello")), sharegpt(("human", "Q"), ("gpt", "A"))]
    write_rows("a.jsonl", [{"conversations": each} for each in turns])
    read, dropped = pool("a.jsonl"), Counter()
    assert [each.prompt_id for each in read.prompts] == ["s:2"]
    assert [index for index, _ in wanted_rows(read.source, dropped)] == [2]
    assert read.dropped == dropped == {"no_user_turn": 2}
    with pytest.raises(InputError, match="role 'user'"):
        one({"messages": [{"role": "customer", "content": "Q"}]})


@pytest.mark.parametrize("save", [json.dumps, lambda rows: "\n".join(map(json.dumps, rows))])
def test_a_row_may_be_a_bare_list_of_turns_as_in_open_reasoner_zero(save):
    with_truth = [*sharegpt(("human", "Q")), {"from": "assistant", "ground_truth": {"value": "007"}}]
    Path("a.json").write_text(save([with_truth, chat("P", "A")]))
    assert [(each.prompt, each.answer) for each in prompts("a.json")] == [(chat("Q"), "007"), (chat("P"), None)]


@pytest.mark.parametrize("text", [TRANSCRIPT, "<|im_start|>user\nQ<|im_end|>\n"])
def test_a_prompt_that_is_under_a_template_stays_text_and_is_pointed_out_until_a_format_is_chosen(text):
    source = one({"prompt": text}).source
    [unsure], [plain] = (read_pools(Data(sources=[source], format=format)) for format in ("auto", "plain"))
    assert (unsure.prompts[0].prompt, plain.doubts) == (text, [])
    assert "line 1 is already under a template" in unsure.doubts[0]


def test_an_image_mark_with_no_image_is_pointed_out():
    [doubt] = one({"prompt": "<image> What?", "picture": "a.png"}).doubts
    assert "line 1 marks an image, but has none" in doubt


def test_every_shape_gives_the_prompts_and_answers_of_the_plain_file(outside_data):
    expected = [(row["prompt"], str(row["answer"])) for row in read_rows(outside_data / "shapes/plain.jsonl")]
    found = {
        path.name: [(*(turn["content"] for turn in each.messages), each.answer) for each in prompts(path)]
        for path in Path(outside_data, "shapes").iterdir()
    }
    assert len(found) >= 9 and found == dict.fromkeys(found, expected)


@pytest.mark.parametrize(
    ("file", "rows", "read_as"),
    [
        ("gsm8k/train.jsonl", 7473, "prompt from question; answer from answer"),
        ("gsm8k/test.jsonl", 1319, "prompt from question; answer from answer"),
        ("svamp/train.jsonl", 700, "prompt from question; answer from answer"),
        ("svamp/test.jsonl", 200, "prompt from question; answer from answer"),
        ("math500/verl.parquet", 250, "prompt from prompt; answer from reward_model.ground_truth"),
        ("vision/questions.jsonl", 24, "prompt from question; answer from answer; images from image"),
    ],
)
def test_a_public_set_loads_whole(outside_data, file, rows, read_as):
    read = pool(outside_data / file)
    assert (len(read.prompts), read.answered, read.read_as, read.doubts) == (rows, rows, read_as, [])
    assert {(len(each.images), "####" in each.answer) for each in read.prompts} == {(int("vision" in file), False)}
