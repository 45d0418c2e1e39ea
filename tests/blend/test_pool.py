"""Which of a source's rows become prompts: filters, duplicates and the hold-out."""

from pathlib import Path

import pytest

from ratchet import InputError
from ratchet.blend.hold_out import hold_out
from ratchet.files.columns import identity
from tests.support.data import draw, read_rows, write_rows
from tests.support.sources import pool

LEVELS = [
    {"prompt": f"Q{level}", "response": "A", "reward": 1, "meta": {"level": level}} for level in (1, 2.0, "3", None)
]


def held(numbers, share=0.1, at_most=500):
    write_rows("a.jsonl", [{"prompt": f"Pick {number}"} for number in numbers])
    return [each.prompt for each in hold_out(pool("a.jsonl"), share, at_most).prompts]


@pytest.mark.parametrize("command", ["blend", "select --method best_of_n"])
def test_where_keeps_the_rows_with_these_values_and_counts_the_others(cli, command):
    write_rows("a.jsonl", LEVELS)
    shown = cli(*command.split(), "a.jsonl", "-o", "out.jsonl", "--set", "data.sources.0.where={meta.level: [2, 3]}")
    assert [row["prompt"] for row in read_rows("out.jsonl")] == ["Q2.0", "Q3"]
    assert "2 filtered" in shown.out + shown.err


def test_a_filtered_row_keeps_its_number_and_need_not_be_readable():
    write_rows("a.jsonl", [{"prompt": None, "ok": False}, {"prompt": "Q", "ok": True}])
    assert [each.prompt_id for each in pool("a.jsonl", where={"ok": "True"}).prompts] == ["s:1"]
    with pytest.raises(InputError, match=r"the column 'okay'.* prompt, ok"):
        pool("a.jsonl", where={"okay": True})
    with pytest.raises(InputError, match=r"No row of .* passes"):
        pool("a.jsonl", where={"ok": "yes"})


@pytest.mark.slow
def test_a_function_filters_rows_and_its_failure_names_the_row_and_its_own_line():
    write_rows("a.jsonl", LEVELS)
    Path("own.py").write_text("def easy(row):\n    return row['meta']['level'] < 2\n")
    easy = f"{Path('own.py').absolute()}:easy"
    assert [each.prompt for each in pool("a.jsonl", filter=easy, where={"meta.level": [1, 2]}).prompts] == ["Q1"]
    with pytest.raises(InputError, match=r"a\.jsonl, line 3: the filter failed with TypeError.*own\.py, line 2"):
        pool("a.jsonl", filter=easy)


def test_duplicates_go_only_on_request_and_across_sources(cli):
    write_rows("a.jsonl", [{"prompt": "Q  one"}, {"prompt": "Q one "}, {"prompt": "Q one", "system": "S"}])
    write_rows("b.jsonl", [{"question": "Q one"}, {"question": "q one"}])
    cli("blend", "a.jsonl", "b.jsonl", "-o", "all.jsonl")
    shown = cli("blend", "a.jsonl", "b.jsonl", "-o", "out.jsonl", "--set", "data.deduplicate=true")
    assert len(read_rows("all.jsonl")) == 5 and "2 duplicate" in shown.out + shown.err
    assert [row["prompt_id"] for row in read_rows("out.jsonl")] == ["a:0", "a:2", "b:1"]


def test_what_is_held_out_depends_on_neither_order_nor_repeats_and_little_on_new_rows():
    first = set(held(range(200)))
    assert len(first) == 20 and first == set(held([*reversed(range(200)), *range(50)]))
    assert len(first & set(held(range(210)))) >= 18
    assert set(held(range(200), at_most=5)) < first


def test_at_least_one_prompt_is_held_out_and_never_all():
    assert [len(held(range(3), share)) for share in (0.01, 0.99)] == [1, 2]
    assert held([7, 7]) == []


def test_the_hashes_that_choose_a_stored_runs_held_out_prompts_stay_the_same():
    call = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "function": {"name": "é", "arguments": {}}}],
    }
    turns = [{"role": "system", "content": "s"}, {"role": "user", "content": " "}, call, call | {"content": "a b"}]
    found = [draw('  Zoë "has"\n3 '), draw("ab \u2003cd\n" * 30000), draw(turns, tools=[{"b": 1, "a": 2}])]
    assert [identity(each).hex()[:8] for each in found] == ["adad290f", "66199b7e", "f0d2b6fa"]
    assert [identity(each, loosely=True).hex()[:8] for each in found] == ["2782888d", "51a34d2a", "d1f88996"]
