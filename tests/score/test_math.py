import pyarrow.parquet as pq
import pytest

from ratchet.recipe.rewards import MathReward
from ratchet.score.math.reward import MathVerifier
from tests.support.data import read_rows, sample, write_rows

PROSE = "\n\n" + "Checking again, 3 times 400 gives it, and a 7th try with 12 more would not. " * 60


def verdict(answer, response, **fields):
    return MathVerifier(MathReward(kind="math")).score_one(sample(response, answer=answer, **fields))


@pytest.mark.parametrize(
    "response",
    [
        "1200",
        "**1200**",
        "#### 1,200.",
        "$1200",
        r"\boxed{1200.0}",
        r"So it is $\boxed{\$1,\!200}$.",
        "#### 1200" + PROSE,
        r"\boxed{1200}" + PROSE,
        "The answer is 1200." + PROSE,
        "**Final answer:** 1200 dollars, for all 3 of them",
        "The answer is 3 x 400 = 1200 apples in 2 boxes.",
        "She pays $400 for each of 3, so $1,200 in all.",
        "400 * 3 = 1200",
        "#### 1100\nNo, wait.\n#### 1200",
        r"\boxed{1100} is wrong. The correct answer is 1200.",
        r"#### 1100, or rather \boxed{1200}",
        "#### Step 1: add 5\nThat gives 1200.",
        "<answer>1200</answer> after 2 tries",
        "1200 cm",
        "1.2e3",
        "#### 2400/2",
        "#### Final Answer\n**1200**",
        "#### Conclusion\nShe has 1200 eggs.",
        "#### 2. **Total**\nThat makes 1200 eggs.",
        "The answer is:\n\\[\n1200\n\\]\nIt took 2 steps.",
        "Let me work out the answer:\n1. Multiply 3 by 400.\n2. That is $1200.",
        "A: Janet has 3 boxes. So she has 3 * 400 = 1200 eggs.",
        "Final answer: she has 1200 eggs." + PROSE,
        r"\boxed{1200}. The answer is correct because 400 x 3 gives it.",
        "The answer is 1100. Wait, I made a mistake: it should be 1200.",
        "<think>Maybe the answer is 1100.</think>\nShe makes 1200 dollars.",
        "The area is 1200 m^2.",
        "The total is **1200** apples for 3 people.",
        r"\boxed{1\,200}",
        "1.2 thousand",
        *(
            f"Answer: {form}"
            for form in ["€1200", "1200°C", "1200 km/h", "*1200*", "1200 ✅", "1200 (3 x 400)", "1200,"]
        ),
    ],
    ids=lambda text: text[:40],
)
def test_right_against_1200(response):
    assert verdict("1200", response).value == 1


@pytest.mark.parametrize(
    ("answer", "response"),
    [
        ("0", "None are left, so 0."),
        ("007", "7"),
        ("1.50", "#### 3/2"),
        ("1/2", "It is 0.5 of the cake."),
        ("1/3", "0.333333"),
        ("-4", "It falls to \N{MINUS SIGN}4 degrees."),
        ("3, 4 and 9", "The roots are 9, 3 and 4."),
        ("3, 5", r"$\boxed{3}$ and $\boxed{5}$"),
        (r"\frac{\sqrt{3}}{3}", r"We get $\frac{1}{\sqrt3}$ in the end."),
        ("2x+y=0", "#### y+2x=0"),
        ("2^-80", r"\boxed{\frac{1}{2^{80}}}"),
        (r"\pm 7", "#### ±7"),
        (r"\text{East}", "The answer is east."),
        ("B", "Answer: B"),
        ("50%", "About 50% of them."),
        ("Work.\n#### 18", "18"),
        ("18 dollars", "18"),
        ("The answer is 18.", "18"),
        (r"2\sqrt{3}", r"The side is 2\sqrt{3} long."),
        ("(1, 2)", "They meet at (1, 2) only."),
    ],
)
def test_equal(answer, response):
    assert verdict(answer, response).value == 1


@pytest.mark.parametrize("form", ["{}", "#### {}", "\\boxed{{{}}}", "The answer is ${}$."])
@pytest.mark.parametrize(
    "pair",
    [
        ("2x+y=0", "5x-y=0"),
        ("2^-80", "2^-81"),
        ("2^{-80}", "2^{-81}"),
        ("1, 2 and 9", "3, 4 and 9"),
        (r"\pm 7", "7"),
        ("1", "1/2"),
        ("7", "-7"),
        ("0.0000001", "0.0000002"),
        ("7", "6 or 7"),
        ("no", "on"),
    ],
)
def test_unequal(pair, form):
    for answer, given in (pair, pair[::-1]):
        assert verdict(answer, form.format(given)).value == 0
        assert verdict(answer, form.format(answer)).value == 1


@pytest.mark.parametrize(
    "response",
    [
        "",
        "I do not know.",
        "#### 1200\nNo.\n#### 1100",
        "12000",
        *["1000 + 200", "Answer: 1000 + 200", r"What is $3 \times 400$?", "(1000 + 200)", "2400 / 2", "1000 200"],
        *(f"The answer is {form}." for form in ["not 1200", "less than 1200", "negative 1200", "1200 million"]),
        *(unit * 20_000 for unit in ["\\boxed{", "Answer: ", "\\(", "1, "]),
        "(" * 400 + "1" + ")" * 400,
    ],
    ids=lambda text: text[:40],
)
def test_wrong_against_1200(response):
    assert verdict("1200", response).value == 0


def test_a_cut_off_answer_scores_zero_and_a_missing_reference_nothing():
    assert verdict("12", "#### 12", finish_reason="length").value == 0
    assert verdict(None, "#### 12").unscored == "no_reference"


@pytest.mark.slow
def test_agrees_with_the_published_gsm8k_grades(cli, outside_data):
    cli("score", outside_data / "gsm8k/graded.jsonl", "--reward", "math", "-o", "out.jsonl")
    rows = read_rows("out.jsonl")
    assert len(rows) == 1600
    assert [row["response"] for row in rows if row["reward"] != row["is_correct"]] == []


@pytest.mark.slow
def test_accepts_math500s_solutions(cli, outside_data):
    problems = pq.read_table(outside_data / "math500/verl.parquet").to_pylist()
    write_rows("in.jsonl", [row | {"response": row["extra_info"]["solution"]} for row in problems])
    cli("score", "in.jsonl", "--reward", "math", "-o", "out.jsonl")
    rows = read_rows("out.jsonl")
    assert len(rows) == 250
    assert [(row["reward_model"], row["response"][-200:]) for row in rows if row["reward"] != 1] == []
