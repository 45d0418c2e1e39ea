import csv
import gzip
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ratchet import InputError
from ratchet.blend.pool import Pool
from ratchet.files import json_rows, limits
from ratchet.files.cells import Line, number
from ratchet.recipe.sources import Source
from tests.support.data import write_rows
from tests.support.sources import prompts

ROWS = [{"prompt": "Zoë, twice", "answer": "007"}, {"prompt": "Two\nlines", "answer": "1.50"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'prompt,answer\n"Zoë, twice",007\n"Two\nlines",1.50\n'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES.encode()),
        ("a.JSONL", ("\ufeff\n" + LINES + "\n").replace("\n", "\r\n").encode()),
        ("a.json", LINES.encode()),
        ("a.json", json.dumps(ROWS, indent=2).encode()),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)),
        ("a.csv", 'prompt,answer\n"Zoë, twice",007\n"Two\nlines",1.50'.encode()),
        ("a [1].csv", '\ufeffQuestion ;Answer;\r\nZoë, twice;007;\r\n;;\r\n"Two\nlines";1.50;\r\n'.encode()),
        ("a.csv", 'prompt, answer\n"Zoë, twice", "007"\n"Two\nlines", 1.50'.encode()),
        ("a.csv", 'answer, prompt\n007,   "Zoë, twice"\n1.50, "Two\nlines"'.encode()),
        ("a.csv", 'prompt,answer\n"Zoë, twice", "007"\n"Two\nlines", 1.50'.encode()),
        ("a.csv", 'prompt | answer | id\nZoë, twice | 007 | 1\n"Two\nlines"| 1.50 | 2'.encode()),
        ("a.csv", CSV.replace(",a", ",\ta").replace('",', '",\t').encode()),
        ("a.jsonl", "".join(f"\ufeff{line}\r" for line in LINES.splitlines()).encode()),
        ("a.jsonl", "".join(json.dumps(row, indent=2) for row in ROWS).encode()),
        ("a.json", json.dumps({"version": 2, "data": ROWS}).encode()),
        ("a.json", json.dumps({key: {"0": ROWS[0][key], "1": ROWS[1][key]} for key in ROWS[0]}).encode()),
        ("a.txt", LINES.encode()),
        ("a.csv", f"Question,,\n{CSV.replace('answer', 'answer,id')}Prompt,Answer,ID\n".encode()),
        ("a.csv", CSV.replace("007", '="007"').encode()),
        ("a.csv", f"Sums, with an answer each\nExported:,2024-01-02\n\n{CSV}".encode()),
        ("a.csv", f"```csv\n{CSV}prompt,answer\n```\n".replace("\n", "\r\n").encode()),
        ("a.csv", 'sep=|\nPROMPT|ANSWER\nZoë, twice|007\n"Two\nlines"|1.50'.encode()),
        ("a.txt", 'prompt\tanswer\nZoë, twice\t007\n"Two\nlines"\t1.50\n'.encode()),
        ("a.tsv", 'problem\tanswer\nZoë, twice\t007\n"Two\nlines"\t1.50\n'.encode()),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_prompts(name, content):
    Path(name).write_bytes(content)
    assert [{"prompt": each.prompt, "answer": each.answer} for each in prompts(name)] == ROWS


@pytest.mark.parametrize(("name", "text"), [("a.csv", 'prompt\nA, b\n"C; d"\n'), ("a.txt", "A, b \r\n\r\nC; d")])
def test_a_single_column_may_hold_any_separator(name, text):
    Path(name).write_text(text)
    assert [each.prompt for each in prompts(name)] == ["A, b", "C; d"]


@pytest.mark.parametrize("names", [["prompt"], ["prompt", "id"], ["id", "prompt", "answer"]])
def test_a_cell_of_an_ordinary_csv_file_keeps_the_spaces_that_it_starts_with(names):
    texts = ["    return x", " One", '  "Two", she said,\n  twice', "Plain"]
    rows = [dict.fromkeys(names, "1") | {"prompt": text} for text in texts]
    with Path("a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([names, *(row.values() for row in rows)])
    assert [each.row for each in prompts("a.csv")] == rows


@pytest.mark.parametrize(
    ("rows", "kept", "warning"),
    [
        ("text,int\nHow many?,4", 2, "seems to describe"),
        ("-,kg\nHow heavy?,4", 2, "seems to describe"),
        ("The question to ask,The right answer\nHow many?,4", 2, "seems to describe"),
        ("text,text\nlist,list", 2, None),
        ("A question: 1?,The answer is 1\nA question: 2?,The answer is 2", 2, None),
        ("What is the answer to this question?,string\nHow many?,4", 2, None),
    ],
)
def test_a_row_about_the_columns_is_pointed_out_and_kept(warnings, rows, kept, warning):
    Path("a.csv").write_text(f"question,answer\n{rows}")
    assert len(prompts("a.csv")) == kept
    assert ["line 2" in each and warning in each for each in warnings] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("task", "example", "prompt"),
    [
        ({}, {"target": "y"}, "Q"),
        ({"task_prefix": "Solve."}, {"target": "y"}, "Solve.\nQ"),
        ({"example_input_prefix": "\nIn: ", "example_output_prefix": "\nOut: "}, {"target": ["y"]}, "In: Q\nOut:"),
        ({}, {"target_scores": {"y": 1, "x": 0}}, "Q\n  choice: x\n  choice: y"),
        ({"append_choices_to_input": False}, {"target_scores": {"y": 1, "x": 0}}, "Q"),
    ],
)
def test_a_big_bench_task_gives_its_prefixes_and_choices_to_each_prompt(warnings, task, example, prompt):
    Path("task.json").write_text(json.dumps({"name": "sums", **task, "examples": [{"input": "Q", **example}]}))
    assert [(each.prompt, each.answer) for each in prompts("task.json")] == [(prompt, "y")]
    assert [each.prompt for each in prompts("task.json", columns={"prompt": "input"})] == ["Q"]
    assert not warnings


@pytest.mark.parametrize(
    ("whole", "row_size", "count", "warning"),
    [
        ({"system_prompt": "S", "data": ROWS * 9}, 10_000, 18, "has 'system_prompt' beside its rows"),
        ({"system_prompt": "S", "data": ROWS * 9}, 200, 18, "has 'system_prompt' beside its rows"),
        ({"data": ROWS * 9, "prefix": "S"}, 200, 18, "only its 'data' is read"),
        ({"instruction": "Add.", "examples": ROWS}, 10_000, 1, "one row, without those under 'examples'"),
    ],
)
def test_what_a_json_file_holds_beside_its_rows_is_pointed_out(warnings, monkeypatch, whole, row_size, count, warning):
    monkeypatch.setattr(limits, "ROW_SIZE", row_size)
    monkeypatch.setattr(json_rows, "_CHUNK", 100)
    Path("a.json").write_text(json.dumps(whole))
    assert len(prompts("a.json")) == count
    assert [warning in each for each in warnings] == [True]


@pytest.mark.parametrize("rows", ["Three\nwhole\nlines,2", "A, b,2\nC, d,3\nR,4,"])
def test_a_csv_row_that_does_not_fit_the_named_columns_is_pointed_out_once(warnings, rows):
    Path("a.csv").write_text(f"prompt,answer,\nQ,1\n{rows}\n")
    assert len(prompts("a.csv")) == 4
    assert ["a.csv, line 3 has" in each for each in warnings] == [True]


def test_a_decimal_comma_is_read_only_where_it_cannot_mark_thousands():
    assert [number(Line("", {"reward": text}), "reward", "") for text in ("0,125", "-1,5")] == [0.125, -1.5]
    with pytest.raises(InputError, match="not '1,250'"):
        number(Line("", {"reward": "1,250"}), "reward", "")


@pytest.mark.parametrize("size", [1, 7, 50])
def test_json_gives_the_same_rows_wherever_it_is_cut_into_chunks(size, monkeypatch):
    monkeypatch.setattr(json_rows, "_CHUNK", size)
    rows = [{"prompt": '😀 "\\' * count, "answer": "1", "more": [None, True, -1.5e-7]} for count in range(1, 9)]
    Path("a.json").write_text(json.dumps(rows, indent=1))
    write_rows("a.jsonl", rows)
    assert [each.row for each in prompts("a.json")] == [each.row for each in prompts("a.jsonl")] == rows


def write_two(name, second):
    rows = [{"prompt": "Q", "more": None}, {"prompt": "Q", "more": second}]
    if name.endswith("parquet"):
        pq.write_table(pa.Table.from_pylist(rows), name)
    else:
        texts = {"a.json": json.dumps(rows), "a.csv": f'prompt,more\nQ,\nQ,"{second}"'}
        Path(name).write_text(texts.get(name, "\n".join(map(json.dumps, rows))))


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet"])
def test_a_row_over_the_size_limit_is_refused(name, monkeypatch):
    monkeypatch.setattr(limits, "ROW_SIZE", 20_000)
    monkeypatch.setattr(json_rows, "_CHUNK", 100)
    write_two(name, "word\n" * 3000)
    assert len(prompts(name)) == 2
    write_two(name, "word\n" * 5000)
    with pytest.raises(InputError, match=rf"{name}, (line|row) .* over the limit"):
        prompts(name)


@pytest.mark.parametrize("depth", [limits.NESTING + 1, 100_000])
def test_a_row_that_is_nested_too_deeply_is_refused(depth):
    Path("a.jsonl").write_text(f'{{"prompt": "Q", "more": {"[" * 60}{"]" * 60}}}')
    assert prompts("a.jsonl")
    Path("a.jsonl").write_text(f'{{"prompt": "Q", "more": {"[" * depth}{"]" * depth}}}')
    with pytest.raises(InputError, match="line 1 is nested more than 64 levels"):
        prompts("a.jsonl")


def test_parquet_with_nested_columns():
    turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "An old reply"}]
    pq.write_table(pa.Table.from_pylist([{"chat": turns, "meta": {"gold": 0}}]), "a.parquet")
    [prompt] = prompts("a.parquet", columns={"prompt": "chat", "answer": "meta.gold"})
    assert (prompt.prompt, prompt.answer) == (turns[:1], "0")


@pytest.mark.parametrize("name", ["prompt", "answer"])
def test_a_binary_column_does_not_pass_for_text(name):
    pq.write_table(pa.table({"prompt": ["Q"], "answer": ["1"]} | {name: [b"Q"]}), "a.parquet")
    with pytest.raises(InputError, match=f"row 1: .*{name}.* bytes"):
        prompts("a.parquet")


def test_a_files_own_name_decides_its_split_before_its_folders():
    Path("data/train_test").mkdir(parents=True)
    for split in ("train", "test"):
        write_rows(f"data/train_test/{split}.jsonl", [{"prompt": split}])
    assert [each.prompt for split in ("train", "test") for each in prompts("data", split=split)] == ["train", "test"]


def test_a_csv_cell_may_hold_messages_and_a_float32_answer_keeps_its_digits():
    Path("a.csv").write_text('messages\n"[{""role"": ""user"", ""content"": ""Q""}]"')
    assert prompts("a.csv")[0].prompt == [{"role": "user", "content": "Q"}]
    pq.write_table(pa.table({"prompt": ["Q"], "answer": pa.array([0.1], pa.float32())}), "a.parquet")
    assert prompts("a.parquet")[0].answer == "0.1"


def test_reference_answers_of_mixed_types_load_unchanged():
    answers = [0, "007", "1.50", "1/2", "2024-01-02", 0.00001, "So 9.\n#### 9"]
    write_rows("a.jsonl", [{"prompt": "Q", "answer": answer} for answer in answers])
    assert [each.answer for each in prompts("a.jsonl")] == ["0", "007", "1.50", "1/2", "2024-01-02", "0.00001", "9"]


def test_a_column_that_is_null_for_ten_thousand_rows_loads():
    write_rows("a.jsonl", [{"prompt": "Q", "answer": None}] * 10_000 + [{"prompt": "Q", "answer": "007"}])
    assert [each.answer for each in prompts("a.jsonl")[-2:]] == [None, "007"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"prompt": "Q"}\n\n{"prompt": \n', "a.jsonl, line 3 is not valid JSON"),
        ("a.json", b'[\n{"prompt": "Q"},\n{oops}]', "a.json, line 3 is not valid JSON"),
        ("a.jsonl", b'{"prompt": "Q"}\n"text"\n', "line 2 is not a JSON object"),
        ("a.jsonl", b'{"prompt": "Q"}\n{"prompt": "\xe9"}\n', "line 2 is not UTF-8"),
        ("a.jsonl", LINES.encode("utf-16"), "line 1 is not UTF-8"),
        ("a.jsonl", b'{"prompt": "\\ud83d"}\n', "line 1 holds half of"),
        ("a.jsonl", b'{"prompt": "Q"}\n{"prompt": null}\n', "line 2: the prompt is empty"),
        ("a.jsonl", b'{"text": "Q"}\n', "line 1 has no prompt column.*Its columns: text.*columns.prompt"),
        ("a.jsonl", b'{"question": "Q", "problem": "P"}\n', "could be in 'question' or 'problem'"),
        ("a.jsonl", b'{"prompt": [{"role": "system", "content": "S"}]}\n', "role 'user'"),
        ("a.jsonl", b"\n", "has no rows"),
        ("a.csv", b"prompt,answer\n", "has no rows"),
        ("a.csv", b'prompt,answer\n"Two\nlines",1\nOne, two,3\n', "line 4 has 3 cells"),
        ("a.csv", b'prompt,answer\n"Open,1\nQ,2\n', "line 2 is not valid CSV"),
        ("a.csv", b"prompt,prompt\nA,B\n", "twice"),
        ("a.csv", b"One and one?,2\nTwo and two?,4\n", "no prompt column"),
        ("a.csv", b"prompt,answer\nQ,1\n\nChecked by hand\n", "line 4 stands alone"),
        ("a.json", json.dumps({"easy": ROWS, "hard": ROWS}).encode(), "rows under 'easy', 'hard'"),
        ("a.csv", b"prompt,answer\nQ,1\n,\nChecked by hand,\n", "line 4 stands alone"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.jsonl", gzip.compress(LINES.encode(), mtime=0), "holds gzip data"),
        ("a.csv", b"| prompt | answer |\n|---|:--|\n| Q | 1 |\n", "is a Markdown table"),
        ("a.csv", b"prompt,answer\nQ,1\n\nanswer,prompt\n2,R\n", "line 4 is the header again"),
        ("a.pkl", b"", "is a pickle"),
        ("a.doc", b"", "names no format"),
        ("a.parquet", b"not parquet", "Cannot read .*a.parquet"),
        ("a.xlsx", b"", "is a spreadsheet"),
    ],
)
def test_what_cannot_be_read_is_named_by_file_and_line(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        prompts(name)


def test_a_name_that_is_no_file_goes_through_datasets(tmp_path, monkeypatch):
    # `datasets` resolves a folder laid out like a hub repository as it does a hub name, and needs no network for it.
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    Path("org/sums").mkdir(parents=True)
    for split in ("train", "test"):
        pq.write_table(pa.Table.from_pylist([{"question": split, "answer": "007"}] * 3), f"org/sums/{split}.parquet")
    pool = Pool(Source(path="org/sums", split="test", limit=2), None)
    assert [(each.prompt, each.answer) for each in pool.prompts] == [("test", "007")] * 2
    with pytest.raises(InputError, match="Unknown split"):
        Pool(Source(path="org/sums", split="valid"), None)
