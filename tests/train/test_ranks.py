"""Real ranks on the CPU, against one process."""

import os
import signal
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from ratchet import RatchetError
from ratchet.models.locate import locate_model
from ratchet.roles.trainer import Trainer
from ratchet.runtime.weights import Weights
from ratchet.runtime.workers import start_workers
from ratchet.store import receipts
from ratchet.store.location import open_store
from ratchet.train import export
from ratchet.workers.worker import WorkerDied
from tests.support import distilling, expert, models, oracles, preferences, vision
from tests.support.data import sample, settings
from tests.support.processes import running, workers
from tests.support.ranks import shared_ranks

pytestmark = pytest.mark.slow

# Eleven rows of 5 to 50 answer tokens. The token budget gives the ranks different numbers of micro-batches.
ROWS = [sample("abcdefghij"[length % 10] * length) for length in (4, 49, 9, 30, 5, 12, 45, 7, 21, 6, 38)]
TRAIN = {"batch_size": 4, "learning_rate": 1e-3, "weight_decay": 0.1, "max_grad_norm": 0.5, "micro_batch_tokens": 80}
FSDP = {"backend": "fsdp", "processes": 2}
ZERO = {stage: {"backend": "deepspeed", "processes": 2, "zero_stage": stage} for stage in (1, 2, 3)}
FRUGAL = {"lora": {"rank": 3}, "gradient_checkpointing": True}


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """Its tensors have odd sizes, which two ranks cannot share evenly."""
    model = models.random_model(hidden_size=36, intermediate_size=33, vocab_size=261, tie_word_embeddings=True)
    return locate_model(str(models.save(model, tmp_path_factory.mktemp("start"))))


def recipe_for(start, train, precision="float32"):
    return settings(model=start.name, device="cpu", precision=precision, train=TRAIN | train)


@contextmanager
def ranks(start, train, precision="float32"):
    with start_workers(recipe_for(start, train, precision), {start.name: start}, ["trainer"]) as workers:
        yield workers.weights.load_trainer(Weights())


@pytest.fixture(scope="module")
def shared():
    with shared_ranks() as build:
        yield build


def stage(trainer, rows=ROWS, steps_before=0):
    work = trainer.begin(rows, 0, steps_before)
    if work.to_measure:
        trainer.recall(0, trainer.measure(range(work.to_measure)))
    return [trainer.step(index) for index in range(work.steps)]


def flat(folder):
    return torch.cat([each.flatten() for each in AutoModelForCausalLM.from_pretrained(folder).float().parameters()])


def update(trainer, start, name):
    trainer.save_model(Path(name).absolute())
    return flat(name) - flat(start.path)


def assert_same_steps(found, expected, tolerance=1e-4):
    assert [step.examples for step in found] == [step.examples for step in expected]
    assert [step.loss for step in found] == pytest.approx([step.loss for step in expected], abs=tolerance)
    assert [step.grad_norm for step in found] == pytest.approx([s.grad_norm for s in expected], rel=10 * tolerance)


@pytest.mark.parametrize(
    "train",
    [
        FSDP,
        *ZERO.values(),
        *(backend | {"offload": True} for backend in (FSDP, ZERO[2], ZERO[3])),
        *(backend | FRUGAL for backend in (FSDP, ZERO[2], ZERO[3])),
    ],
    ids=lambda train: "-".join(str(value if key in ZERO[1] else key) for key, value in train.items()),
)
def test_two_ranks_train_save_and_resume_as_one_process_does(shared, start, tmp_path, train):
    store = open_store("store")
    alone = Trainer(recipe_for(start, {"lora": train.get("lora")}), start, tmp_path)
    together = shared(recipe_for(start, train), start)
    first = stage(together)
    assert_same_steps(first, stage(alone))
    found, expected = update(together, start, "together"), update(alone, start, "alone")
    assert (found - expected).norm() < 0.02 * expected.norm()
    assert train.get("lora") or together.differs_when_sent(Path("together").absolute()) == [[], []]

    together.start_saving_state(store, "state")
    together.finish_saving_state()
    state = receipts.uploaded(store, "state")
    assert [Path(file.key).name for file in state] == ["part-00000.safetensors", "part-00001.safetensors"]
    together.park()
    together.unpark()
    # Five rows: the last batch is smaller than the number of ranks.
    second = stage(together, ROWS[:5], steps_before=3)
    assert_same_steps(second, stage(alone, ROWS[:5], steps_before=3))

    together.restore(store, state, 3)
    assert stage(together, ROWS[:5], steps_before=3) == second
    alone.restore(store, state, 3)  # saved by two ranks, resumed by one, with the optimizer kept
    assert_same_steps(stage(alone, ROWS[:5], steps_before=3), second)
    together.reset(start)
    assert stage(together) == first


@pytest.mark.parametrize("train", [FSDP, ZERO[3]], ids=["fsdp", "zero3"])
def test_a_large_state_and_model_are_saved_in_small_files_that_any_number_of_ranks_reads(
    shared, start, tmp_path, train
):
    store, limit = open_store("store"), 40_000  # the embeddings, which are the largest tensor, take 37,584 bytes
    together = shared(recipe_for(start, train), start, limit)
    stage(together)
    state = together.save_state(store, "state")
    assert len(state) > 4 and max(file.size for file in state) < limit + 4000  # with a header
    together.save_model(tmp_path / "out")
    assert len(list((tmp_path / "out").glob("model-*.safetensors"))) > 1
    second = stage(together, steps_before=3)

    together.restore(store, state, 3)
    assert stage(together, steps_before=3) == second
    alone = Trainer(recipe_for(start, {}), start, tmp_path)
    alone.restore(store, state, 3)
    assert alone.save_model(tmp_path / "whole") == export.seal(tmp_path / "out")
    assert_same_steps(stage(alone, steps_before=3), second)


@pytest.mark.parametrize("train", [FSDP, ZERO[2], ZERO[3]], ids=["fsdp", "zero2", "zero3"])
def test_bfloat16_computation_keeps_float32_master_weights(shared, start, tmp_path, train):
    store, tiny = open_store("store"), {"learning_rate": 5e-7}
    alone = Trainer(recipe_for(start, tiny, "bfloat16"), start, tmp_path)
    together = shared(recipe_for(start, train | tiny, "bfloat16"), start)
    together.park()
    together.unpark()
    assert_same_steps(stage(together), stage(alone), tolerance=0.01)
    together.save_model(tmp_path / "out")
    exact = Trainer(recipe_for(start, {}), start, tmp_path)
    exact.restore(store, together.save_state(store, "state"), 3)
    assert AutoModelForCausalLM.from_pretrained("out").dtype == torch.bfloat16
    exact.save_model(tmp_path / "master")
    assert (flat("master") != flat(start.path).bfloat16().float()).float().mean() > 0.9


def test_ranks_map_one_converted_copy_of_a_model_that_is_stored_in_float32(shared, start):
    first, second = shared(recipe_for(start, FSDP, "bfloat16"), start).homes_of_weights()
    assert first == second and [Path(path).parts[-2:] for path in first] == [("bfloat16", "model.safetensors")]


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    return oracles.three_models(tmp_path_factory.mktemp("models"), models.random_model())


# Under this budget the larger group of pairs is cut up, and the ranks get different numbers of micro-batches.
@pytest.mark.parametrize("tokens", [2048, 60])
@pytest.mark.parametrize("backend", [FSDP, ZERO[2], ZERO[3]], ids=["fsdp", "zero2", "zero3"])
def test_on_two_ranks_losses_and_gradients_agree_with_trl(shared, three, backend, tokens):
    for train, expected in [
        (
            {"loss": "dpo", "dpo": {"nll_weight": 0.5}},
            oracles.trl_dpo(three, loss_type=["sigmoid", "sft"], loss_weights=[1, 0.5]),
        ),
        ({"loss": "grpo", "grpo": oracles.EVERY_GRPO_OPTION}, oracles.trl_grpo(three, **oracles.EVERY_TRL_OPTION)),
        ({"loss": "sft"}, oracles.trl_sft(three)),
    ]:
        recipe = settings(device="cpu", **oracles.sections(train | backend | {"micro_batch_tokens": tokens}))
        oracles.assert_agree(oracles.first_step(shared(recipe, three.start), three, open_store("store")), expected)
    found = oracles.first_step(shared(recipe, three.start), three, open_store("store"), oracles.CONVERSATIONS)
    oracles.assert_agree(found, oracles.trl_conversations(three))


@pytest.mark.parametrize("loss", oracles.VARIANTS)
def test_on_two_ranks_the_variants_of_grpo_agree_with_trl(shared, three, loss):
    mine, theirs = oracles.VARIANTS[loss]
    recipe = settings(device="cpu", **oracles.sections(mine | FSDP | {"loss": loss, "micro_batch_tokens": 60}))
    found = oracles.first_step(shared(recipe, three.start), three, open_store("store"))
    oracles.assert_agree(found, oracles.trl_grpo(three, **theirs))


@pytest.mark.parametrize("tokens", [2048, 70])
@pytest.mark.parametrize("backend", [FSDP, ZERO[2], ZERO[3]], ids=["fsdp", "zero2", "zero3"])
def test_on_two_ranks_a_reward_models_loss_and_gradient_agree_with_trl(shared, start, tmp_path, backend, tokens):
    together = shared(preferences.recipe(**backend, micro_batch_tokens=tokens), start)
    preferences.assert_agrees_with_trl(together, tmp_path)


@pytest.mark.parametrize(
    ("train", "precision"),
    [(FSDP | FRUGAL, "float32"), (ZERO[1], "float32"), (ZERO[3] | FRUGAL, "float32"), (FSDP, "bfloat16")],
    ids=["fsdp-lora", "zero1", "zero3-lora", "fsdp-bfloat16"],
)
def test_two_ranks_train_assess_and_resume_a_reward_model_as_one_process_does(
    shared, start, tmp_path, train, precision
):
    store, rows, reward = open_store("store"), preferences.SAMPLES, {"loss": "reward", "batch_size": 2}
    tolerance = 1e-4 if precision == "float32" else 0.01
    alone = Trainer(recipe_for(start, reward | {"lora": train.get("lora")}, precision), start, tmp_path)
    together = shared(recipe_for(start, reward | train, precision), start)
    assert_same_steps(stage(together, rows), stage(alone, rows), tolerance)
    margins = [each.value for each in together.assess(rows)]
    assert margins == pytest.approx([each.value for each in alone.assess(rows)], abs=10 * tolerance)
    together.save_model(tmp_path / "out")
    assert preferences.margins_of(tmp_path / "out") == pytest.approx(margins, abs=tolerance)

    state = together.save_state(store, "state")
    second = stage(together, rows, steps_before=3)
    together.restore(store, state, 3)
    assert stage(together, rows, steps_before=3) == second


@pytest.mark.parametrize("backend", [FSDP, ZERO[3]], ids=["fsdp", "zero3"])
def test_two_ranks_share_out_the_rows_of_a_conversation_whose_history_is_rewritten(shared, start, tmp_path, backend):
    texts = [text for turn in range(6) for text in ("?", f"<think>{'hm' * 20}</think>{turn}")]
    rows = [oracles.conversation(0, *texts), oracles.conversation(1, *texts[:4])]
    alone = Trainer(recipe_for(start, {"micro_batch_tokens": 2048}), start, tmp_path)
    assert_same_steps(stage(shared(recipe_for(start, backend), start), rows), stage(alone, rows))


SKIPS_THE_LONG = """
import torch
from ratchet import Loss

class Mine(Loss):
    def compute(self, responses, batch):
        [response] = responses
        return -response.logprobs.sum() / batch.tokens if len(response.token_ids) < 30 else torch.tensor(0.0)
"""


def test_a_users_loss_may_be_constant_for_all_that_one_rank_has(shared, start, tmp_path):
    (tmp_path / "mine.py").write_text(SKIPS_THE_LONG)
    mine = {"loss": f"{tmp_path}/mine.py:Mine"}
    alone = Trainer(recipe_for(start, mine | {"micro_batch_tokens": 2048}), start, tmp_path)
    assert_same_steps(stage(shared(recipe_for(start, mine | FSDP), start)), stage(alone))


@pytest.mark.parametrize("more", [FRUGAL, {"offload": True}], ids=["lora", "offload"])
@pytest.mark.parametrize("backend", [FSDP, ZERO[3]], ids=["fsdp", "zero3"])
def test_on_two_ranks_the_reference_stays_the_starting_model(shared, start, tmp_path, backend, more):
    dpo = {"loss": "dpo", "learning_rate": 0.01, "lora": more.get("lora")}
    alone = Trainer(recipe_for(start, dpo), start, tmp_path)
    together = shared(recipe_for(start, dpo | backend | more), start)
    for steps_before in (0, 2, 4):
        assert_same_steps(*(stage(each, oracles.ANSWERS, steps_before) for each in (together, alone)), tolerance=1e-3)


# The budget makes each row a micro-batch, so ranks meet with images on one side only, on both, and on neither.
PICTURED = [
    sample(answer, number // 2, k=number % 2, beats=[1] * (1 - number % 2), advantage=1 - number % 2 * 2, images=images)
    for number, (answer, images) in enumerate(
        zip(
            ["yes", "no", "a <image> b", "<|image_pad|>", "text only", "t", "two of them", "2", "more text", "m"],
            [each for each in ([vision.WIDE], [vision.TALL], [], [vision.WIDE, vision.SQUARE], []) for _ in range(2)],
            strict=True,
        )
    )
]


@pytest.mark.parametrize(
    ("kind", "train"),
    [
        ("idefics3", FSDP | {"loss": "sft"}),
        ("qwen2_vl", FSDP | {"loss": "dpo", "freeze_vision": False, "gradient_checkpointing": True}),
        ("qwen3_vl", FSDP | {"loss": "grpo", "lora": {"rank": 3}}),
        ("llava", ZERO[2] | {"loss": "grpo", "freeze_vision": False}),
        ("idefics3", ZERO[3] | {"loss": "dpo"}),
        ("qwen2_vl", ZERO[3] | {"loss": "sft", "freeze_vision": False}),
    ],
    ids=lambda value: value if isinstance(value, str) else f"{value['backend']}-{value['loss']}",
)
def test_ranks_train_as_one_process_does_when_only_some_have_an_image(shared, tmp_path, kind, train):
    start, store = locate_model(str(vision.save(kind, tmp_path / kind))), open_store("store")
    train = train | {"batch_size": 3, "micro_batch_tokens": 30}
    alone = Trainer(recipe_for(start, train | {"backend": "single", "processes": 1}), start, tmp_path)
    together = shared(recipe_for(start, train), start)
    first = stage(together, PICTURED)
    assert_same_steps(first, stage(alone, PICTURED), tolerance=1e-3)
    state = together.save_state(store, "state")
    together.park()
    together.unpark()
    second = stage(together, PICTURED[::-1], len(first))
    assert_same_steps(second, stage(alone, PICTURED[::-1], len(first)), tolerance=1e-3)
    together.restore(store, state, len(first))
    assert stage(together, PICTURED[::-1], len(first)) == second
    assert together.save_model(tmp_path / "out")


@pytest.mark.parametrize("train", [FSDP, *ZERO.values()], ids=["fsdp", "zero1", "zero2", "zero3"])
def test_a_parameter_that_some_batches_do_not_reach_trains_and_resumes_as_in_one_process(shared, tmp_path, train):
    start, store = locate_model(str(expert.save(tmp_path / "start"))), open_store("store")
    recipes = [recipe_for(start, each).model_copy(update={"trust_remote_code": True}) for each in ({}, train)]
    alone, together = Trainer(recipes[0], start, tmp_path), shared(recipes[1], start)
    batches = [expert.REACHED, expert.NOT_REACHED, expert.REACHED]

    def three(trainer, before):
        return [step for number, rows in enumerate(batches, before) for step in stage(trainer, rows, number)]

    assert_same_steps(three(together, 0), three(alone, 0))
    state = together.save_state(store, "state")
    later = three(together, 3)
    assert_same_steps(later, three(alone, 3))
    together.restore(store, state, 3)
    assert three(together, 3) == later


def test_a_dead_rank_ends_the_stage_by_name_and_hangs_nothing(start):
    with ranks(start, FSDP) as together:
        together.begin(ROWS, 0, 0)
        both = sorted(workers(psutil.Process()), key=psutil.Process.create_time)[-2:]
        os.kill(next(each for each in both if each.environ()["RANK"] == "1").pid, signal.SIGKILL)
        with pytest.raises(WorkerDied, match=r"Rank 1 of the trainer was killed.*train\.micro_batch_tokens"):
            together.step(0)
        assert not running(both)


def test_a_rank_that_runs_out_of_memory_names_the_setting_and_hangs_nothing(start):
    with ranks(start, FSDP | {"batch_size": 4000, "micro_batch_tokens": 10**6}) as together:
        stage(together, ROWS[:2])
        together.begin([sample("x" * 200)] * 4000, 0, 0)
        both = sorted(workers(psutil.Process()), key=psutil.Process.create_time)[-2:]
        both[1].rlimit(psutil.RLIMIT_AS, (both[1].memory_info().vms + 150 * 2**20,) * 2)
        with pytest.raises(RatchetError, match=r"Out of memory.*Lower train\.micro_batch_tokens"):
            together.step(0)
        assert not running(both)


@pytest.mark.parametrize("train", [FSDP, ZERO[3]], ids=["fsdp", "zero3"])
def test_two_ranks_distil_as_a_direct_computation_does(shared, start, train):
    student = AutoModelForCausalLM.from_pretrained(start.path)
    options = {"loss": "distill", "distill": {"weight": 0.7}, "micro_batch_tokens": 8, "max_grad_norm": None}
    [step] = stage(shared(recipe_for(start, train | options), start), distilling.samples(student))
    loss, gradient = distilling.directly(student, weight=0.7)
    assert (step.loss, step.grad_norm) == pytest.approx((loss, gradient.norm().item()), rel=1e-5)
