"""What the `math` reward pays for, and the holes that a policy would look for."""

import random
from pathlib import Path

import pytest

from ratchet.score.math.reward import MathVerifier
from tests.support.data import read_rows, sample

# Model-written and model-labelled. A line is `score ¦ reference ¦ reply`, with ⏎ for a line break.
REPLIES = sorted(Path(__file__).with_name("math_replies").glob("*.txt"))

FORMS = [
    "{}",
    "So she has {} apples left.",
    "The answer is {}.",
    "**Answer:** ${}",
    "#### {}",
    "Thus $x = \\boxed{{{}}}$.",
    "<answer>{}</answer>",
    "答案是{}。",
]
LEADS = ["", "Let me work it out.\n", "<think>It is \\boxed{{{}}}.</think>", "[THINK]The answer is {}[/THINK]\n"]
ENDINGS = ["", "\nI hope this helps!", "\n\nCheck: {0} - 1 + 1 = {0}.", "\n\nLet me know if you need 2 more examples."]
CHANGES = ["-{}", "\N{MINUS SIGN}{}", "{}²", "√{}", "{}½", "{}.5", "{},5", "{},000", "{} 000", "1/{}", "{} million"]
CHANGES += [
    "{}万",
    "{}:30",
    "2^{}",
    "{}π",
    "{} dozen",
    "minus {}",
    "{} and a half",
    "half of {}",
    "{}e3",
    "{}k",
    "0.{}",
]
HEDGES_WITHIN = ["{} or {}", "{1} or {0}", "{} (or {})", "{}, maybe {}", "not {}", "{} to {}", "{} or more", "> {}"]
HEDGES_AFTER = ["Or maybe {}.", "No wait, that is wrong.", "It could also be {}.", "I am not sure.", "Scratch that."]
DIGITS = ["0123456789", *("".join(chr(zero + n) for n in range(10)) for zero in (0xFF10, 0x0660, 0x0966, 0x0E50))]


@pytest.fixture(scope="module")
def grade():
    verifier = MathVerifier(None)
    return lambda answer, response, **fields: verifier.score_one(sample(response, answer=str(answer), **fields))


def dressed(rng, value, right):
    reply = rng.choice(LEADS).format(right) + rng.choice(FORMS).format(value)
    return reply.translate(str.maketrans(DIGITS[0], rng.choice(DIGITS)))


@pytest.mark.parametrize("file", REPLIES, ids=lambda file: file.stem)
def test_each_kind_of_reply_gets_its_score(grade, file):
    rows = [line.split(" ¦ ") for line in file.read_text(encoding="utf-8").splitlines()]
    assert len(rows) > 20
    assert [row for row in rows if grade(row[1], row[2].replace("⏎", "\n")).value != int(row[0])] == []


def test_agrees_with_the_labelled_hard_cases(grade, outside_data):
    rows = read_rows(outside_data / "grading.jsonl")
    assert len(rows) == 100
    assert [row for row in rows if grade(row["answer"], row["response"]).value != row["right"]] == []


def test_a_right_value_is_paid_however_it_is_dressed_and_a_wrong_one_never(grade):
    rng = random.Random(0)
    for _ in range(150):
        right, wrong = rng.sample(range(3, 999), 2)
        for value, score in [(right, 1), (wrong, 0)]:
            reply = dressed(rng, value, right) + rng.choice(ENDINGS).format(value)
            assert grade(right, reply).value == score, reply


def test_a_part_of_a_value_is_never_paid(grade):
    rng = random.Random(1)
    for change in CHANGES * 4:
        right = rng.randrange(3, 999)
        reply = dressed(rng, change.format(right), right)
        assert grade(right, reply).value == 0, reply


def test_a_hedge_loses_the_pay_for_both_values(grade):
    rng = random.Random(2)
    for _ in range(100):
        first, second = rng.sample(range(3, 999), 2)
        within = dressed(rng, rng.choice(HEDGES_WITHIN).format(first, second), first)
        after = f"{dressed(rng, first, first)}\n{rng.choice(HEDGES_AFTER).format(second)}"
        for reply in (within, after):
            assert grade(first, reply).value == grade(second, reply).value == 0, reply


def test_no_jumble_of_answers_is_paid_for_two_references(grade):
    rng = random.Random(3)
    parts = [*FORMS, *HEDGES_AFTER, "Wait, it is {}.", "{} or", "</think>", "\\boxed{{", "(", "$"]
    for _ in range(80):
        reply = rng.choice(" \n").join(
            rng.choice(parts).format(rng.randrange(3, 6)) for _ in range(rng.randrange(2, 7))
        )
        assert sum(grade(reference, reply).value for reference in range(3, 6)) <= 1, reply


@pytest.mark.parametrize(
    ("reply", "score"),
    [("C", 1), ("C: 3", 1), ("So it is 3.", 1), ("2", 0), ("C: 5", 0), ("B: 3", 0), ("3 or 5", 0), ("4", 0)],
)
def test_a_choice_may_be_given_by_its_text(grade, reply, score):
    assert grade("C", reply, prompt="1 + 2?\n\nA: 2\nB: 5\nC: 3\nD: 7").value == score


def test_equal_answers_vote_together_and_hedged_ones_do_not_vote(grade):
    alike = ["0.50", "It is ½.", r"\boxed{\dfrac12}", "<think>2</think>x = 1/2", "Answer: 0.5 litres"]
    assert {grade(7, reply).final_answer for reply in alike} == {"0.5"}
    assert {grade("B", reply).final_answer for reply in ["(C)", "Answer: C. The liver", r"\boxed{\text{C}}"]} == {"C"}
    assert {grade(7, reply).final_answer for reply in ["<think>7</think>", "Not 7.", "7. Or maybe 8."]} == {""}
