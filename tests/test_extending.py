"""Losses and selectors from a user's own file, starting from the examples of docs/extending.md."""

import os
import re
import shlex
from pathlib import Path
from typing import get_args

import pytest

import ratchet
from ratchet import InputError, RatchetError, run_recipe
from ratchet.recipe.select import MethodName
from ratchet.recipe.train import LossName
from ratchet.select.stage import SELECTORS
from ratchet.store.journal import Journal
from ratchet.train.losses import LOSSES
from tests.support.data import read_rows, write_rows
from tests.support.extending import OVERRIDES, PAGE, append, write_files
from tests.support.runs import weights

SETS = [f"--set={each}" for each in OVERRIDES]


@pytest.fixture(autouse=True)
def _files(_own_folder):
    write_files()


def advice(refusal):
    """The words of the rerun command in it, after `ratchet`."""
    return shlex.split(re.search(r"ratchet (rerun .*)", refusal)[1])


def test_every_name_that_a_recipe_takes_has_a_class():
    assert ({*LOSSES}, {*SELECTORS}) == ({*get_args(LossName)}, {*get_args(MethodName)})


def test_load_recipe_refuses_built_ins_that_do_not_fit_and_imports_no_class(recipe):
    with pytest.raises(InputError, match="rloo needs the loss grpo or dr_grpo or gspo or cispo"):
        ratchet.load_recipe(recipe, ["select.method=rloo"])
    with pytest.raises(InputError, match=r"Did you mean 'gspo'.*file\.py:Class"):
        ratchet.load_recipe(recipe, ["train.loss=gspoo"])
    Path("sft").mkdir()  # a folder does not make a name a path
    append("losses.py", "raise SystemExit")
    assert ratchet.load_recipe(recipe, ["train.loss=sft"]).train.loss == "sft"
    assert ratchet.load_recipe(recipe, OVERRIDES).train.loss == f"{Path.cwd()}/losses.py:SoftClip"


def test_the_pages_commands_work(cli, inline, tiny_model):
    rows = [{"prompt": "Pick", "response": text, "reward": reward} for text, reward in {"1": 0, "2": 1, "3": 4}.items()]
    write_rows("scored.jsonl", rows)
    for command in re.findall(r"^ratchet (.*)", PAGE, re.MULTILINE):
        shown = cli(*(tiny_model if word == "MODEL" else word for word in shlex.split(command)))
        assert "ignored" not in shown.err
    assert [(row["response"], row["advantage"]) for row in read_rows("kept.jsonl")] == [("1", -1), ("3", 3)]
    assert "mean loss of 25.0000" in shown.out + shown.err  # IPO at the reference: (1 / 2β)²
    assert Path("tuned/model.safetensors").exists()


@pytest.mark.slow
def test_a_loop_learns_with_them_in_workers_and_keeps_the_code_that_it_began_with(recipe, prefect, monkeypatch):
    for name in ("losses.py", "selection.py"):
        append(name, f"import os\nopen({str(Path.cwd() / 'pids')!r}, 'a').write(f'{{os.getpid()}} ')")
    append_entry = Journal.append

    def edit_as_it_runs(journal, entry, writer):
        append_entry(journal, entry, writer)
        Path("losses.py").write_text("raise SystemExit")

    monkeypatch.setattr(Journal, "append", edit_as_it_runs)
    run = run_recipe(recipe, overrides=[*OVERRIDES, "train.batch_size=8"])
    importers = Path("pids").read_text().split()
    assert importers and str(os.getpid()) not in importers
    status = run.status()
    assert status["iterations"][-1]["eval"]["reward"] > status["baseline"]["reward"] + 0.2
    assert status["iterations"][0]["stages"]["select"]["dropped"]["near_the_median"] > 0
    assert all(0 < each < 1 for each in run.table("steps")["gate"].to_pylist())


@pytest.mark.slow
def test_a_copy_of_grpo_and_its_selector_gives_the_built_ins_weights_with_refill_and_adaptive(bare, recipe):
    append("mine.py", COPIES)
    job = ["generate={n: 4, max_new_tokens: 6, adaptive: {step: 2, max_answers: 6}}", "select={refill: {groups: 5}}"]
    job += ["train.grpo.kl_weight=0.1", "train.batch_size=8"]
    own = run_recipe(recipe, name="own", overrides=[*job, "select.method=mine.py:Loo", "train.loss=mine.py:Ppo"])
    built_in = run_recipe(recipe, name="built-in", overrides=[*job, "select.method=rloo", "train.loss=grpo"])
    assert weights(own) == weights(built_in) and max(own.table("samples")["k"].to_pylist()) > 1


COPIES = """
from dataclasses import replace
from ratchet import PolicyLoss, Selector

class Loo(Selector):
    gives = "advantages"
    def select(self, group, rng):
        total = sum(each.reward for each in group)
        if len({each.reward for each in group}) == 1:
            return ["tied"] * len(group)
        return [replace(each, advantage=each.reward - (total - each.reward) / (len(group) - 1)) for each in group]

class Ppo(PolicyLoss):
    def token_losses(self, response, batch):
        return -(response.ratio * response.advantage).minimum(response.ratio.clamp(0.8, 1.2) * response.advantage)
"""


@pytest.mark.parametrize(
    ("file", "more", "start"),
    [
        ("losses.py", [], "3:train"),
        ("helper.py", [], "3:select"),
        ("selection.py", ["--set=select.accumulate=true"], "1:select"),
    ],
)
@pytest.mark.slow
def test_an_edit_is_refused_on_resume_with_a_rerun_that_works(cli, stand_in_recipe, file, more, start):
    Path("helper.py").touch()
    append("selection.py", "import helper")
    job = ["run", stand_in_recipe, "--name=job", *SETS, *more]
    cli(*job, "--set=iterations=2")
    append(file, "# edited")
    refusal = cli(*job, "--set=iterations=3", code=2).err
    assert re.search(rf"{file}\S* has been edited", refusal) and advice(refusal)[2:4] == ["--from", start]
    cli(*advice(refusal))


def test_a_resume_takes_a_moved_file_and_refuses_other_arguments_or_a_built_in(cli, stand_in_recipe):
    job = ["run", stand_in_recipe, "--name=job", *SETS]
    cli(*job, "--set=iterations=1")
    assert "train.loss_args: was" in cli(*job, "--set=train.loss_args.sharpness=3", code=2).err
    assert 'was "the class SoftClip", is now "grpo"' in cli(*job, "--set=train.loss=grpo", code=2).err
    Path("losses.py").rename("moved.py")
    cli(*job, "--set=iterations=2", "--set=train.loss=moved.py:SoftClip")


@pytest.mark.parametrize(
    ("file", "working", "broken"),
    [
        ("selection.py", "median(sample.reward", "median(sample.reward / 0"),
        ("losses.py", "(response.ratio - 1)", "(response.ratio - [1][batch.step == 1 and batch.size > 2])"),
    ],
)
def test_a_class_that_fails_is_named_with_its_line_and_can_be_mended(bare, recipe, file, working, broken):
    source, job = Path(file).read_text(), [*OVERRIDES, "iterations=1", "train.batch_size=64"]
    Path(file).write_text(source.replace(working, broken))
    with pytest.raises(RatchetError, match=rf"{file}:\w+ failed.*Error: .*\({file}, line \d+\)"):
        run_recipe(recipe, overrides=job)
    Path(file).write_text(source)
    assert run_recipe(recipe, overrides=job).table("steps").num_rows == 1


def test_lost_examples_are_selected_again_by_the_same_code_only(cli, stand_in_recipe):
    cli("run", stand_in_recipe, "--name=job", *SETS, "--set=iterations=1")
    lost = next(Path("runs/job").glob("iterations/*/select/examples/*.parquet"))
    examples, source = ratchet.open_run("job").table("examples"), Path("selection.py").read_text()
    lost.unlink()
    append("selection.py", "# edited")
    shown = cli("repair", "job")
    assert "has been edited" in shown.out + shown.err and not lost.exists()
    Path("selection.py").write_text(source)
    assert "again, from their scores" in cli("repair", "job").out
    assert ratchet.open_run("job").table("examples") == examples


@pytest.mark.slow
def test_pages_to_share_name_the_classes_without_their_folder(cli, bare, recipe):
    cli("run", recipe, *SETS, "--set=iterations=1", "--set=evaluate.gate=off")
    cli("report", "demo", "-o", "report.html")
    cli("export", "demo", "--to", "model")
    for page in ("report.html", "model/README.md"):
        assert "losses.py:SoftClip" in (text := Path(page).read_text()) and str(Path.cwd()) not in text


LOSS = "class Mine(Loss):\n def compute(self, responses, batch): r = responses[0]; "
SELECTOR = "class Mine(Selector):\n gives = 'advantages'\n def select(self, group, rng): "


@pytest.mark.parametrize(
    ("key", "source", "more", "message"),
    [
        ("train.loss", "class Mien(Loss): pass", "", "has no class 'Mine'"),
        ("train.loss", "def Mine(): pass", "", "derives from ratchet.Loss"),
        ("select.method", "class Mine(Loss): pass", "", "derives from ratchet.Selector"),
        ("train.loss", "class Mine(PolicyLoss): pass", "", "lacks the method token_losses(self, response, batch)"),
        ("select.method", "class Mine(Selector):\n def select(self, g): pass", "", "select(self, group, rng)"),
        ("train.loss", "from losses import SoftClip as Mine", "train.loss_args.sharpnes=1", "mean 'sharpness'"),
        ("select.method", "from selection import MedianBaseline as Mine", "", "needs the argument 'min_gap'"),
        ("train.loss", "from losses import Ipo as Mine", "", "trains on pairs, and select.method groups gives adv"),
        ("train.loss", f"{LOSS}pass\n trains_on = 'pair'", "", "declares trains_on wrongly"),
        ("train.loss", f"{LOSS}return r.logprobs", "select.method=best_of_n", "with the shape [5]"),
        ("train.loss", f"{LOSS}return r.logprobs.sum(), {{}}", "select.method=best_of_n", "of type tuple"),
        ("train.loss", f"{LOSS}return r.logprobs.detach().sum()", "select.method=best_of_n", "has no gradient"),
        ("train.loss", f"{LOSS}r.reference_logprobs", "select.method=best_of_n", "set needs_reference = True"),
        ("train.loss", f"{LOSS}r.ratio", "select.method=best_of_n", 'set trains_on = "advantages"'),
        ("train.loss", f"{LOSS}batch.log('step', r.entropy); return r.entropy[0]", "select={}", "it logs 'step'"),
        ("select.method", f"{SELECTOR}return None", "", "each of the 2 samples, and it returned None"),
        ("select.method", f"{SELECTOR}return group", "", "needs a finite number as its advantage"),
    ],
)
def test_check_refuses_a_class_and_says_what_it_lacks(cli, inline, recipe, key, source, more, message):
    append("mine.py", f"from ratchet import Loss, PolicyLoss, Selector\n{source}")
    job = ["select={method: groups}", "train.loss=grpo", f"{key}=mine.py:Mine", *filter(None, [more])]
    assert message in cli("check", recipe, *(f"--set={each}" for each in job), code=2).err


def test_check_passes_the_examples_and_says_which_settings_they_ignore(cli, inline, recipe):
    more = ["select.top_k=2", "train.grpo.clip_low=0.1", "train.grpo.kl_weight=0.1", "train.gspo.clip_low=0.1"]
    shown = cli("check", recipe, *SETS, *(f"--set={each}" for each in more)).out
    assert set(re.findall(r"(\S+) is ignored", shown)) == {"select.top_k", "train.grpo.clip_low", "train.gspo"}
    assert "ready to run" in shown
