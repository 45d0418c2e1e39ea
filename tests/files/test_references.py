"""References that are codes for a choice or a class, and those that mean that there is none."""

import csv
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ratchet import InputError
from tests.support.data import read_rows, write_rows
from tests.support.sources import pool, prompts

Q, TEXTS = "1 + 2?", ["2", "5", "3", "7"]
LETTERED = f"{Q}\n\nA: 2\nB: 5\nC: 3\nD: 7"
LABELLED = {"text": TEXTS, "label": list("ABCD")}


def spread(*names):
    return dict(zip(names, TEXTS, strict=True))


def saved(rows, ending="jsonl", classes=None):
    if ending == "parquet":
        features = {name: {"names": names, "_type": "ClassLabel"} for name, names in (classes or {}).items()}
        about = {"huggingface": json.dumps({"info": {"features": features}})}
        pq.write_table(pa.Table.from_pylist(rows).replace_schema_metadata(about), "a.parquet")
    elif ending == "csv":
        with Path("a.csv").open("w", newline="") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    else:
        write_rows("a.jsonl", rows)
    return f"a.{ending}"


def answers(values, column="answer", more=None, **columns):
    rows = [{"question": Q, **(more or {}), column: value} for value in values]
    return [each.answer for each in prompts(saved(rows), columns=columns)]


LAYOUTS = {
    "MMLU": {"question": Q, "subject": "sums", "choices": [2, 5, 3, 7], "answer": 2},
    "MMLU-Pro": {"question": Q, "options": TEXTS, "answer": "C", "answer_index": 2},
    "MMLU, in columns": {"Question": Q, **spread(*"ABCD"), "Answer": "c"},
    "ARC": {"question": Q, "choices": LABELLED, "answerKey": "C"},
    "OpenBookQA": {"question_stem": Q, "choices": LABELLED, "answerKey": "C"},
    "HellaSwag": {"ctx_a": "1", "ctx": Q, "endings": TEXTS, "label": "2"},
    "SWAG": {"startphrase": Q, **spread("ending0", "ending1", "ending2", "ending3"), "label": 2},
    "WinoGrande": {"sentence": Q, **spread("option1", "option2", "option3", "option4"), "answer": "3"},
    "PIQA": {"goal": Q, **spread("sol1", "sol2", "sol3", "sol4"), "label": 2},
    "Social IQa": {"question": Q, **spread("answerA", "answerB", "answerC", "answerD"), "label": "3"},
    "AQuA": {"question": Q, "options": ["A)2", "B)5", "C)3", "D)7"], "correct": "C"},
    "Labels as keys": {"question": Q, "options": spread(*"ABCD"), "answer": "(C)"},
    "Labels in words": {"question": Q, "alternatives": TEXTS, "answer": "Option C"},
}


@pytest.mark.parametrize("ending", ["jsonl", "parquet", "csv"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_the_choices_join_the_prompt_and_the_reference_is_the_right_ones_letter(name, ending):
    read = pool(saved([LAYOUTS[name]], ending))
    assert [(each.prompt, each.answer) for each in read.prompts] == [(LETTERED, "C")]
    assert all("columns.answer_format" in doubt for doubt in read.doubts)


@pytest.mark.parametrize(
    "cell",
    ["['2' '5' '3'\n '7']", "[2 5 3 7]", f"{{'text': array({TEXTS}, dtype=object), 'label': array({[*'ABCD']})}}"],
)
def test_choices_that_pandas_wrote_into_a_csv_cell(cell):
    [prompt] = prompts(saved([{"question": Q, "choices": cell, "answer": 2.0}], "csv"))
    assert (prompt.prompt, prompt.answer) == (LETTERED, "C")


@pytest.mark.parametrize(
    ("values", "expected"),
    [([2, 0], "CA"), ([2, 4], "BD"), ([2, 7], "27"), ([2, -1, None, "", 0], ["C", None, None, None, "A"])],
)
def test_the_other_rows_settle_what_a_number_means(values, expected):
    assert answers(values, more={"options": TEXTS}) == list(expected)
    assert not any("answer_format" in doubt for doubt in pool("a.jsonl").doubts)


def test_a_number_that_the_rows_leave_open_is_refused_until_its_format_is_given():
    with pytest.raises(InputError, match=r"line 1: .*'2'.* columns\.answer_format to .*index_from_0.*index_from_1"):
        answers([2], more={"options": TEXTS})
    for given, expected in {"index_from_0": "C", "index_from_1": "B", "text": "2"}.items():
        assert answers([2], more={"options": TEXTS}, answer_format=given) == [expected]


def test_a_known_layouts_custom_is_named_where_it_decides():
    answers([2], more={"choices": TEXTS})
    assert ["as in MMLU" in doubt for doubt in pool("a.jsonl").doubts] == [True]


@pytest.mark.parametrize("values", [[0, 1, 0, 4], [0, 1, 1, 9], ["A", "B", "AC", "F"], [0, 0, 1, "two"]])
def test_a_code_that_names_no_choice_is_refused(values):
    with pytest.raises(InputError, match=r"line 4: the reference .* names none of its 4 choices"):
        answers(values, more={"choices": list("wxyz")})


@pytest.mark.parametrize(
    ("row", "columns", "prompt", "answer"),
    [
        ({"question": Q}, {"prompt": "question"}, Q, "3"),
        ({"question": Q}, {"prompt": ["question", "choices"], "answer": "answer"}, LETTERED, "C"),
        ({"question": Q}, {"choices": False}, Q, "2"),
        (
            {"text": Q, "picks": list("xyz")},
            {"prompt": "text", "choices": "picks", "answer_format": "index_from_1"},
            f"{Q}\n\nA: x\nB: y\nC: z",
            "B",
        ),
        ({"prompt": Q}, {}, Q, "3"),
        ({"prompt": Q, "answer": "C"}, {}, Q, "3"),
        ({"question": f"{Q} (A) 2 (B) 5 (C) 3 (D) 7"}, {}, None, "C"),
        ({"question": f"{Q} (A) 3 (B) 2 (C) 7 (D) 5"}, {}, None, "A"),
        ({"prompt": f"{Q}\n1. 2\n2. 5\n3. 3\n4. 7", "answer": 0}, {}, None, "1"),
        ({"prompt": f"{Q} **A** 2 **B** 5 **C** 3 **D** 7", "answer": "C"}, {}, None, "C"),
        ({"prompt": f"{Q} A. two B. five C. three D. seven", "answer": "C"}, {}, None, "C"),
        ({"question": Q, "choices": {"text": TEXTS, "label": list("1234")}, "answer": "2"}, {}, LETTERED, "B"),
    ],
)
def test_the_reference_is_a_label_only_if_the_prompt_shows_it(row, columns, prompt, answer):
    [read] = prompts(saved([{"choices": TEXTS, "answer": 2} | row]), columns=columns)
    assert (read.prompt, read.answer) == (prompt or row.get("prompt") or row["question"], answer)


@pytest.mark.parametrize(
    "row",
    [
        {"distractor1": "2", "distractor2": "5", "distractor3": "7", "correct_answer": "3", "support": ""},
        {"options": ["--fast", "--exact"], "answer": "three"},
        {"options": [], "answer": 3},
        {"a": 1, "b": 2, "answer": 3},
        {"options": ["3", "12", "40"], "answer": 40},
    ],
)
def test_a_reference_that_is_no_code_stays_as_it_is(row):
    [prompt] = prompts(saved([{"question": Q} | row]))
    assert (prompt.prompt, prompt.answer) == (Q, str(row.get("answer", 3)))


def test_a_question_may_hold_its_stem_and_its_choices_as_in_the_files_that_arc_was_published_in():
    choices = [{"text": text, "label": label} for label, text in spread(*"ABCD").items()]
    read = pool(saved([{"question": {"stem": Q, "choices": choices}, "answerKey": "C"}]))
    assert (read.prompts[0].prompt, read.prompts[0].answer, read.doubts) == (LETTERED, "C", [])


def test_a_code_may_be_a_list_of_one_as_in_agieval():
    assert answers([[2], [0]], "gold", {"choices": TEXTS}) == ["C", "A"]


def test_choices_that_cannot_be_told_apart_get_a_warning():
    read = pool(
        saved([{"question": Q, "choices": "2|5|3|7", "answer": 2}]), columns={"prompt": ["question", "choices"]}
    )
    assert ["is not a list" in doubt for doubt in read.doubts] == [True]


def test_a_list_that_the_reference_may_number_gets_a_warning_until_that_is_settled():
    source = saved([{"question": Q, "answers": TEXTS, "tags": ["sums", "easy"], "label": 2}])
    assert ["the entries of 'answers'" in doubt for doubt in pool(source).doubts] == [True]
    assert pool(source, columns={"choices": False}).doubts == []
    assert prompts(source, columns={"choices": "answers", "answer_format": "index_from_0"})[0].answer == "C"


def test_a_class_label_is_read_as_its_name_or_as_the_place_of_a_choice():
    rows = [{"question": Q, "label": label} for label in (1, -1)]
    assert [each.answer for each in prompts(saved(rows, "parquet", {"label": ["no", "yes"]}))] == ["yes", None]
    assert prompts("a.parquet", columns={"answer_format": "text"})[0].answer == "1"
    row = {"question": Q, **spread("opa", "opb", "opc", "opd"), "cop": 2}
    read = pool(saved([row], "parquet", {"cop": list("abcd")}))
    assert (read.prompts[0].prompt, read.prompts[0].answer, read.doubts) == (LETTERED, "C", [])
    assert answers([1], "label", {"label_text": "yes"}) == ["yes"]


@pytest.mark.parametrize("columns", ["{}", "{prompt: question}"])
def test_an_output_gives_the_same_prompts_and_references_again(cli, columns):
    source = saved([LAYOUTS["MMLU"], LAYOUTS["MMLU"] | {"answer": 0}])
    cli("blend", source, "-o", "once.jsonl", "--set", f"data.sources.0.columns={columns}")
    cli("blend", "once.jsonl", "-o", "twice.jsonl")
    once, twice = ([(row["prompt"], row["answer"]) for row in read_rows(f"{name}.jsonl")] for name in ("once", "twice"))
    assert once == twice and [answer for _, answer in once] in (["C", "A"], ["3", "2"])


def test_the_reply_that_only_spells_the_index_is_not_paid(cli, inline):
    source = saved([LAYOUTS["MMLU"] | {"response": response} for response in ("2", "C", "3")])
    cli("score", source, "-o", "out.jsonl", "--set", "score.rewards=[{kind: math}]")
    assert [row["reward"] for row in read_rows("out.jsonl")] == [0, 1, 1]


@pytest.mark.parametrize(
    ("column", "values", "expected"),
    [
        ("answer", ["N/A", "#N/A", " n/a ", "<NA>", "nan", [], [""], "4"], [None] * 7 + ["4"]),
        ("answer", ["4", "null", "?", "[]", "-"], ["4", None, None, None, None]),
        ("answer", ["undefined", "null", "[]", "-"], ["undefined", "null", "[]", "-"]),
        ("answer", [-1, 0, 1, "None", "NA"], ["-1", "0", "1", "None", "NA"]),
        ("answer", ["#VALUE!", "No answer provided", "missing", "4"], [None, None, None, "4"]),
        ("answer", ["missing", "present"], ["missing", "present"]),
        ("answer", [-1], ["-1"]),
        ("label", [-1, -1], [None, None]),
        ("label", ["0", "-1", "2", "1"], ["0", None, "2", "1"]),
        ("label", [-1, 1], ["-1", "1"]),
        ("label", [-1, 0, 12], ["-1", "0", "12"]),
    ],
)
def test_a_reference_that_means_none_is_none_and_a_real_one_survives(column, values, expected):
    assert answers(values, column) == expected
    assert None not in expected or any("columns.no_answer" in doubt for doubt in pool("a.jsonl").doubts)


def test_the_values_that_mean_none_can_be_given():
    assert answers(["N/A", "none", -100, -1], "label", no_answer=["None", -100]) == ["N/A", None, None, "-1"]
    assert answers(["N/A"], no_answer=[]) == ["N/A"]


@pytest.mark.parametrize("column", ["answers.text.0", "answers.text"])
def test_a_question_of_squad_that_cannot_be_answered_has_no_reference(column):
    rows = [{"question": Q, "answers": {"text": texts}} for texts in ([], ["3"])]
    rows.append({"question": Q, "answers": {"text": ["plausible"]}, "is_impossible": True})
    assert [each.answer for each in prompts(saved(rows), columns={"answer": column})] == [None, "3", None]
