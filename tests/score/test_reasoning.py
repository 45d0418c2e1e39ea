"""Marked reasoning is neither an answer nor a verdict."""

import pytest

from ratchet.engines.chat.replies import Reply
from ratchet.recipe.rewards import JudgeReward
from ratchet.score.judge.verdict import read_verdict

MARKS = [
    ("<think>", "</think>"),
    ("<seed:think>", "</seed:think>"),
    ("<reasoning>", "</reasoning>"),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
    ("<|channel>thought\n", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ("<|content_thinking|>", "<|end_message|><|message_model|><|content_text|>"),
    ("Here is my thought process:", "Here is my response:"),
]


def verdict(text, judged=""):
    return read_verdict(Reply(text), JudgeReward(kind="judge", model="org/judge"), [judged]).value


@pytest.mark.parametrize(("start", "end"), MARKS)
def test_a_score_in_a_judges_reasoning_is_no_verdict(start, end):
    draft = "Perhaps <score>1</score>."
    assert verdict(f"{start}{draft}{end}It is wrong. <score>0</score>") == 0
    assert verdict(f"{start}{draft}{end}I cannot say.") is None
    assert verdict(f"{draft}{end}I cannot say.") is None  # the template opened it
    assert verdict(f"{start}{draft}") is None
    assert verdict(f"<score>0</score>{start}{draft}{end}") == 0


def test_an_answer_cannot_hide_a_bad_verdict_by_getting_its_mark_quoted():
    assert verdict("It opens <think> and never answers. <score>0</score>", judged="<think>Hm") == 0
    assert verdict("<think>Perhaps <score>1</score>", judged="<think>Hm") is None
