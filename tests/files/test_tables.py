"""Where a table starts and ends. No row may vanish."""

import csv
import json
import random
from contextlib import suppress
from pathlib import Path

import pytest

from ratchet import InputError
from ratchet.files import json_rows, limits
from ratchet.files.read import read_rows
from ratchet.recipe.sources import Source
from tests.support.data import write_rows
from tests.support.sources import prompts

GREETINGS = "text,category\nhello there,greeting\nwhy is the sky blue,question\ngoodbye,farewell\n"


def texts(name, content, **source):
    Path(name).write_text(content)
    return [each.prompt for each in prompts(name, **source)]


@pytest.mark.parametrize(
    "content",
    [
        GREETINGS,
        GREETINGS.replace(",", ";"),
        GREETINGS.replace(",", ", "),
        f"Greetings\n\n{GREETINGS}",
        "text\nhello there\nquestion\ngoodbye\n",
        "text\nhello there\n\nprompt\ngoodbye\n",
        ",text\n0,question\n1,hello there\n2,goodbye\n",
        "text,category\nhello there,\n,\nquestion,answer\ngoodbye,farewell\n",
        "text;category\nhello there;greeting\nquestion,answer,more;x\ngoodbye;farewell\n",
        'id;text\n1;"hello\nprompt,answer\nthere"\n2;why\n3;goodbye\n',
    ],
)
def test_a_cell_that_spells_a_columns_name_is_no_header(content):
    with pytest.raises(InputError, match=r"columns\.prompt"):
        texts("a.csv", content)
    assert len(texts("a.csv", content, columns={"prompt": "text"})) == 3


@pytest.mark.parametrize(
    "title",
    ["Sums", "Sums,,", "Question,,", "Sums\n\n", "Sums, by hand", "# Sums\n# More", "Sums\nExported:,2024-01-02,x\n"],
)
def test_a_title_above_the_header_is_passed_over_and_named(title, warnings):
    assert texts("a.csv", f"{title}\nid,prompt,answer\n1,Q,2\n") == ["Q"]
    assert [title.strip(",\n")[:4] in each for each in warnings] == [True]


def test_lines_as_wide_as_the_header_are_passed_over_only_once_its_column_is_named():
    content = '"",""\nExported,Monday\n\nprompt,answer\nQ,2\n'
    with pytest.raises(InputError, match="line 4 could be the header"):
        texts("a.csv", content)
    assert texts("a.csv", content, columns={"prompt": "prompt"}) == ["Q"]


def test_a_title_above_one_column_needs_an_empty_line_or_the_columns_name():
    assert texts("a.csv", "My sums\n\nprompt\nQ\n") == ["Q"]
    assert texts("a.csv", "My sums\nprompt\nQ\n", columns={"prompt": "prompt"}) == ["Q"]
    with pytest.raises(InputError, match="line 2 could be the header"):
        texts("a.csv", "My sums\nprompt\nQ\n")


@pytest.mark.parametrize(
    ("content", "count", "warning"),
    [
        ("prompt,answer\nProduct,35\nSum,12\n", 2, "line 3 is read as a row"),
        ("prompt,answer\nlist,object\nHow many?,4\n", 2, "line 2 is read as a row"),
        ("question\nwhy\nQuestion\nhow\n", 3, "line 3 is read as a row"),
        ("prompt\nOne\n```\nTwo\n```\n", 4, None),
        ("prompt,answer\nQ,1\nprompt,answer\nR,2\n", 2, "line 3 is the header again"),
    ],
)
def test_a_row_like_a_total_or_a_legend_is_kept_and_pointed_out(content, count, warning, warnings):
    assert len(texts("a.csv", content)) == count
    assert [warning in each for each in warnings] == [True] * bool(warning)


@pytest.mark.parametrize(
    "first",
    [
        "Question, answer, or remark: which is this?",
        "Answer, in one word: why?",
        "Question, and be brief: why?",
        "Input; then output",
        "Fix this:\tinput",
        "answer",
    ],
)
def test_a_text_file_whose_first_prompt_holds_a_columns_name_has_a_prompt_on_each_line(first):
    lines = [first, "Name a colour, any colour.", "question", "Last"]
    assert texts("a.txt", "\n".join(lines)) == lines


@pytest.mark.parametrize("content", ["question\nwhy\nhow\n", "text\tkind\nHello\ta\nBye\tb\n", "query, please\nQ, R\n"])
def test_a_text_file_that_may_or_may_not_have_a_header_is_refused_with_a_way_to_settle_it(content):
    with pytest.raises(InputError, match="could be a header or a prompt"):
        texts("a.txt", content)
    assert texts("a.txt", f"prompt\n{content}") == content.splitlines()
    column = content.split()[0].strip(",")
    assert len(texts("a.txt", content, columns={"prompt": column})) == content.count("\n") - 1


WORDS = ["question", "Prompt", "answer", "input", "text", "int", "Total", "Sum", "12", "-", "```", "sep=;", "Note:", ""]
NAMES = ["text", "user message", "kind", "id", "question", "prompt", "answer"]
JOINTS = [" ", ", ", ",", ";", "\t", "|", "\n", "\n\n", '"']


def random_table(rng):
    """A row that is empty, or that repeats a header of several columns, holds no data."""

    def cell():
        return rng.choice(JOINTS).join(rng.choices(WORDS, k=rng.choice([0, 1, 1, 1, 2, 3]))).strip()

    names = rng.sample(NAMES, rng.randint(1, 3))
    rows = [[cell() for _ in names] for _ in range(rng.randint(1, 5))]
    return names, [row for row in rows if any(row) and not (names[1:] and list(map(str.lower, row)) == names)]


def test_a_csv_file_of_any_cells_gives_all_of_its_rows_or_is_refused():
    rng, path, read = random.Random(0), Path("a.csv").absolute(), 0
    for _ in range(500):
        names, rows = random_table(rng)
        with path.open("w", newline="") as file:
            csv.writer(file, delimiter=rng.choice(",;\t|")).writerows([names, *rows])
        source = Source(path=str(path), columns={"prompt": rng.choice([names[0], None])})
        with suppress(InputError):
            assert [line.row for line in read_rows(source)] == [dict(zip(names, row, strict=True)) for row in rows]
            read += 1
    assert read > 400


ROWS = [{"question": "Q"}, {"question": "R"}]


def test_another_splits_rows_do_not_stand_in_for_an_empty_one():
    with pytest.raises(InputError, match="no rows under 'train'"):
        texts("a.json", json.dumps({"train": [], "test": ROWS}))


def test_rows_under_any_key_beside_an_instruction_are_pointed_out(warnings):
    assert texts("a.json", json.dumps({"instruction": "Add.", "sums": ROWS})) == ["Add."]
    assert ["without those under 'sums'" in each for each in warnings] == [True]


@pytest.mark.parametrize(("after", "split"), [('\n{"question": "Lost"}', "train"), ("", "test")])
def test_a_large_object_is_not_taken_for_all_of_the_file_nor_for_another_split(monkeypatch, after, split):
    monkeypatch.setattr(limits, "ROW_SIZE", 200)
    monkeypatch.setattr(json_rows, "_CHUNK", 100)
    with pytest.raises(InputError, match="over the limit"):
        texts("a.json", json.dumps({"data": ROWS * 20}) + after, split=split)


@pytest.mark.parametrize("name", ["requirements.jsonl", "license-exam.jsonl", "readme/a.jsonl", "state.json"])
def test_a_data_file_in_a_folder_is_read_whatever_its_name(name):
    for each in ("d/city.json", f"d/{name}"):
        Path(each).parent.mkdir(exist_ok=True)
        write_rows(each, ROWS)
    assert len(prompts("d")) == 4


@pytest.mark.parametrize(
    ("names", "left_out"),
    [("train-times.jsonl algebra.jsonl", "algebra.jsonl"), ("a.jsonl b.txt", "b.txt"), ("train.jsonl dev.jsonl", None)],
)
def test_a_file_that_a_folder_leaves_out_is_named_unless_it_is_of_another_split(names, left_out, warnings):
    Path("d").mkdir()
    for name in [*names.split(), "README.txt"]:
        write_rows(f"d/{name}", ROWS)
    assert len(prompts("d")) == 2
    assert [f"without {left_out}." in each for each in warnings] == [True] * bool(left_out)
