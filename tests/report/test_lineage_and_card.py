import json
from pathlib import Path

import yaml
from markdown_it import MarkdownIt

from ratchet import open_run
from ratchet.cli import show_inside
from ratchet.history.state import State
from ratchet.report import page
from ratchet.report.card import model_card
from ratchet.report.lineage import Lineage
from ratchet.report.overview import Overview
from ratchet.report.status import run_status
from ratchet.store.entries import Parent
from tests.report.stored import PROMPTS, passing, store_run


def second_is_ruined(iteration, number):
    return {"reward": 0.0} if iteration == 2 else passing(iteration, number)


def test_lineage_goes_round_a_rejected_iteration_to_the_rows_that_gave_examples(cli):
    store_run(held_out=second_is_ruined, sampled=lambda iteration, number, k: {"reward": float(number < 2 and k < 2)})
    lineage = json.loads(cli("lineage", "demo", "--json").out)
    steps = [
        (each["iteration"], each["trained_from"], each["sampled_by"], each["steps"]) for each in lineage["training"]
    ]
    assert steps == [(3, 1, [1], 2), (1, 0, [0], 2)]
    rows = [json.loads(line) for line in cli("lineage", "demo", "--rows").out.splitlines()]
    assert [row["prompt_id"] for row in rows] == [f"sums:{row}" for row in (0, 1, 2 * PROMPTS, 2 * PROMPTS + 1)]
    assert "Source sums: 4 of 100 rows gave examples" in cli("lineage", "demo").out
    assert "no training behind it" in cli("lineage", "demo", "--iteration", 0).out
    assert "It has: 0, 1, 2, 3" in cli("lineage", "demo", "--iteration", 9, code=2).err

    open_run("demo").export("rejected", iteration=2)
    card = Path("rejected/README.md").read_text()
    assert "not the run's best model**, which is iteration 3" in card and "The gate's verdict: rejected (" in card


def test_inherited_entries_are_followed_and_the_branch_is_named(capsys):
    journal = store_run(entropy=(1, 1))
    inherited = {entry.number for entry in journal.entries if getattr(entry, "iteration", 2) < 2}
    for entry in journal.entries:
        entry.number *= -1 if entry.number in inherited else 1
        if hasattr(entry, "inputs"):
            entry.inputs = [-number if number in inherited else number for number in entry.inputs]
    state = State().apply(journal.entries)
    store_run("trunk", held_out=None, entropy=())
    state.opened.parent = Parent(run="trunk", iteration=2, stage="blend")

    lineage = Lineage(state, 2)
    assert [step["inherited"] for step in lineage.summary()["training"]] == [False, True]
    assert len(lineage.source_rows(journal.folder)) == 2 * PROMPTS
    show_inside.lineage({"run": "demo", "sources": [], **lineage.summary()})
    status = run_status("demo", state, alive=False)
    report = page.render([Overview(status, state, journal.folder)])
    for text in (capsys.readouterr().out, model_card(status, state, 2), report):
        assert "branched from trunk at 2:blend" in text


def test_the_card_has_the_recipe_data_results_and_lineage_but_no_local_path_or_server():
    server = "generate.vllm.command=/opt/private/vllm"
    store_run(overrides=["train.learning_rate=3e-4", "train.lora=true", server], tested=passing)
    open_run("demo").export("out")
    card = Path("out/README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["base_model"] == "org/base"
    recipe = yaml.safe_load(card.split("```yaml")[1].removesuffix("```\n"))
    assert recipe["train"] == {"loss": "grpo", "lora": {}, "learning_rate": 3e-4}
    assert recipe["score"] == {"rewards": [{"kind": "math", "name": "math"}]}
    for row in ("| Test | Starting | 8 | 0.250 |", "| Test | This | 8 | 1.000 |", "| sums | sums.jsonl | 100 |"):
        assert row in card
    assert f"tensors: {'3' * 64}" in card and "| 3 | 2 | 2 | 96 | 2 | 333333333333 |" in card
    assert "private" not in card and "/home/me" not in card


def test_the_card_shows_markup_as_text_and_gives_the_conditional_template():
    name = "<img src=x> | [a](b) *c* _d_ `e` \x1b\n# f"
    template = "{prompt}\n```\n<b>{reward}</b>"
    overrides = ["select.method=conditional", "train.loss=sft", f"select.reward_template={template}"]
    store_run(overrides=overrides, source=name, entropy=(1,))
    open_run("demo").export("out")
    card = Path("out/README.md").read_text()
    html = MarkdownIt("commonmark").enable("table").render(card)
    assert r"<td>&lt;img src=x&gt; | [a](b) *c* _d_ `e` \x1b\n# f</td>" in html
    assert "{prompt}\n```\n&lt;b&gt;1.00&lt;/b&gt;\n</code>" in html
    assert "<img" not in html and "\x1b" not in card
