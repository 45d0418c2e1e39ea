"""Every setting takes effect, or gets a notice."""

import json
import re
import sys
from pathlib import Path

import pytest

from ratchet import load_recipe, run_recipe
from ratchet.recipe import Recipe
from ratchet.recipe.base import Section, sections_in
from tests.support.data import settings, write_rows

pytestmark = pytest.mark.usefixtures("inline")

ROWS = [{"prompt": "Pick 100", "answer": "2", "response": text, "reward": int(text), "output": text} for text in "12"]
SHORT = "--set=generate.max_new_tokens=2"
COMMANDS = {
    "blend": "blend in.jsonl -o out.jsonl",
    "generate": f"generate in.jsonl --model {{model}} -o out.jsonl {SHORT}",
    "score": "score in.jsonl --reward regex:2 -o out.jsonl",
    "select": "select in.jsonl -o out.jsonl",
    "train": "train in.jsonl --model {model} -o out",
    "evaluate": f"evaluate in.jsonl --reward regex:2 --model {{model}} {SHORT}",
    "openrlhf": "openrlhf --eval_task generate --pretrain {model} --dataset in.jsonl --output_path out.jsonl "
    "--max_new_tokens 2",
}
# These look at every setting, to load, compare or report it, or to give notice of it.
BOOKKEEPING = re.compile(
    r"pydantic|test_unused|recipe/(base|load|changes|limits|references|phases)\.py|/(unused|unshown|fit|fingerprints)\.py"
    r"|/report/"
)
READ_ON_OCCASION = {
    *("image_processor", "train.freeze_vision"),  # for a model with images
    *("generate.truncate_prompts", "select.keep_cut_off", "select.keep_duplicates"),  # for such a prompt or answer
    *("score.rewards.0.at_least", "score.rewards.0.floor"),  # in a cascade
    "train.snapshot_minutes",  # between two steps
    "data.instruction",  # as the recipe is loaded, which hands it to each source
}
READ_TO_NO_EFFECT = {
    *("device", "ray.address", "train.processes", "score.rewards", "generate.engine"),  # to lay out absent roles
    *("generate.vllm.url", "generate.vllm.block", "teacher"),
    *("seed", "generate.n", "generate.temperature", "select.method", "evaluate.pass_reward"),  # handed on
    *("generate.max_new_tokens", "generate.by", "generate.ahead"),  # handed to every loss
    *("train.turns", "generate.agent"),  # handed to the reader, whatever the rows hold
    *("data.format", "data.sources.0.growing", "data.sources.0.columns.answer", "evaluate.sources.0.weight"),
}


@pytest.fixture
def command(cli, tiny_model):
    def run(name, *overrides, rows=ROWS):
        write_rows("in.jsonl", rows)
        words = COMMANDS[name].format(model=tiny_model).split()
        return ignored(cli(*words, *(f"--set={each}" for each in overrides)).err)

    return run


def ignored(shown):
    return set(re.findall(r"(\S+) is ignored", shown))


def leaves(recipe):
    """Each setting that holds a value, or a section that is not there."""
    for key, section, name, declared in recipe.walk():
        if not (getattr(section, name) and sections_in(declared.annotation)):
            yield key, section, name


@pytest.fixture
def reads(monkeypatch):
    """The settings that the code asks for from now on, each as its section's class and its name."""
    seen, get = set(), object.__getattribute__

    def is_a_property(file):
        return "ratchet/recipe/" in file and not BOOKKEEPING.search(file)

    def note(section, name):
        if name in type(section).__pydantic_fields__:
            frame = sys._getframe(1)
            while frame.f_code is note.__code__ or is_a_property(frame.f_code.co_filename):
                frame = frame.f_back
            if not BOOKKEEPING.search(frame.f_code.co_filename):
                seen.add((type(section), name))
        return get(section, name)

    monkeypatch.setattr(Section, "__getattribute__", note)
    return seen


def forgotten(recipe, reads, noticed):
    """The keys that are neither read nor noticed, and those that are both."""
    wrong = set()
    for key, section, name in leaves(recipe):
        is_read, is_noticed = (type(section), name) in reads, any(f"{key}.".startswith(f"{each}.") for each in noticed)
        if is_read == is_noticed and key not in (READ_TO_NO_EFFECT if is_read else READ_ON_OCCASION):
            wrong.add(key)
    return wrong


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_reads_each_key_of_the_recipe_or_gives_notice(command, reads, tiny_model, name):
    rewards = [{"kind": "regex", "pattern": "2"}] * (name in ("score", "evaluate"))
    recipe = settings(model=str(tiny_model), data={"sources": ["in.jsonl"]}, score={"rewards": rewards})
    recipe.generate.max_new_tokens = 2
    whole = [f"{key}={json.dumps(value)}" for key, value in recipe.model_dump(mode="json").items()]
    reads.clear()
    assert forgotten(recipe, reads, command(name, *whole, "phases=[{name: a}]")) == set()
    assert "iterations" in forgotten(recipe, reads, noticed=())


def test_a_run_reads_each_key_of_the_recipe_or_gives_notice(bare, recipe, reads):
    from ratchet.preflight.unused import unused_settings

    small = ["iterations=1", "data.prompts_per_iteration=2", "evaluate.sources.0.limit=2", "select.min_reward=0"]
    run_recipe(recipe, overrides=small)
    loaded = Recipe.model_validate(load_recipe(recipe, small).model_dump())
    noticed = ignored(" ".join(unused_settings(loaded, "run", typed=list(Recipe.model_fields))))
    assert forgotten(loaded, reads, noticed) == set()


@pytest.mark.parametrize(
    ("name", "unused", "used"),
    [
        ("train", ["evaluate.sources=[absent.jsonl]", "trackers=[tensorboard]", "iterations=3"], ["train.epochs=2"]),
        ("train", ["generate.temperature=0.5", "train.restart=true", "data.deduplicate=true"], ["data.system=Hi"]),
        ("evaluate", ["generate.n=4", "evaluate.gate=improve"], ["evaluate.n=2", "generate.top_p=0.5", "seed=1"]),
        ("evaluate", ["generate.temperature=0.5", "generate.top_k=2", "seed=1"], ["generate.stop=x"]),
        ("generate", ["generate.adaptive=true", "generate.vllm.replicas=2", "select.top_k=2"], ["generate.n=2"]),
        ("score", ["seed=1", "data.format=plain", "device=cpu"], ["score.normalize=true", "data.system=Hi"]),
        ("select", ["select.pairing=all", "select.accumulate=true", "data.system=Hi"], ["select.top_k=2"]),
        ("blend", ["seed=1", "data.sources.0.split=test", "data.sources.0.revision=v1"], ["data.sources.0.limit=1"]),
        ("blend", ["data.sources.0.columns.response=output"], ["seed=1", "data.prompts_per_iteration=3"]),
        ("select", ["data.sources.0.columns.system=absent"], ["data.sources.0.columns.response=output"]),
        ("openrlhf", ["data.deduplicate=true", "train.epochs=2"], ["generate.top_k=2", "data.system=Hi"]),
    ],
)
def test_a_command_names_the_settings_that_it_ignores_and_no_others(command, name, unused, used):
    assert command(name, *unused, *used) == {each.partition("=")[0] for each in unused}


def test_train_gives_notice_by_the_loss_that_the_file_asks_for(command):
    pairs = [{"prompt": "Q", "chosen": "1", "rejected": "2"}]
    assert command("train", "train.dpo.beta=1", "train.grpo.clip_low=0.1", rows=pairs) == {"train.grpo"}


def test_a_template_is_ignored_where_the_rows_bring_their_token_ids(cli, command, tiny_model):
    write_rows("in.jsonl", ROWS)
    cli("generate", "in.jsonl", "--model", tiny_model, "-o", "ids.parquet", "--set=generate.max_new_tokens=4")
    shown = cli("train", "ids.parquet", "--model", tiny_model, "-o", "out", "--set=data.template=Q: {prompt}").err
    assert ignored(shown) == {"data.template"}


JUDGE = "score.rewards=[{kind: judge, model: ./m, %s}]"


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["generate.vllm={replicas: 2, concurrency: 8}"], "generate.vllm.replicas generate.vllm.concurrency"),
        (["generate={engine: vllm, batch_size: 8, vllm: {replicas: 2}}"], "generate.batch_size"),
        (["generate={engine: vllm, vllm: {url: 'http://127.0.0.1:1', replicas: 2}}"], "generate.vllm.replicas"),
        (["generate={engine: vllm, vllm: {served_model: m}}"], "generate.vllm.served_model"),
        (["generate.vllm.command=v", JUDGE % "engine: vllm"], ""),
        (["generate={temperature: 0, top_p: 0.5}"], "generate.top_p"),
        (["generate={temperature: 0, top_p: 0.5}", "evaluate.temperature=1"], ""),
        (["train.dpo.beta=1"], "train.dpo"),
        (["select={keep_cut_off: true, max_cut_off: 0.5}"], "select.max_cut_off"),
        (["gpus.trainer=[0]"], "gpus.trainer"),
        (["ray.samplers=2"], "ray.samplers"),
        (["ray={address: auto, samplers: 2, reward_files: a}"], "ray.reward_files"),
        (
            ["data.sources.0={path: train.jsonl, config: c, data_dir: d}"],
            "data.sources.0.config data.sources.0.data_dir",
        ),
        (["evaluate.sources.0.split=test"], "evaluate.sources.0.split"),
        (["evaluate.sources.0={path: splits.json, split: test}"], ""),
        (["evaluate.sources.0={path: folder, split: test, revision: v1}"], "evaluate.sources.0.revision"),
        (["evaluate.sources.0.weight=2"], "evaluate.sources.0.weight"),
        ([JUDGE % "url: 'http://127.0.0.1:1', engine: vllm"], "score.rewards.0.engine"),
        ([JUDGE % "request_timeout: 5, concurrency: 2"], "score.rewards.0.request_timeout"),
        (["evaluate.rewards=[{kind: model, model: ./m, served_model: s}]"], "evaluate.rewards.0.served_model"),
    ],
)
def test_a_run_names_the_settings_that_others_make_idle(recipe, overrides, expected):
    from ratchet.preflight.unused import unused_settings

    Path("splits.json").write_text(json.dumps({"train": ROWS, "test": ROWS}))
    Path("folder").mkdir()
    write_rows("folder/test.jsonl", ROWS)
    assert ignored(" ".join(unused_settings(load_recipe(recipe, overrides)))) == set(expected.split())


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[2].glob("recipes/*.yaml")), ids=lambda path: path.stem)
def test_a_shipped_recipe_has_no_idle_setting(path, monkeypatch):
    from ratchet.preflight.fit import phases_of
    from ratchet.preflight.phases import unused_by_all
    from ratchet.preflight.unused import unused_settings

    monkeypatch.setattr("ratchet.preflight.unused.visible_gpus", lambda: list("01234567"))
    phases = phases_of(recipe := load_recipe(path), path.stem)
    notices = [notice for phase in phases for notice in unused_settings(phase.recipe)]
    assert ([*notices, *unused_by_all(recipe, phases)] if phases else unused_settings(recipe)) == []


def test_a_reward_that_applies_to_no_source_gets_a_notice(cli, tiny_model):
    write_rows("in.jsonl", ROWS)
    rewards = ["--reward=regex:1", "--reward=regex:2", "--set=score.rewards.1.sources=other"]
    assert "'regex-2' applies to none" in cli("evaluate", "in.jsonl", "--model", tiny_model, SHORT, *rewards).err


@pytest.mark.parametrize("name", ["generate", "evaluate", "train"])
def test_a_single_stage_shows_what_the_template_leaves_out(cli, tiny_model, name):
    write_rows("in.jsonl", [ROWS[0] | {"tools": [{"name": "add"}]}])
    assert re.search("Warning: .*tools", cli(*COMMANDS[name].format(model=tiny_model).split()).err)
