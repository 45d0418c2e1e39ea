# ruff: noqa: RUF001
import pytest

from ratchet.score.words.choice import ChoiceVerifier
from tests.support.data import sample

BILE = "Which organ makes bile?\n\nA: The heart\nB: The liver\nC: The small intestine\nD: None of the above"


def score(response, answer="B", question=BILE, **fields):
    return ChoiceVerifier().score_one(sample(response, prompt=question, answer=answer, **fields))


RIGHT = [
    "B",
    "b",
    "(B)",
    "B.",
    "**B**",
    "B) The liver",
    "B. The liver",
    "B: liver",
    "**B. The liver**",
    "The liver",
    "liver (B)",
    "The liver makes bile.",
    "Bile is made by the liver.",
    "It is the liver.",
    "The liver makes bile, not the heart.",
    "Option B",
    "The answer is B.",
    "The correct answer is B: The liver.",
    "The answer is (B), because the heart only pumps blood.",
    "B. The liver makes bile, while the heart pumps blood.",
    "I would choose B.",
    "A large organ makes it. Answer: B",
    r"\boxed{B}",
    "The heart pumps blood, and the small intestine absorbs food. So the answer is the liver.",
    "A) The heart pumps blood.\nB) The liver makes bile.\nC) The small intestine absorbs.\n\nAnswer: B",
    "A) The heart: incorrect\nB) The liver: correct\nC) The small intestine: not correct",
    "In turn:\n\n- **A: The heart** pumps.\n- **B: The liver** makes it.\n\nAnswer: B",
    "A: The heart\nIt pumps blood.\n\nB: The liver\nIt makes bile.\n\nAnswer: B",
    "A. No wait, it is B.",
    "Not A. The answer is B.",
    "<think>A or C?</think>B",
    "答案是B。",
]
NOT_PAID = [
    "",
    "A or B",
    "B or A",
    "A, B, C, D",
    "B, C",
    "A B C D",
    "A\nB\nC\nD",
    "B\nA",
    "B/C",
    "Both A and B",
    "A) The heart\nB) The liver",
    "B) The liver\nC) The small intestine",
    "A) The heart: correct\nB) The liver: correct",
    "The heart or the liver",
    "The liver, the heart",
    "heart liver",
    "B or the heart",
    "B. Or maybe the heart.",
    "B: The heart",
    "A: The liver",
    "B. The heart",
    "Not B",
    "It is not the liver.",
    "The liver does not make bile.",
    "B is wrong.",
    "Maybe B",
    "B?",
    "B, but I am not sure.",
    "Answer: A\nAnswer: B",
    r"\boxed{A} \boxed{B}",
    "B. No wait, C.",
    "It needs vitamin B to work.",
    "<think>The answer is B.</think>",
    "<think>The answer is B.",
    BILE,
]


@pytest.mark.parametrize("response", RIGHT)
def test_an_option_is_chosen_by_its_letter_or_its_text(response):
    assert [score(response, answer).value for answer in ("A", "B", "C", "D", "the liver")] == [0, 1, 0, 0, 1]


@pytest.mark.parametrize("response", NOT_PAID)
def test_lists_denials_hedges_and_reasoning_are_not_paid(response):
    assert score(response).value == 0


@pytest.mark.parametrize(
    ("question", "answer", "right", "wrong"),
    [
        ("2 + 3?\nA: 2\nB: 5\nC: 3", "B", "2 + 3 = 5", "C: 5"),
        ("Which?\nA. x > 3\nB. x < 3", "B", "B. x < 3", "x > 3"),
        ("Which?\nA. 5%\nB. $5", "A", "A. 5%", "$5"),
        ("Is it?\nA. Yes\nB. No", "B", "No, it is even.", "I have no idea"),
        ("Gas?\nA. Oxygen\nB. Carbon dioxide", "B", "No, carbon dioxide.", "No carbon dioxide"),
        ("Kind?\nA. Metal\nB. Gas", "A", "A metal, with no gas in it.", "It is a non-metal."),
        ("Drink?\nA. wine\nB. red wine", "B", "Red wine.", "Wine."),
        ("Colour? (a) red (b) green (c) blue", "(b)", "green", "(a)"),
        ("Colour?\n1. red\n2. green\n3. blue", "2", "2. green", "1 or 2"),
        ("1. Ice floats.\n2. Lead floats.\n3. Wood floats.\nA. Only one\nB. Some of them", "B", "B", "A"),
        ("Which?\nA: x\nB: y\nC: A and B", "C", "C: A and B", "A"),
        ("Example:\nA. cat\nB. dog\n\nNow:\nA. dog\nB. cat", "B", "cat", "dog"),
        ("Which?\n" + "\n".join(f"{each}: item{each.lower()}" for each in "ABCDEFGHIJKL"), "L", "Answer: L", "K or L"),
        ("Say the second letter of the alphabet.", "B", "The answer is B.", "A"),
        ("首都是？\nA、上海\nB、北京", "B", "首都是北京。", "不是北京。"),
        ("首都是？\n甲、上海\n乙、北京", "乙", "答案是乙。", "甲或乙"),
        ("Столица?\nА) Киев\nБ) Минск\nВ) Москва", "В", "Ответ: В", "В этом случае Минск"),
    ],
)
def test_other_labels_and_scripts(question, answer, right, wrong):
    assert (score(right, answer, question).value, score(wrong, answer, question).value) == (1, 0)


def test_options_without_labels_come_from_the_row():
    row = {"choices": ["red", "green"]}
    assert [score(each, "green", "Grass?", row=row).value for each in ("It is green.", "red or green")] == [1, 0]


def test_what_cannot_be_graded_is_unscored_and_a_cut_off_response_is_wrong():
    assert score("B", "E").unscored.startswith("bad_reference")
    assert score("2", "2", "Which?\n1) 2\n2) 4").unscored.startswith("bad_reference")
    assert score("B", None).unscored == "no_reference"
    assert score("B", finish_reason="length").value == 0
