from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from ratchet import InputError, load_recipe
from ratchet.models.locate import locate_model
from ratchet.preflight.unused import unused_settings
from ratchet.roles.trainer import Trainer
from ratchet.store.location import open_store
from tests.support import models, preferences, vision
from tests.support.data import read_rows, sample, write_rows
from tests.support.preferences import PAIRS, SAMPLES
from tests.support.rewards import OPENRLHF, build, value_model


def trainer_of(folder, *overrides, **train):
    return Trainer(preferences.recipe(*overrides, **train), locate_model(str(folder)), folder.parent)


def trained(trainer, steps_before=0):
    return [trainer.step(index) for index in range(trainer.begin(SAMPLES, 0, steps_before).steps)]


def margins(trainer):
    return [each.value for each in trainer.assess(SAMPLES)]


def margins_as_a_reward(folder):
    scored = build({"kind": "model", "model": str(folder)}).score(SAMPLES)
    scores = {each.place: score.value for each, score in zip(SAMPLES, scored, strict=True)}
    return [scores[one.place] - scores[other.place] for one, other in PAIRS]


def classifier(folder, **config):
    return models.save(models.random_model(auto_class=AutoModelForSequenceClassification, **config), folder)


@pytest.fixture
def start(tmp_path):
    """It pads with its end token, which is also the last of every conversation."""
    return models.save(models.random_model(), tmp_path / "start")


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "tokens"), [("llama", 2048), ("llama", 70), ("gpt2", 2048), ("gemma2", 100)])
def test_the_loss_and_gradient_agree_with_trl(tmp_path, kind, tokens):
    trainer = trainer_of(models.save(models.random_model(kind), tmp_path / "start"), micro_batch_tokens=tokens)
    assert trainer._backend.packs == (kind != "gemma2")
    preferences.assert_agrees_with_trl(trainer, tmp_path)


@pytest.mark.parametrize("lora", [None, pytest.param({"rank": 4}, marks=pytest.mark.slow)], ids=["whole", "lora"])
def test_it_learns_the_pairs_and_its_export_scores_them_as_it_did(start, tmp_path, lora):
    trainer = trainer_of(start, learning_rate=0.01, epochs=50 if lora else 15, lora=lora)
    trainer.check(given_gpus=False)
    assert min(margins(trainer)) < 0
    trained(trainer)
    assert min(learnt := margins(trainer)) > 0.2
    trainer.save_model(out := tmp_path / "out")
    assert preferences.margins_of(out) == pytest.approx(learnt, abs=1e-4)
    assert margins_as_a_reward(out) == pytest.approx(learnt, abs=1e-4)

    again = trainer_of(start, lora=lora)
    again.reset(locate_model(str(out)))
    assert margins(again) == pytest.approx(learnt, abs=1e-5)


def test_the_export_is_read_at_its_very_last_token_as_vllm_reads_it(start, tmp_path):
    trainer_of(start).save_model(out := tmp_path / "out")
    words, head = AutoTokenizer.from_pretrained(out), load_file(out / "model.safetensors")["score.weight"][0]
    ids = words.apply_chat_template(preferences.conversation(SAMPLES[2]), return_tensors="pt")["input_ids"]
    assert ids[0, -1] == models.END != words.pad_token_id
    last = AutoModel.from_pretrained(out)(ids).last_hidden_state[0, -1] @ head
    assert preferences.scores_of(out)[2] == pytest.approx(last.item(), abs=1e-6)


@pytest.mark.parametrize(
    ("template", "overrides"),
    [
        (None, []),
        (models.TEMPLATE + "\n ", []),
        (models.TEMPLATE, ["data.chat_template='{% for m in messages %}{{ m.content }}|{% endfor %}'"]),
        (models.TEMPLATE, ["data.format=plain", "generate.prompt_suffix=Well,"]),
    ],
    ids=["no template", "text after the end token", "the recipe's template", "settings for sampling"],
)
def test_it_is_trained_on_the_very_tokens_that_a_model_reward_reads(tmp_path, template, overrides):
    trainer = trainer_of(models.save(models.random_model(), tmp_path / "start", template), *overrides)
    samples = [*SAMPLES, sample("<think>Hm</think>So", 3), sample("1", 4, prompt_token_ids=[0, 9], token_ids=[8, 1])]
    examples, left_out = trainer._to_examples(samples)
    if not template:  # the reward would read only their last question and reply
        several_turns = [each for each in samples if each.transcript or len(each.messages) > 1]
        assert left_out.pop("prompt_unrenderable") == [each.place for each in several_turns]
        samples = [each for each in samples if each not in several_turns]
    trainer.save_model(out := tmp_path / "out")
    reward = build({"kind": "model", "model": str(out)})
    assert not left_out
    assert [each.prompt_token_ids + each.token_ids for each in examples] == [
        reward._encode(each)["input_ids"] for each in samples
    ]
    assert margins_as_a_reward(out)[: None if template else 3] == pytest.approx(margins(trainer), abs=1e-6)


@pytest.mark.parametrize("pad", [models.END, None])
def test_a_reward_model_goes_on_from_the_scores_that_it_gave(tmp_path, pad):
    folder = classifier(tmp_path / "start", num_labels=1, pad_token_id=pad, initializer_range=0.3)
    trainer = trainer_of(folder)
    assert margins(trainer) == pytest.approx(margins_as_a_reward(folder), abs=1e-4)
    trained(trainer)
    trainer.save_model(tmp_path / "out")
    assert margins(trainer) == pytest.approx(preferences.margins_of(tmp_path / "out"), abs=1e-4)


def test_the_new_head_depends_on_the_seed_alone(start):
    first = margins(trainer_of(start))
    torch.manual_seed(123)
    assert margins(trainer_of(start)) == first != margins(trainer_of(start, "seed=1"))


def test_it_resumes_to_the_same_weights(start, tmp_path):
    store, (unbroken, resumed) = open_store("store"), (trainer_of(start, batch_size=2) for _ in range(2))
    trained(unbroken)
    resumed.restore(store, unbroken.save_state(store, "state"), 3)
    assert trained(resumed, 3) == trained(unbroken, 3)
    assert resumed.save_model(tmp_path / "one") == unbroken.save_model(tmp_path / "other")


def test_a_conversation_that_is_too_long_is_dropped_with_its_pair(start):
    long = [sample("x" * 300, 9, k=0, beats=[1]), sample("y", 9, k=1)]
    trainer = trainer_of(start)
    assert trainer.begin([*SAMPLES, *long], 0, 0).dropped == {"too_long": 1, "lost_its_pair": 1}
    assert [(each.place, each.against) for each in trainer.assess([*long, *SAMPLES])] == [
        (one.place, other.k) for one, other in PAIRS
    ]


def test_a_start_with_no_head_ranks_no_pair_and_one_with_a_head_is_measured(start, tmp_path):
    assert [each.value for each in trainer_of(start).assess(SAMPLES, at_start=True)] == [0] * len(PAIRS)
    with_head = trainer_of(classifier(tmp_path / "rm", num_labels=1))
    assert [each.value for each in with_head.assess(SAMPLES, at_start=True)] == margins(with_head) != [0] * len(PAIRS)


HINGE = """
from ratchet import Loss

class Hinge(Loss):
    trains_on, trains_reward_model = "pairs", True

    def compute(self, responses, batch):
        return (1 - responses[0].score + responses[1].score).relu() / batch.size

class Unpaired(Hinge):
    trains_on = "responses"
"""


def test_a_loss_of_the_users_can_train_one_on_pairs(start, tmp_path):
    (tmp_path / "mine.py").write_text(HINGE)
    trainer = trainer_of(start, loss=f"{tmp_path}/mine.py:Hinge")
    trainer.check(given_gpus=False)
    expected = sum(max(1 - margin, 0) for margin in margins(trainer)) / len(PAIRS)
    assert trained(trainer)[0].loss == pytest.approx(expected, abs=1e-6)
    with pytest.raises(InputError, match='must set trains_on = "pairs"'):
        trainer_of(start, loss=f"{tmp_path}/mine.py:Unpaired")


def test_what_cannot_become_a_reward_model_is_refused(start, tmp_path):
    with pytest.raises(InputError, match="has 2 labels"):
        trainer_of(classifier(tmp_path / "two", num_labels=2))
    with pytest.raises(InputError, match="BertForSequenceClassification, and Ratchet trains only"):
        trainer_of(classifier(tmp_path / "encoder", kind="bert", num_labels=1))
    value_model(tmp_path / "foreign", "value_head", OPENRLHF)
    with pytest.raises(InputError, match=r"OpenRLHF's or Athene's head, value_head\.weight"):
        trainer_of(tmp_path / "foreign")
    with pytest.raises(InputError, match="has images, and a reward model reads only text"):
        trainer_of(start).begin([replace(each, images=[vision.WIDE]) for each in SAMPLES], 0, 0)


@pytest.mark.slow
@pytest.mark.usefixtures("inline")
def test_the_train_command_reads_whole_conversations_and_reports_their_accuracy(cli, start, tmp_path):
    rows = [{"chosen": preferences.conversation(a), "rejected": preferences.conversation(b)} for a, b in PAIRS]
    write_rows("pairs.jsonl", rows)
    train = "--set=train={loss: reward, learning_rate: 0.01, epochs: 15, schedule: cosine}"
    shown = cli("train", "pairs.jsonl", "--validation", "pairs.jsonl", "--model", start, "-o", "out", train)
    assert "Validation accuracy: 1.0000" in shown.out and "Only the last" not in shown.err
    [first, *_, last] = read_rows("out/steps.jsonl")
    assert (first["learning_rate"], last["learning_rate"]) == pytest.approx((0.01, 1.093e-4), rel=1e-3)
    assert first["margin"] == pytest.approx(sum(margins(trainer_of(start))) / len(PAIRS), abs=1e-6)

    rendered = {"prompt": "<s><turn>u:?", "chosen": "a", "chosen_reward": 1, "rejected": "b", "rejected_reward": 0}
    write_rows("rendered.jsonl", [rendered])
    assert "would then have twice" in cli("train", "rendered.jsonl", "--model", start, "-o", "b", train, code=2).err


@pytest.mark.gpu
@pytest.mark.parametrize("lora", [None, {}], ids=["whole", "lora"])
def test_on_a_gpu_it_learns_the_pairs_and_its_export_ranks_them_alike(start, tmp_path, lora):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    recipe = preferences.recipe("device=cuda", learning_rate=0.01, epochs=50, lora=lora)
    trained(trainer := Trainer(recipe, locate_model(str(start)), tmp_path))
    trainer.save_model(tmp_path / "out")
    assert min(margins(trainer)) > 0.2
    assert preferences.margins_of(tmp_path / "out") == pytest.approx(margins(trainer), abs=0.15)


def test_a_run_cannot_sample_from_it(recipe):
    with pytest.raises(InputError, match=r"cannot write responses.*generate\.by set to data"):
        load_recipe(recipe, ["train.loss=reward", "select={method: pairs}"])


def test_settings_that_it_does_not_read_get_a_notice():
    notices = unused_settings(preferences.recipe("data.format=plain", dpo={"beta": 1}), "train")
    assert [each.split()[0] for each in notices if " is ignored " in each] == ["data.format", "train.dpo"]
    assert "train.reward is ignored with the loss dpo." in unused_settings(preferences.recipe(loss="dpo"), "train")
