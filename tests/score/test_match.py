# ruff: noqa: RUF001
import json
import random

import pytest

from ratchet.score.words.match import MatchVerifier
from tests.support.data import sample

CAPITAL = "What is the capital of France?"


def score(response, answer="Paris", question=CAPITAL, **fields):
    return MatchVerifier().score_one(sample(response, prompt=question, answer=answer, **fields))


RIGHT = [
    "Paris",
    " paris.\n",
    "**Paris**",
    '"Paris"',
    "It's Paris!",
    "Well, Paris.",
    "The capital of France is Paris.",
    "The capital of France is the city of Paris.",
    "Paris is the capital of France.",
    "The capital of France is Paris, which lies on the Seine.",
    "The capital of France is Paris (on the Seine).",
    "The capital of France is Paris. It is known for the Eiffel Tower.",
    "The capital of France is Paris. It is a large city. Let me know if you need more!",
    "Paris. The city has been the seat of government for centuries.",
    "The capital of France is **Paris** on the river Seine.",
    "Sure! The capital of France is Paris.",
    "France is in Europe. Its largest cities are Paris and Lyon. So the capital is Paris.",
    "Lyon is large, but it is no capital.\n\nAnswer: Paris",
    "The answer is:\n\nParis",
    "### Final Answer\nParis",
    r"\boxed{\text{Paris}}",
    "<answer>Paris</answer>",
    "<think>Lyon or Paris? Not Lyon.</think>Paris",
    "Lyon. No wait, it is Paris.",
    "Not Lyon, but Paris.",
    "Although many would name Lyon, the capital of France is Paris.",
    "It is not Lyon. It is Paris.",
    "Paris, not Lyon.",
    "Paris is the capital and largest city of France.",
    "It is Paris, on the Seine.",
    "I think it is Paris.",
    "What is the capital of France? Paris.",
    "Die Hauptstadt von Frankreich ist Paris.",
    "C'est Paris.",
    "Paris, France",
    "Answer: Paris\nConfidence: high",
    "Paris, followed by Lyon",
    "Based on the latest data, Paris is the capital of France.",
    "The capital of France is Paris, the largest city in the country.",
]
NOT_PAID = [
    "",
    "Lyon",
    "Parisian",
    "Not Paris",
    "Nothing like Paris",
    "It is not Paris.",
    "It isn't the city of Paris.",
    "The capital of France is definitely not Paris.",
    "Paris is not the capital of France.",
    "I don't think it is Paris.",
    "Anything but Paris",
    "Although many would name Paris, the capital of France is Lyon.",
    "Ce n'est pas Paris.",
    "Non è Paris.",
    "Lyon or Paris",
    "Paris or Lyon",
    "**Paris** or Lyon",
    "**Paris**, Lyon, Nice",
    "It is Lyon or it is Paris.",
    "Paris (or Lyon)",
    "Paris (Lyon, Nice, Lille)",
    "Lyon (Paris)",
    "Lyon, Nice, Paris",
    "Lyon and Paris",
    "Lyon/Paris",
    "Paris - Lyon - Nice",
    "Some say Lyon, others Paris.",
    "Lyon Nice Lille Paris",
    "Paris Lyon",
    "Paris, Lyon",
    "Paris (Lyon)",
    "Paris, the Loire and the Alps",
    "Lyon, followed by Paris",
    "Lyon is followed by Paris.",
    "Paris as well as Lyon",
    "Paris, but it could be Lyon.",
    "Paris, in my view, or else Lyon",
    "Paris is in Texas.",
    "Paris is the capital of France after Lyon.",
    "Paris is a city in France, and Lyon is the capital.",
    "The former capital of France is Paris.",
    "Lyon is the capital of France. Paris is the capital of France.",
    "Paris. Paris is not the capital of France.",
    "Paris\nLyon Nice Lille Nantes",
    "Answer: Paris\nSecond: Lyon",
    "Answer: Lyon Answer: Paris",
    "Paris in France, Lyon in France",
    "Lyon in France\nParis in France",
    "The capital of France is unlikely to be Paris.",
    "Paris. Lyon is right.",
    "Lyon\nNice\nParis",
    "Paris\nNice\nLyon",
    "- Lyon\n- Paris",
    "1. Lyon\n2. Paris",
    "It is Lyon, it is Paris.",
    "The capital is Lyon. The capital is Paris.",
    "Answer: Lyon\nAnswer: Paris",
    "The answer is Lyon, the answer is Paris",
    "The answer is Lyon, Paris",
    r"\boxed{Lyon} \boxed{Paris}",
    r"\boxed{Lyon, Paris}",
    "Paris. Or maybe Lyon.",
    "Paris. It could also be Lyon.",
    "Maybe Paris",
    "Paris?",
    "Is it Paris?",
    "Paris, but I am not sure.",
    "Paris. No wait, it is Lyon.",
    "Paris. Actually, it is Lyon.",
    "Paris. Just kidding.",
    "The capital is Lyon, which is far from Paris.",
    "It is near Paris.",
    "<think>The answer is Paris.</think>",
    "<think>The answer is Paris.</think>Lyon",
    "<think>The answer is Paris.",
]


@pytest.mark.parametrize("response", RIGHT)
def test_a_right_answer_is_paid_however_it_is_phrased(response):
    assert score(response).value == 1
    assert score(response, "Lyon").value == score(response, "France").value == 0


@pytest.mark.parametrize("response", NOT_PAID)
def test_lists_denials_hedges_and_reasoning_are_not_paid(response):
    assert score(response).value == 0


@pytest.mark.parametrize(
    ("question", "answer", "right", "wrong"),
    [
        ("Who sang Help?", "The Beatles", "It was sung by Beatles", "The Beatles tribute band"),
        ("Who wrote Hamlet?", "Shakespeare", "William Shakespeare wrote Hamlet in 1600.", "Marlowe wrote Hamlet."),
        ("Who composed it?", "Bach", "It was Johann Sebastian Bach.", "Handel and Bach"),
        ("Who composed it?", "Beethoven", "Ludwig van Beethoven", "Perhaps Beethoven"),
        ("Which is the largest animal?", "whale", "The blue whale", "Hardly a whale"),
        ("Who wrote Emma?", "Jane Austen", "It was written by Jane Austen in 1815.", "Not by Jane Austen in 1815"),
        ("Which country?", "Guinea", "The country is Guinea.", "Guinea Bissau"),
        ("Which state lies west of Delaware?", "Virginia", "Virginia lies west of it.", "West Virginia"),
        ("What is the capital of Monaco?", "Monaco", "The capital of Monaco is Monaco.", "The capital of Monaco"),
        ("Which king?", "Charles", "It is Charles, I think.", "Charles I"),
        ("How many?", "5", "5 in total", "5 in 10"),
        ("Who founded it?", "Bank", "Bank, in 1700", "Bank of England"),
        ("What is the fee?", "$5", "It is 5.", "5%"),
        ("What is the fee?", "5%", "It is 5%.", "It is $5."),
        ("Fine.\nAnswer with one of: bad, good.", "good", "This is a good review.", "This is a good bad review."),
        ("Fine.\nAnswer with one of: bad, good.", "good", "Verdict: good, not bad", "It lacks a good tone."),
        ("Who won in 2000?", "George W. Bush", "The winner was George W. Bush.", "George H. W. Bush"),
        ("Which state?", "Virginia", "It is in Virginia.", "West Virginia"),
        ("Which play?", "Romeo and Juliet", "The play is Romeo and Juliet.", "Hamlet and Romeo and Juliet"),
        ("Which line?", "To be, or not to be", "to be or not to be", "To be"),
        ("Which river flows through Paris?", "Seine River", "It is the Seine River.", "The Loire River"),
        ("Which is larger, Paris or Lyon?", "Paris", "Paris is larger than Lyon.", "Lyon is larger than Paris."),
        ("Is it positive or negative?", "positive", "This review is positive.", "negative positive"),
        ("Is it toxic or safe?", "toxic", "Toxic.", "non-toxic"),
        ("How many planets are there?", "8", "There are eight planets.", "-8"),
        ("How many?", "1,000", "It is 1000.", "1.000.5"),
        ("How much?", "5", "5", "3.5"),
        ("Which language?", "C++", "It is C++.", "C"),
        ("Which vitamin?", "vitamin A", "Vitamin A. It helps the eyes.", "Vitamin"),
        ("Which country?", "U.S.A.", "the USA", "US"),
        ("Which values?", "x > 3", "It is x > 3.", "x < 3"),
        ("Which sum?", "p+q", "p + q", "p-q"),
        ("When was it signed?", "2020-01-10", "It was signed on 2020-01-10.", "2020-02-09"),
        ("When did it end?", "1945", "It ended in 1945.", "It ended before 1945."),
        ("Who is it named after?", "Pascal", "It is named after Pascal.", "Formerly Pascal"),
        (
            "Which is the largest planet?",
            "Jupiter",
            "Jupiter is the largest planet in our system.",
            "Mars after Jupiter",
        ),
        ("Which is the largest city in Spain?", "Madrid", "Madrid is the biggest city in Spain.", "Madrid is in Peru."),
        ("Where is the old tower?", "town", "The old tower is in town.", "Hightop is the old tower."),
        ("Which operator?", "->", "->", "<-"),
        ("Is it prime?", "yes", "Yes, it has no divisors.", "Yes and no"),
        ("Is it prime?", "No", "No. It is even.", "No, wait. Yes."),
        ("中国的首都是哪里？", "北京", "中国的首都是北京。", "不是北京。"),
        ("中国的首都是哪里？", "北京", "北京是中国的首都。", "上海、北京"),
        ("中国的首都是哪里？", "北京", "答案：北京", "上海还是北京"),
        ("日本の首都は？", "京都", "京都です。", "東京都です。"),
        ("日本の首都は？", "東京", "日本の首都は東京です。", "東京ではありません。"),
        ("한국의 수도는?", "서울", "한국의 수도는 서울입니다.", "부산 또는 서울"),
        ("Столица России?", "Москва", "Столица России — МОСКВА.", "Это не Москва."),
        ("भारत की राजधानी क्या है?", "दिल्ली", "भारत की राजधानी दिल्ली है।", "दिल्ला"),
        ("ما هي عاصمة مصر؟", "القاهرة", "عاصمة مصر هي القاهرة.", "ليست القاهرة"),
        ("Πρωτεύουσα;", "Αθήνας", "ΑΘΉΝΑΣ", "Σπάρτης"),
        ("En büyük şehir?", "İstanbul", "istanbul", "Ankara veya İstanbul"),
    ],
)
def test_names_numbers_and_other_scripts(question, answer, right, wrong):
    assert (score(right, answer, question).value, score(wrong, answer, question).value) == (1, 0)


@pytest.mark.parametrize(
    ("response", "paid"),
    [
        ("top_up", ["top_up"]),
        ("failed_top_up", ["failed_top_up"]),
        ("The intent is card payment.", ["card payment"]),
        ("card top_up", []),
        ("card to top_up", []),
        ("Not card, but top_up.", ["top_up"]),
        ("Card. The customer lost one.", ["card"]),
        ("The intent is card. There is no payment involved.", ["card"]),
        ("Card. Top_up.", []),
    ],
)
def test_of_the_classes_that_a_prompt_lists_one_at_most_is_paid(response, paid):
    classes = ["card", "card payment", "failed_top_up", "payment", "top_up"]
    question = f"Where is my payment?\n\nAnswer with one of: {', '.join(classes)}."
    assert [each for each in classes if score(response, each, question).value] == paid


def test_no_response_is_paid_for_two_answers():
    cities, draw = ["Paris", "Lyon", "Le Mans"], random.Random(0)
    joints = [
        " ",
        ", ",
        ". ",
        "\n",
        " is ",
        " in ",
        " by ",
        " (",
        ": ",
        " Answer: ",
        " the capital of France ",
        " not ",
    ]
    paid = []
    for _ in range(150):
        response = "".join(draw.choice(joints) + city for city in draw.sample(cities, 2)) + draw.choice(joints)
        paid.append(sum(score(response, city).value for city in cities))
    assert set(paid) == {0, 1}


def test_any_of_a_list_is_right():
    aliases = json.dumps(["Mark Twain", "Samuel Clemens"])
    responses = ["It was Samuel Clemens.", "Mark Twain", "Dickens", "Dickens or Mark Twain"]
    assert [score(each, aliases, "Who?").value for each in responses] == [1, 1, 0, 0]


def test_equal_answers_vote_together():
    assert {score(each).final_answer for each in ("Le Mans", "It is LE MANS.", "Answer: le mans")} == {"le mans"}


def test_a_cut_off_response_is_wrong_and_a_row_without_a_reference_is_unscored():
    assert score("Paris", finish_reason="length").value == 0
    assert score("Paris", None).unscored == "no_reference"


@pytest.mark.parametrize("piece", ["Paris ", "a, ", "**x** ", "is ", "北", "Answer: ", "(", "Lyon.\n"])
def test_a_response_that_repeats_itself_is_read(piece):
    assert score(piece * 5000 + " or not").value == 0
