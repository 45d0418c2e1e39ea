"""A run that began on files which are now read differently goes on with what it began with."""

import tarfile
from pathlib import Path

import pytest

from ratchet import InputError, open_run, rerun, run_recipe
from ratchet.history.state import State
from ratchet.recipe.sources import RULES
from ratchet.store.journal import Journal
from ratchet.store.location import open_store

GREETINGS = {"hello there", "why is the sky blue", "goodbye"}


@pytest.fixture(autouse=True)
def _stored(stand_in_recipe):
    """See store/stored/make_misread.py."""
    with tarfile.open(Path(__file__).parents[1] / "store/stored/misread.tar.xz") as archive:
        archive.extractall(filter="data")


def resume(iterations, *overrides):
    return run_recipe("demo.yaml", overrides=[f"iterations={iterations}", *overrides])


def rows(run, table="prompts", iteration=None):
    return run.table(table, iteration).select(["prompt_id", "prompt", "answer"]).to_pylist()


def drawn(run, source, iteration=None):
    return {row["prompt"] for row in rows(run, iteration=iteration) if row["prompt_id"].startswith(f"{source}:")}


def rules(name):
    opened = State().apply(Journal(open_store("runs") / name).entries).opened
    names = [source["name"] for source in opened.recipe["data"]["sources"]]
    return {name: opened.fingerprints[f"data.sources.{index}"].rules for index, name in enumerate(names)}


def test_each_resume_and_a_rerun_keep_the_rows_and_references_and_name_the_files(cli):
    for iterations in (2, 3):
        said = " ".join(cli("run", "demo.yaml", "--set", f"iterations={iterations}").err.split())
        noticed = {name for name in [*rules("demo"), "gate"] if f"of '{name}' that it began with" in said}
        assert noticed == {"greetings", "words", "mmlu", "new", "gate"} and "is read as a row" not in said
    whole = open_run("whole")
    for run in (open_run("demo"), rerun("demo", "2", name="branch"), rerun("branch", "3", name="twig")):
        assert rows(run) == rows(whole) and rows(run, "eval_scores") == rows(whole, "eval_scores")
    assert open_run("demo").table("samples")["response"] == whole.table("samples")["response"]
    assert drawn(whole, "greetings") == {"farewell"}
    assert rules("twig") == {"greetings": 1, "words": 1, "mmlu": 1, "train": RULES, "new": 1, "clean": RULES}


def test_a_new_file_is_read_by_todays_rules_unless_its_source_needs_the_earlier_ones(cli):
    for folder in ("new", "clean"):
        Path(folder, "b.csv").write_text("prompt,answer\nMode,6\nSum,12\n")
    assert "new/b.csv, line 3" in "".join(cli("run", "demo.yaml", "--set", "iterations=2").err.split("\n"))
    run = resume(4)
    assert (drawn(run, "new"), drawn(run, "clean")) == ({"Mean", "Mode"}, {"Median", "Mode", "Sum"})


def test_a_rerun_reads_other_data_or_other_columns_by_todays_rules():
    resume(2)
    Path("other.csv").write_text("prompt,answer\nMode,6\nTotal,13\n")
    overrides = ["data.sources.0.columns.prompt=text", "data.sources.2.path=other.csv", "data.prompts_per_iteration=40"]
    run = rerun("demo", "2", name="mended", overrides=overrides)
    assert (drawn(run, "greetings", 2), drawn(run, "mmlu", 2)) == (GREETINGS, {"Mode", "Total"})


def test_an_edit_is_still_refused_and_a_new_run_makes_no_guess():
    with pytest.raises(InputError, match=r"greetings\.csv, line 2 has no prompt column"):
        run_recipe("demo.yaml", name="fresh")
    Path("gate.csv").write_text("prompt,answer\nOther,1\nSum,12\n")
    with pytest.raises(InputError, match=r"evaluate\.sources\.0: .*gate\.csv"):
        resume(2)
