"""How a recipe's phases are resolved into the recipes of runs."""

from pathlib import Path

import pytest

from ratchet import InputError, load_recipe
from ratchet.preflight.fit import phases_of
from ratchet.preflight.phases import unused_by_all
from tests.support.data import write_recipe, write_rows
from tests.support.phases import with_phases

RL = {"name": "rl", "select": {"method": "groups"}, "train": {"loss": "grpo"}}
RM = {"name": "rm", "generate": {"by": "data"}, "data": {"sources": ["pairs.jsonl"]}, "train": {"loss": "reward"}}


@pytest.fixture
def resolve(tmp_path):
    (folder := tmp_path / "recipes").mkdir()
    recipe = write_recipe(folder, "org/model")

    def resolved(*phases, overrides=(), job="job", **keys):
        return {
            each.name: each for each in phases_of(load_recipe(with_phases(recipe, *phases, **keys), overrides), job)
        }

    return resolved


def test_mappings_merge_lists_replace_and_null_resets(resolve, tmp_path):
    changes = {"train": {"learning_rate": None, "max_grad_norm": None, "epochs": 2}, "data": {"sources": ["b.jsonl"]}}
    first, second = (each.recipe for each in resolve({"name": "a"} | changes, {"name": "b", "train": None}).values())
    assert (first.train.batch_size, first.train.epochs, first.train.learning_rate) == (2, 2, 1e-5)
    assert first.train.max_grad_norm is None  # null is a value of this setting
    assert [source.path for source in first.data.sources] == [str(tmp_path / "recipes/b.jsonl")]
    assert (second.train.batch_size, second.train.epochs, second.data.sources[0].name) == (32, 1, "train")


def test_a_phase_starts_from_the_last_one_that_trained_the_policy(resolve):
    phases = resolve({"name": "a"}, RM, RL, {"name": "other", "model": "org/other"}, job="j")
    models = {each.run: each.recipe.model for each in phases.values()}
    assert models == {"j.a": "org/model", "j.rm": "run:j.a", "j.rl": "run:j.a", "j.other": "org/other"}


def test_a_recipe_names_its_own_phases_whatever_name_the_job_has(resolve):
    rewards = [{"kind": "model", "model": "run:job.rm@2"}, {"kind": "model", "model": "run:other.rm"}]
    rl = resolve(RM, RL | {"score": {"rewards": rewards}}, job="second-try")["rl"].recipe
    assert [each.model for each in rl.score.rewards] == ["run:second-try.rm@2", "run:other.rm"]


def test_inherited_keys_that_a_phase_cannot_use_are_dropped_and_its_own_are_not(resolve):
    guards = {"sources": ["valid.jsonl"], "guards": [{"source": "valid", "max_drop": 0}]}
    keys = {"select": {"min_reward": 1, "accumulate": True}, "teacher": {"model": "run:job.rl"}, "evaluate": guards}
    sft = {"name": "sft", "generate": {"by": "data"}, "data": {"sources": ["chats.jsonl"]}}
    phases = resolve(sft, RL | {"select": {"top_k": 2} | RL["select"]}, **keys)
    sft, rl = phases["sft"].recipe, phases["rl"].recipe
    assert (sft.score.rewards, sft.evaluate.guards, sft.evaluate.sources, sft.select.accumulate) == ([], [], [], False)
    assert (rl.teacher, rl.select.min_reward, rl.select.top_k, rl.select.accumulate) == (None, None, 2, True)
    assert phases["rl"].dropped.keys() == {"teacher", "select.min_reward"}


@pytest.mark.parametrize("by", ["data", "teacher"])
def test_a_warm_start_does_not_inherit_a_policy_gradient_method(resolve, by):
    keys = {"select": RL["select"], "train": RL["train"], "teacher": {"model": "org/big"}}
    warm, rl = resolve({"name": "warm", "generate": {"by": by}}, {"name": "rl"}, **keys).values()
    assert (warm.recipe.train.loss, warm.recipe.select.method, rl.recipe.train.loss) == ("sft", "best_of_n", "grpo")
    assert {"train.loss", "select.method"} <= warm.dropped.keys()


def test_a_forgotten_loss_does_not_undo_the_recipes_selector(resolve):
    with pytest.raises(InputError, match="sft trains on responses"):
        resolve({"name": "rl"}, select=RL["select"])


def test_held_out_rows_with_responses_are_inherited_by_a_phase_on_data(resolve, tmp_path):
    write_rows(tmp_path / "recipes/valid.jsonl", [{"prompt": "Pick 1", "response": "2"}])
    assert resolve({"name": "sft", "generate": {"by": "data"}})["sft"].recipe.evaluate.sources


def test_an_override_reaches_one_phase_by_its_name_or_place(resolve, tmp_path):
    Path("here.jsonl").touch()
    overrides = [
        "train.epochs=3",
        "phases.rl.train.epochs=2",
        "phases[0].data.system=Say: [yes]",
        "phases.rl.score.rewards.0.weight=2",
        "phases.rl.data.sources.0.path=here.jsonl",
        "phases.rl.train.batch_size=null",
    ]
    a, rl = (each.recipe for each in resolve({"name": "a"}, RL, overrides=overrides).values())
    assert (a.train.epochs, a.data.system, a.score.rewards[0].weight, a.train.batch_size) == (3, "Say: [yes]", 1, 2)
    assert (rl.train.epochs, rl.data.system, rl.score.rewards[0].weight, rl.train.batch_size) == (2, None, 2, 32)
    assert rl.data.sources[0].path == str(tmp_path / "here.jsonl")


def test_a_loaded_recipe_gives_the_same_phases_after_it_is_written_out(resolve, tmp_path):
    reward = "{kind: python, function: r.py:f, args: {rate: 1e-3, text: '42'}}"
    (tmp_path / "recipes/r.py").write_text("def f(): ...")
    before = resolve({"name": "a"}, RL, overrides=[f"phases.rl.score.rewards=[{reward}]"])["rl"].recipe
    loaded = load_recipe(tmp_path / "recipes/job.yaml", [f"phases.rl.score.rewards=[{reward}]"])
    after = phases_of(load_recipe(loaded.model_dump_json(indent=1)), "job")[1].recipe
    assert after.model_dump() == before.model_dump()
    assert after.score.rewards[0].args == {"rate": 0.001, "text": "42"}


def test_a_setting_that_reaches_no_phase_gets_a_notice(resolve, tmp_path):
    phases = resolve({"name": "a", "iterations": 1}, RL | {"iterations": 4}, teacher={"model": "org/big"})
    notices = unused_by_all(load_recipe(tmp_path / "recipes/job.yaml"), list(phases.values()))
    assert sorted(notice.split()[0] for notice in notices) == ["iterations", "teacher.model"]


@pytest.mark.parametrize(
    ("phases", "message"),
    [
        ([{"iterations": 1}], "phases.0 needs a name"),
        ([{"name": "a.b"}], "phases.0 needs a name"),
        ([{"name": "a"}, {"name": "a"}], "Two phases have the name 'a'"),
        ([{"name": "a", "phases": []}], "cannot have phases of its own"),
        (["a"], "phases should be a list"),
        ([{"name": "a", "train": {"learning_rat": None}}], "In the phase 'a': 'train.learning_rat' is not a setting"),
        ([{"name": "a", "train": {"loss": "dpo"}}], "In the phase 'a': train.loss dpo trains on pairs"),
        ([{"name": "a", "data": None}], "In the phase 'a': The recipe needs data.sources"),
        ([{"name": "a", "model": "run:job.b"}, {"name": "b"}], "In the phase 'a': model is run:job.b.*a circle"),
        ([{"name": "a", "data": {"sources": ["run:job"]}}], "data.sources.0.path is run:job,.*a circle"),
        ([RM, {"name": "a", "model": "run:job.rm"}], "run:job.rm, a reward model, which cannot write text"),
        ([{"name": "a"}, RL | {"score": {"rewards": [{"kind": "model", "model": "run:job.a"}]}}], "no trained reward"),
        ([{"name": "a", "model": "run:b@best"}], "Write run:NAME, or run:NAME@ITERATION"),
    ],
)
def test_a_mistake_in_a_phase_gets_one_message(resolve, phases, message):
    with pytest.raises(InputError, match=message):
        resolve(*phases)


def test_an_override_for_a_phase_that_is_not_there_is_refused(resolve):
    with pytest.raises(InputError, match=r"there is no phase 'rll'. Did you mean 'rl'"):
        resolve(RL, overrides=["phases.rll.iterations=2"])
