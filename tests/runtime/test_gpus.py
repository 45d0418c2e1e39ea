import pytest

from ratchet import InputError
from ratchet.models.locate import ModelFolder
from ratchet.records import Outcome
from ratchet.runtime.gpus import ROLES, assign_gpus
from ratchet.runtime.sampler_client import SamplingJob
from ratchet.runtime.weights import Weights
from ratchet.runtime.workers import start_workers
from ratchet.score.neural import engine_recipe
from ratchet.score.reward import Score
from tests.support.data import sample, settings

VLLM, FSDP = "generate.engine=vllm", "train.backend=fsdp"
REWARD_MODEL = "score.rewards=[{kind: model, model: org/rm}]"
JUDGE = "score.rewards=[{kind: judge, model: org/rm, engine: vllm}]"
ELSEWHERE = "score.rewards.0.url=http://127.0.0.1:1"


@pytest.mark.parametrize(
    ("visible", "overrides", "trainer", "sampler", "scorer"),
    [
        ("ab", [], "a", "a", ""),
        ("a", [VLLM, REWARD_MODEL], "a", "a", "a"),
        ("abc", [VLLM, REWARD_MODEL], "a", "b", "c"),
        ("abcd", [VLLM, FSDP, "generate.vllm.replicas=4"], "abcd", "abcd", ""),
        ("abcd", [VLLM, FSDP, "train.processes=2", "generate.vllm.tensor_parallel_size=2"], "ab", "cd", ""),
        ("abcd", [VLLM, FSDP, "gpus.sampler=[0, 1]"], "cd", "ab", ""),
        ("ab", [VLLM, FSDP, "generate.vllm.url=http://127.0.0.1:1"], "ab", "", ""),
        ("abc", [FSDP, "train.processes=2"], "ab", "c", ""),
        ("ab", [VLLM, "device=cpu"], "", "", ""),
        ("abcd", [VLLM, REWARD_MODEL, "gpus.scorer=[0, 1]"], "c", "d", "ab"),
        ("ab", [VLLM, JUDGE, "gpus.scorer=[0, 1]"], "a", "a", "ab"),
        ("abc", [VLLM, JUDGE, ELSEWHERE], "a", "b", ""),
        ("abc", [VLLM, REWARD_MODEL, ELSEWHERE], "a", "b", ""),
    ],
)
def test_each_role_gets_gpus_of_its_own_where_there_are_enough(visible, overrides, trainer, sampler, scorer):
    layout = assign_gpus(settings(*overrides), ROLES, list(visible))
    assert layout.gpus == {"trainer": list(trainer), "sampler": list(sampler), "scorer": list(scorer), "teacher": []}
    assert layout.ranks == max(len(trainer), 1)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([FSDP, "train.processes=3"], "needs 3 GPUs, and only 2"),
        (["gpus.trainer=[2]"], "names GPU 2"),
        (["teacher.model=org/big", "gpus.teacher=[0, 1]"], "a teacher on transformers needs 1"),
        ([VLLM, "gpus.sampler=[0]", "generate.vllm.tensor_parallel_size=2"], "names 1 GPUs.*needs 2"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        assign_gpus(settings(*overrides), ROLES, ["0", "1"])


@pytest.mark.parametrize(
    ("visible", "overrides", "trainer", "teacher"),
    [
        ("a", [], "a", "a"),
        ("ab", [], "a", "b"),
        ("abc", [VLLM, REWARD_MODEL], "a", "b"),
        ("abcd", [FSDP, "teacher.engine=vllm", "gpus.teacher=[0, 1]"], "cd", "ab"),
        ("ab", [FSDP, "teacher.url=http://127.0.0.1:1", "gpus.teacher=[0]"], "ab", ""),
    ],
)
def test_a_local_teacher_gets_a_free_gpu_or_the_samplers(visible, overrides, trainer, teacher):
    layout = assign_gpus(settings("teacher.model=org/big", *overrides), ROLES, list(visible)).gpus
    assert (layout["trainer"], layout["teacher"]) == (list(trainer), list(teacher))


def test_a_rewards_server_shares_the_scorers_memory_and_takes_no_arguments_of_the_policys():
    recipe = settings(
        "generate.vllm={args: --max-model-len 99, command: /opt/vllm, gpu_memory_utilization: 0.9}",
        "score.rewards=[{kind: judge, model: org/j, engine: vllm, vllm_args: --seed 1}, {kind: model, model: org/rm}]",
    )
    own = engine_recipe(recipe.score.rewards[0], recipe, gpus=2).generate.vllm
    assert (own.command, own.args) == ("/opt/vllm", ["--seed", "1"])
    assert (own.tensor_parallel_size, own.gpu_memory_utilization) == (2, 0.45)


@pytest.mark.parametrize(("gpus", "reward"), [(1, REWARD_MODEL), (1, JUDGE), (4, REWARD_MODEL)])
def test_roles_take_turns_on_a_shared_gpu_and_stay_loaded_on_their_own(monkeypatch, tmp_path, gpus, reward):
    on_gpu, most_at_once, parked = {}, [], []

    class Recorder:
        def __init__(self, role, build, environment, **options):
            self.alive, self.remote, self.calls = True, self, object()
            self._role, self._gpu = role, environment["CUDA_VISIBLE_DEVICES"]

        def park(self):
            parked.append(on_gpu.pop(self._role))

        def __getattr__(self, method):
            def call(*arguments):
                on_gpu[self._role] = self._gpu
                most_at_once.append(0 if method == "stop" else list(on_gpu.values()).count(self._gpu))
                return {"score": [Score(1)], "logprobs": [[-1.0]]}.get(method, [Outcome()])

            return call

    for module in ("runtime.launcher", "runtime.pool", "runtime.reward_worker"):
        monkeypatch.setattr(f"ratchet.{module}.Worker", Recorder)
    monkeypatch.setattr("ratchet.runtime.workers.visible_gpus", lambda: list("abcd"[:gpus]))
    recipe = settings(VLLM, reward, "teacher.model=org/rm", model="org/model")
    with start_workers(
        recipe, {name: ModelFolder(name, tmp_path) for name in ("org/model", "org/rm")}, ROLES
    ) as workers:
        for _ in range(2):
            list(workers.sampler.sample(SamplingJob([[]], recipe.generate, 0)))
            workers.scorer.score([sample()], recipe.score.rewards)
            workers.scorer.with_teacher_logprobs([sample(token_ids=[5])])
            workers.weights.load_trainer(Weights(), to_change=True)
    assert max(most_at_once) == 1
    assert len(parked) == (7 if gpus == 1 else 0)
