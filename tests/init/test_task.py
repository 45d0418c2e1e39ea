"""What `init` makes of rows that are laid out as well-known datasets are."""

from pathlib import Path

import pytest

from ratchet.blend.pool import read_pools
from ratchet.errors import InputError
from ratchet.init.asking import choose_instruction
from ratchet.init.draft import Draft
from ratchet.init.task import choose_task
from tests.support.data import write_rows
from tests.support.starting import KINDS, turns

COLOURS = ["red", "green", "blue", "grey"]
ESSAY = "It depends on many things, of which the weather and the season are only the first"
LAYOUTS = {
    "GSM8K": (lambda n: {"question": f"Q{n}", "answer": f"Add them all up, one by one.\n#### {n}"}, "math"),
    "MATH": (lambda n: {"problem": f"Q{n}", "solution": rf"So it is $\boxed{{\frac{{1}}{{{n + 2}}}}}$."}, "math"),
    "intervals": (lambda n: {"problem": f"Q{n}", "answer": f"[0, {n}]"}, "math"),
    "dates": (lambda n: {"question": f"Q{n}", "answer": f"2020-01-{n + 1:02}"}, "match"),
    "dates with slashes": (lambda n: {"question": f"Q{n}", "answer": f"1/{n + 1}/2020"}, "match"),
    "codes": (lambda n: {"question": f"Q{n}", "answer": [f"INV-{n}", f"C{n}H6"][n % 2]}, "match"),
    "addresses": (lambda n: {"question": f"Q{n}", "answer": f"{n + 1} Mill Road"}, "match"),
    "quantities": (lambda n: {"question": f"Q{n}", "answer": f"{n + 1} {['square metres', 'Hz'][n % 2]}"}, "math"),
    "functions": (lambda n: {"question": f"Q{n}", "answer": f"def f(x): return x + {n}"}, "responses"),
    "lambdas": (lambda n: {"question": f"Q{n}", "answer": f"lambda x: x * {n}"}, "responses"),
    "eigenvalues": (lambda n: {"question": f"Q{n}", "answer": rf"{n + 2}\lambda"}, "math"),
    "fractions": (lambda n: {"question": f"Q{n}", "answer": f"-1/{n + 2}"}, "math"),
    "MMLU": (lambda n: {"question": f"Q{n}", "subject": "art", "choices": COLOURS, "answer": n % 4}, "choice"),
    "ARC": (
        lambda n: {
            "question": f"Q{n}",
            "choices": {"text": COLOURS, "label": list("ABCD")},
            "answerKey": "ABCD"[n % 4],
        },
        "choice",
    ),
    "options in the prompt": (lambda n: {"prompt": f"Q{n} (a) red (b) green", "answer": "ab"[n % 2]}, "choice"),
    "SQuAD": (
        lambda n: {"context": f"Text {n}", "question": "When?", "answers": {"text": [f"{n}"], "answer_start": [5]}},
        "match",
    ),
    "TriviaQA": (lambda n: {"question": f"Q{n}", "answer": {"value": "Mars", "aliases": ["Ares"]}}, "match"),
    "BoolQ": (lambda n: {"question": f"Q{n}", "passage": "Text", "answer": bool(n % 2)}, "match"),
    "numbered classes": (lambda n: {"input": f"Review {n}", "label": n % 2}, "match"),
    "Chinese": (lambda n: {"question": f"问题{n}", "answer": chr(0x4E30 + n) + "京"}, "match"),
    "JSON as text": (lambda n: {"prompt": f"Q{n}", "answer": f'[{{"n": {n}}}]'}, "json"),
    "MBPP": (KINDS["code"], "code"),
    "HumanEval": (
        lambda n: {"prompt": f'def f():\n    """{n}"""\n', "entry_point": "f", "test": "def check(f):\n    assert f()"},
        "code",
    ),
    "a column called test": (lambda n: {"question": f"Q{n}", "answer": n, "test": "no"}, "math"),
    "Alpaca": (lambda n: {"instruction": f"Q{n}", "input": "", "output": "4"}, "responses"),
    "ShareGPT": (
        lambda n: {"conversations": turns(f"Q{n}", "A", roles=("human", "gpt"), keys=("from", "value"))},
        "responses",
    ),
    "a label that the output gives": (lambda n: {"instruction": f"Q{n}", "output": f"It is {n}.", "label": n}, "math"),
    "long answers": (lambda n: {"question": f"Q{n}", "answer": f"{ESSAY} {n}."}, "responses"),
    "HH": (lambda n: {side: f"\n\nHuman: Q{n}\n\nAssistant: {side}" for side in ("chosen", "rejected")}, "pairs"),
}


def looked_at(row, *overrides):
    write_rows("rows.jsonl", map(row, range(24)))
    draft = Draft("rows.jsonl", overrides)
    task = choose_task(draft)
    choose_instruction(draft, task, on_gpu=False)
    return draft, task


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_kind_of_task_is_found_and_explained(name):
    row, kind = LAYOUTS[name]
    draft, task = looked_at(row)
    assert task.kind == kind
    assert [each.kind for each in draft.recipe.score.rewards] == [kind] * task.is_sampled
    assert draft.recipe.generate.by == ("model" if task.is_sampled else "data")
    assert {"score.rewards", "generate.by"} & dict(draft.reasons).keys()


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        (LAYOUTS["SQuAD"][0], "Text 0\n\nWhen?\n\nAnswer in a few words."),
        (LAYOUTS["BoolQ"][0], "Text\n\nQ0\n\nAnswer with one of: false, true."),
        (KINDS["json"], 'Box 0 has a = 2.\n\nReply with JSON alone: an object with the keys "a".'),
        (lambda n: {"question": "Q", "answer": ["{x}", "y"][n % 2]}, "Q\n\nAnswer with one of: y, {x}."),
        (
            lambda n: {"question": "Q", "answer": ["Pos", "pos", "pos", "neg"][n % 4]},
            "Q\n\nAnswer with one of: neg, pos.",
        ),
        (lambda n: {"id": n, "Text": f"T{n}", "label": ["bad", "good"][n % 2]}, "T0\n\nAnswer with one of: bad, good."),
    ],
)
def test_the_model_sees_the_passage_and_what_form_to_answer_in(row, prompt):
    [pool] = read_pools(looked_at(row)[0].recipe.data)
    assert (pool.prompts[0].prompt, pool.doubts) == (prompt, [])


@pytest.mark.parametrize(
    ("row", "error", "settled"),
    [
        (lambda n: {"question": f"Q{n}", "answer": ["x", "y"]}, "add --reward match", "score.rewards=[{kind: json}]"),
        (lambda n: KINDS["conversations"](n) | {"label": "safe"}, "only describe them", "generate.by=data"),
        (lambda n: {"question": f"Q{n}", "truth": n}, "no references", "data.sources.0.columns.answer=truth"),
        (lambda n: {"Frage": f"Q{n}", "answer": n}, "no prompt column", "data.sources.0.columns.prompt=Frage"),
        (
            lambda n: {"title": "T", "text": f"Q{n}", "label": n},
            "no prompt column",
            "data.sources.0.columns.prompt=text",
        ),
    ],
)
def test_what_could_be_read_in_two_ways_is_left_to_the_user(row, error, settled):
    with pytest.raises(InputError, match=error):
        looked_at(row)
    assert len(looked_at(row, settled)[1].prompts) == 24


def test_a_sorted_file_is_judged_by_all_of_it(monkeypatch):
    monkeypatch.setattr("ratchet.init.task._LOOKED_AT", 6)
    assert looked_at(lambda n: {"question": f"Q{n}", "answer": n if n < 6 else "Mars" + "s" * n})[1].kind == "match"


def test_text_from_the_rows_stays_in_its_comment():
    draft = Draft("rows.jsonl", ["data.system=yes: 007\n#"])
    draft.choose({"seed": 1}, "such as 'x\u2028iterations: 9\n\x1b[2J'")
    Path("job.yaml").write_text(text := draft.text(Path.cwd(), []))
    assert text.splitlines()[1:] == [
        "seed: 1",
        "",
        "data:",
        "  sources: [{path: rows.jsonl}]",
        '  system: "yes: 007\\n#"',
    ]
