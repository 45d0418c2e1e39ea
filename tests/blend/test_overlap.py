"""Near-copies of held-out prompts are found, and prompts that only share a template or an instruction are not."""

import json
import random
from pathlib import Path

import pytest

from ratchet.blend import overlap
from ratchet.blend.overlap import Overlap
from ratchet.files.spool import Spool
from ratchet.records import Image, Prompt

STORY = (
    "A lighthouse keeper climbs 112 steps every evening to polish the great lamp, and on stormy nights she makes the "
    "journey 3 times because the shutters rattle loose. How many steps does she climb on a stormy night?"
)
CHINESE = (
    "灯塔看守人每天傍晚都要爬一百二十级台阶去擦亮大灯。遇到暴风雨的夜晚她还得上去检查松动的窗板。"
    "请问她总共要爬多少级台阶才能完成全部工作。"
)
INSTRUCTION = "Read the problem below with care, think it through step by step, and end your reply with the result.\n"


def prose(count, seed=0):
    draw = random.Random(seed)
    return [" ".join("".join(draw.choices("abcdefghijklmnop", k=5)) for _ in range(8)) for _ in range(count)]


def search(**uses):
    def spool(use, prompts):
        fields = (each if isinstance(each, dict) else {"prompt": each} for each in prompts)
        return Spool(Prompt(prompt_id=f"{use}:{index}", source=use, **each) for index, each in enumerate(fields))

    return Overlap({use: [spool(use, prompts)] for use, prompts in uses.items()})


def pairs(**uses):
    return [(pair.prompt.prompt_id, pair.other.prompt_id, pair.kind) for pair in search(**uses).pairs()]


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + turns


@pytest.mark.parametrize(
    ("held_out", "trained", "kind"),
    [
        ("What's 2 + 3?", "whats 2+3", "same"),
        ("Is 1,200 even?", "**Is 1200 even**", "same"),
        ("Count [1, 2, 3].", "COUNT [1 2 3]", "same"),
        ("Wie groß ist \u201eRom\u201c?", "WIE GROSS IST ROM", "same"),
        ("12加3等于几?", "\uff11\uff12 加 \uff13 等于几\uff1f", "same"),
        (STORY, chat(STORY.lower(), system="Be brief."), "same"),
        (STORY, INSTRUCTION + STORY, "contained"),
        (STORY, f"Q: What is 4 + 4?\nA: 8\nQ: {STORY}\nA:", "contained"),
        (STORY, STORY.replace("polish", "clean"), "span"),
        (STORY, STORY.replace("How many steps does she climb on", "Give her total for"), "span"),
        (CHINESE, CHINESE.replace("擦亮", "清洁"), "span"),
    ],
)
def test_a_near_copy_is_found(held_out, trained, kind):
    assert pairs(gate=[held_out, *prose(5)], train=[*prose(5, 1), trained]) == [("gate:0", "train:5", kind)]


@pytest.mark.parametrize(
    ("held_out", "trained"),
    [
        (STORY, STORY.replace("112", "113")),
        (STORY, STORY.replace("112", "11.2")),
        (STORY.replace("3 times", "three times"), STORY.replace("3 times", "four times")),
        (CHINESE, CHINESE.replace("二十", "三十")),
        *(("What is 46 - 8?", f"What is {other}?") for other in ("46 + 8", "46 * 8", "4 - 68", "-46 - 8", "468")),
        ("Simplify x - y.", "Simplify x / y."),
        ("What is (2 + 3) * 4?", "What is 2 + 3 * 4?"),
        (INSTRUCTION + "2 + 3", INSTRUCTION + "2 + 3 + 4"),
        (INSTRUCTION + "Spell: cat", INSTRUCTION + "Spell: catalog"),
        (chat(STORY, "336", "Name a red fruit."), chat(STORY, "336", "Who wrote Emma?")),
        (chat("Is Oslo in Peru?", "No.", "Are you sure?"), chat("Do fish sing?", "No.", "Are you sure?")),
        (chat("Name a red fruit.", system=STORY), chat("Who wrote Emma?", system=STORY)),
    ],
)
def test_another_task_is_not(held_out, trained):
    others = [INSTRUCTION + text for text in prose(5)]
    assert not pairs(gate=[held_out, *prose(2, 1)], train=[*others, trained])


def test_the_shipped_templates_raise_no_alarm():
    files = {"train": "train", "gate": "valid", "test": "test"}
    folder = Path(__file__).parents[2] / "recipes/data"
    lines = {use: (folder / f"arithmetic-{name}.jsonl").read_text().splitlines() for use, name in files.items()}
    assert not pairs(**{use: [json.loads(line)["prompt"] for line in each] for use, each in lines.items()})


@pytest.mark.parametrize(("gate", "train"), [(1, 20), (20, 1), (2, 1)])
def test_a_shared_prefix_is_no_overlap_and_hides_none(gate, train):
    held_out, trained = ([STORY + text for text in prose(count, seed)] for seed, count in enumerate([gate, train]))
    assert not pairs(gate=held_out, train=trained)
    copy = CHINESE.replace("擦亮", "清洁")
    found = pairs(gate=[*held_out, STORY + CHINESE], train=[*trained, f"Try 7 or 9 ways. {copy}"])
    assert found == [(f"gate:{gate}", f"train:{train}", "span")]


def test_a_task_that_is_written_in_punctuation_raises_no_alarm():
    draw = random.Random(0)
    codes = [f"Decode this message from Morse code: {''.join(draw.choices('.- ', k=30))}" for _ in range(30)]
    assert not pairs(gate=codes[:10], train=codes[10:])


def test_the_same_words_about_another_image_are_another_task():
    cat, dog = ({"prompt": STORY, "images": [Image(name, bytes)]} for name in ("cat", "dog"))
    assert pairs(gate=[cat], train=[dog, cat | {"prompt": STORY.upper()}]) == [("gate:0", "train:1", "same")]


@pytest.mark.parametrize("batch", [1, 500, 2**17])
def test_every_copy_is_listed_whatever_the_batches(monkeypatch, batch):
    monkeypatch.setattr(overlap, "_BATCH_BYTES", batch)
    train = [each for text in prose(20) for each in (text, STORY.replace("polish", "clean"))]
    found = search(gate=[STORY, "?"], train=train)
    assert [pair.other.prompt_id for pair in found.pairs()] == [f"train:{index}" for index in range(1, 40, 2)]
    assert found.counts() == {("gate", "gate", "train"): 1}


def test_a_prompt_that_is_trained_on_under_many_instructions_is_found():
    assert search(gate=[STORY], train=[f"{text}: {STORY}" for text in prose(20)]).counts()


def test_each_use_is_compared_with_the_others_and_not_with_itself():
    found = pairs(test=[STORY], gate=[STORY, CHINESE, CHINESE], train=[STORY.upper(), *prose(1) * 2])
    assert [each[:2] for each in found] == [("test:0", "gate:0"), ("test:0", "train:0"), ("gate:0", "train:0")]
