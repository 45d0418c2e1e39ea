"""Figures that were measured in different ways are never shown as one series."""

import json
from collections import Counter
from pathlib import Path

import pytest

from ratchet import open_run, rerun, run_recipe
from ratchet.store.entries import Fingerprint
from tests.report.reading import card, report
from tests.report.stored import passing, store_run
from tests.support.data import write_rows
from tests.support.stand_in import BEST_THIRD_OF_FIVE

SAMPLED = ["evaluate.temperature=0.7"]


def python_reward(digest, file="/home/me/r.py", imported="ccc"):
    known = {"score.rewards.0": Fingerprint(location=f"{file}:f", digest=digest)}
    known["score.rewards.0.imports.rules.py"] = Fingerprint(location="/home/me/rules.py", digest=imported)
    return {"overrides": [f"score.rewards=[{{kind: python, function: '{file}:f'}}]"], "fingerprints": known}


def overriding(*overrides):
    return {"overrides": overrides}


other_rows = {"held_out": lambda *at: passing(*at) | {"row": {"level": 2}}}
UNLIKE = {
    "evaluate.n 1 4": ({}, overriding("evaluate.n=4")),
    "evaluate.temperature 0.0 0.7": ({}, overriding(*SAMPLED)),
    "evaluate.max_new_tokens 512 64": ({}, overriding("generate.max_new_tokens=64")),
    "generate.top_p 1.0 0.5": (overriding(*SAMPLED), overriding(*SAMPLED, "generate.top_p=0.5")),
    "data.system - Be brief.": ({}, overriding("data.system=Be brief.")),
    "held-out prompts 8 prompts": ({}, {"prompt": "Name"}),
    "held-out prompts 8": ({}, {"held_out": lambda *at: passing(*at) | {"answer": "3"}}),
    "reward 1: weight 1.0 2.0": ({}, overriding("score.rewards.0.weight=2")),
    "reward 1: content": (python_reward("aaa"), python_reward("bbb")),
    "b reward 1: content": (python_reward("aaa"), python_reward("aaa", imported="ddd")),
    "held-out rows": (python_reward("aaa"), python_reward("aaa") | other_rows),
    "reward 1: rules 1 2": ({}, {"fingerprints": {"score.rewards.0": Fingerprint(location="", digest="", rules=2)}}),
}
ALIKE = {
    "another seed": (overriding(*SAMPLED), overriding(*SAMPLED, "seed=7")),
    "other sampling in training": ({}, overriding("generate.temperature=0.5", "generate.top_p=0.5", "generate.n=8")),
    "the same length, set elsewhere": ({}, overriding("generate.max_new_tokens=64", "evaluate.max_new_tokens=512")),
    "another reward in training": (
        {},
        overriding("score.rewards=[{kind: length, limit: 9}]", "evaluate.rewards=[{kind: math, name: exact}]"),
    ),
    "other columns, which the reward cannot read": ({}, other_rows),
    "the same prompts under another name": ({}, {"source": "copy"}),
    "the same function in another file": (python_reward("aaa"), python_reward("aaa", "/tmp/moved.py")),
}


def side_by_side(first, second):
    store_run("a", entropy=(), **first)
    store_run("b", entropy=(), **second)
    return report("a", "b")


@pytest.mark.parametrize("difference", UNLIKE)
def test_a_comparison_names_what_was_measured_differently(difference):
    notice = side_by_side(*UNLIKE[difference]).partition("The held-out rewards are not comparable")[2]
    assert difference in notice.partition("Selector, loss")[0]


@pytest.mark.parametrize("case", ALIKE)
def test_runs_that_are_measured_alike_get_no_notice(case):
    assert "rewards are not comparable" not in side_by_side(*ALIKE[case])


def test_other_test_prompts_make_only_the_test_rewards_incomparable():
    page = side_by_side({"tested": passing}, {"tested": passing, "first_test_row": 2000})
    assert "The test rewards are not comparable" in page and "held-out rewards are not comparable" not in page


def prompts(file, first, count):
    Path(file).parent.mkdir(exist_ok=True)
    write_rows(file, [{"prompt": f"Pick {first + number}", "answer": "2"} for number in range(count)])


def test_after_a_rerun_with_other_held_out_data_the_earlier_figures_are_marked(cli, stand_in_recipe):
    assert run_recipe(stand_in_recipe, overrides=BEST_THIRD_OF_FIVE).status()["outdated"] == []
    prompts("other.jsonl", 50, 5)
    overrides = ["evaluate.sources=[other.jsonl]", "evaluate.test=[valid.jsonl]", "iterations=6"]
    assert rerun("demo", "6", name="new", overrides=overrides).status()["outdated"] == [1, 2, 4, 5]

    table = cli("status", "new").out.split("\n\n")[1].splitlines()[2:]
    assert [row.split()[0] for row in table if "*" in row] == ["1", "2", "4", "5"]
    page = report("new")
    for text in (cli("status", "new").out, page):
        assert "* Measured in an earlier way" in text
    assert "* Measured" not in cli("status", "demo").out
    assert "measured in an earlier way" in card("new", 4) and "earlier way" not in card("new", 3)
    assert "gate never saw" not in page and "3 of the 3 test prompts" in page


def test_answers_to_other_prompts_are_not_shown_as_before_and_after(stand_in_recipe, monkeypatch):
    run_recipe(stand_in_recipe, overrides=BEST_THIRD_OF_FIVE)
    prompts("other.jsonl", 50, 5)
    monkeypatch.setattr("tests.support.stand_in.mixed", lambda *_: "ff")  # every answer is wrong, so the start is best
    overrides = ["evaluate.sources=[other.jsonl]", "select.min_reward=2"]
    assert rerun("demo", "5:select", name="new", overrides=overrides).status()["best"] == 0
    assert "Of 5 held-out prompts, iteration 3 " in report("new")


@pytest.mark.parametrize(
    ("change", "names"),
    [
        ("data.sources=[more.jsonl]", ["train", "more"]),
        ("data.sources.0.path=other/train.jsonl", ["train", "train"]),
        ("data.sources.0.name=renamed", ["train", "renamed"]),
    ],
)
@pytest.mark.slow
def test_lineage_lists_the_sources_that_inherited_iterations_drew_from(cli, stand_in_recipe, change, names):
    every_row = ["evaluate.gate='off'", "data.prompts_per_iteration=5", "select={}"]
    run_recipe(stand_in_recipe, overrides=[*every_row, "iterations=1"])
    prompts("more.jsonl", 50, 7)
    prompts("other/train.jsonl", 60, 7)
    rerun("demo", "2", name="child", overrides=[change, "iterations=2"])
    rerun("child", "3", name="grandchild", overrides=["iterations=3"])
    next(Path("runs/demo/iterations/0001/select/examples").iterdir()).unlink()
    cli("repair", "grandchild")  # the table is now in another run's folder than that of the run which drew its rows

    sources = json.loads(cli("lineage", "grandchild", "--iteration", 3, "--json").out)["sources"]
    assert [(each["name"], each["inherited"]) for each in sources] == [(names[1], False), (names[0], True)]
    rows = open_run("grandchild").source_rows(3).to_pylist()
    listed = {(each["name"], each["digest"]): each["rows_used"] for each in sources}
    assert Counter((row["source"], row["digest"]) for row in rows) == listed
    shown = cli("lineage", "grandchild", "--iteration", 3).out
    assert f"Source train, before the branch: 5 of 5 rows gave examples. From {Path('train.jsonl').resolve()}" in shown


def test_a_source_that_has_grown_since_the_branch_is_still_one_source(stand_in_recipe):
    prompts("inbox/first.jsonl", 50, 12)
    run_recipe(stand_in_recipe, overrides=["data.sources=[{path: inbox, growing: true}]", "select={}", "iterations=1"])
    prompts("inbox/second.jsonl", 70, 12)
    run = rerun("demo", "2", name="child", overrides=["evaluate.gate='off'", "iterations=2"])
    [source] = run.lineage(2)["sources"]
    assert (source["rows"], source["rows_used"]) == (24, len(run.source_rows(2)))
