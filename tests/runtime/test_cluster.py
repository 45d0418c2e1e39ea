"""A real Ray cluster of two nodes, each with one logical GPU. They see neither each other's files nor the tests'."""

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from ipaddress import ip_address
from itertools import count
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import ratchet
from ratchet import InputError, RatchetError
from ratchet.models.locate import locate_model
from ratchet.runtime.gpus import ROLES
from ratchet.runtime.replicas import Replicas
from ratchet.runtime.sampler_client import SamplingJob
from ratchet.runtime.workers import start_workers
from ratchet.store.journal import Journal
from ratchet.store.location import open_store
from ratchet.workers.worker import NodeLost, Worker, WorkerStuck
from tests.support import extending
from tests.support.cluster import QUIET, ray_nodes
from tests.support.data import draw, read_rows, sample, settings, write_rows
from tests.support.distilling import one_by_one
from tests.support.episodes import PICKS, write_code
from tests.support.phases import with_phases
from tests.support.processes import free_ports, running, wait_for
from tests.support.proxy import FaultyProxy
from tests.support.s3 import SECRET
from tests.support.workers import named

pytestmark = pytest.mark.slow

REWARD = """
import json, os, time
from pathlib import Path
from grading.digits import is_right

def reward(response, answer):
    time.sleep(600 * (response == "hang"))
    return json.loads(Path(__file__).with_name("prize.json").read_text()) * is_right(response, answer)

def key():
    return float(os.environ["GRADER_KEY"])
"""


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    """The head has no CPU to give, so rewards run on the node that can be killed."""
    with pytest.MonkeyPatch.context() as patch, ray_nodes(hidden=[tmp_path_factory.getbasetemp()]) as nodes:
        for name, value in QUIET.items():
            patch.setenv(name, value)
        patch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("flow")))
        nodes.add("head", gpus=1, cpus=0)
        nodes.add("second", gpus=1, cpus=1)
        yield nodes


@pytest.fixture(autouse=True)
def _reward_files(tmp_path):
    (tmp_path / "grading").mkdir()
    (tmp_path / "grading/__init__.py").touch()
    (tmp_path / "grading/digits.py").write_text("def is_right(response, answer):\n    return response == answer\n")
    (tmp_path / "prize.json").write_text("1")
    (tmp_path / "mine.py").write_text(REWARD)


def on_ray(nodes, *overrides, function="reward"):
    reward = {"kind": "python", "function": f"{Path.cwd()}/mine.py:{function}", "timeout": 2}
    return settings(*overrides, ray={"address": nodes.address, "reward_files": "*.json"}, score={"rewards": [reward]})


def is_loopback(address):
    ip = ip_address(address.ip)
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


def test_two_ranks_on_two_nodes_train_on_pairs_and_measure_them_as_one_process_does(
    nodes, recipe, s3, prefect, monkeypatch
):
    monkeypatch.setattr("ratchet.tasks.artifacts.publish", lambda *_: None)
    for name in ("train.jsonl", "valid.jsonl"):
        write_rows(name, [row | {"chosen": "2", "rejected": "13"[n % 2]} for n, row in enumerate(read_rows(name))])
    job = ["generate={by: data}", "score.rewards=[]", "data.rows_per_iteration=16"]
    job += ["train={loss: dpo, learning_rate: 1e-4, batch_size: 8}"]
    spread = ["device=auto", "train.backend=fsdp", f"ray={{address: '{nodes.address}', variables: [OMP_NUM_THREADS]}}"]
    runs = [ratchet.run_recipe(recipe, name=f"on-{len(more)}", store=s3, overrides=job + more) for more in (spread, [])]
    losses = [run.table("steps")["loss"].to_pylist() for run in runs]
    accuracies = [[each["eval"]["accuracy"] for each in run.status()["iterations"]] for run in runs]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4) and accuracies[0] == accuracies[1] == [1, 1]


def test_a_run_that_loses_two_nodes_gives_the_local_runs_samples_and_weights(
    nodes, recipe, s3, prefect, monkeypatch, capfd, request, tmp_path
):
    # Iteration 1 hands its weights over without a checkpoint.
    job = ["iterations=3", "checkpoint_every=2", "evaluate.gate=off", "generate.shard_size=4"]
    job += ["score.rewards=[{kind: python, function: 'mine.py:reward'}]", "train={learning_rate: 1e-4, batch_size: 4}"]
    spread = ["device=auto", "train.backend=fsdp", "train.snapshot_minutes=0"]
    spread += [f"ray={{address: '{nodes.address}', samplers: 2, reward_files: '*.json', variables: [OMP_NUM_THREADS]}}"]
    append, sampled, seen = Journal.append, count(1), {}

    def commit_and_break_things(journal, entry, writer):
        append(journal, entry, writer)
        if (entry.kind, getattr(entry, "table", ""), getattr(entry, "iteration", 0)) == ("shard", "samples", 1):
            if (number := next(sampled)) == 1:
                seen["ranks"] = [{each.environ().get("RANK") for each in nodes.workers(name)} for name in nodes.names]
                sockets = [each for process in nodes.processes() for each in process.net_connections()]
                seen["addresses"] = {end for each in sockets for end in (each.laddr, each.raddr) if end}
                nodes.kill("second")
            elif number == 12:  # so the one replica that was left has done the rest
                nodes.add("third", gpus=1, cpus=1)
        elif entry.kind == "snapshot" and entry.iteration == 2 and "snapshot" not in seen:
            seen["snapshot"] = entry.steps
            nodes.kill("third")
            nodes.add("fourth", gpus=1, cpus=1)
        elif entry.kind == "closed":
            seen["models"] = [len(list(nodes.disk(name).rglob("config.json"))) for name in nodes.names]

    proxy = FaultyProxy(os.environ["AWS_ENDPOINT_URL"])
    request.addfinalizer(proxy.close)
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "append", commit_and_break_things)
        patch.setattr("ratchet.tasks.artifacts.publish", lambda *_: None)
        far = ratchet.run_recipe(ratchet.load_recipe(recipe, job + spread), name="far", store=s3)
    out, log = capfd.readouterr()
    downloads = [times for path, times in proxy.downloads.items() if path.endswith("/model.safetensors")]
    request.getfixturevalue("bare")
    near = ratchet.run_recipe(ratchet.load_recipe(recipe, job), name="near", store="store")

    assert far.status()["state"] == "complete"
    for iteration in (1, 2, 3):
        found, expected = (run.table("scores", iteration).drop_columns("logprobs") for run in (far, near))
        assert found.num_rows == 48 and found.to_pylist() == expected.to_pylist()
    for run in (far, near):
        run.export(tmp_path / run.name, iteration=3)
    start, found, expected = (flat(each) for each in (ratchet.load_recipe(recipe).model, "far", "near"))
    assert (found - expected).norm() < 0.01 * (expected - start).norm()

    assert sorted(seen["ranks"], key=lambda ranks: "1" in ranks) == [{"0", None}, {"1", None}]
    assert log.count("The surviving replicas take over") == log.count("Trying again") == 1
    assert f"Training resumes from the snapshot at step {seen['snapshot']}." in log and not out
    assert seen["models"] == [3, 3]  # the starting model and the last two
    # The starting model once for each of four nodes' rank and sampler; the last for the node that did not save it.
    assert (downloads[0], downloads[-1]) == (4, 1) and len(downloads) == 4
    assert all(map(is_loopback, seen["addresses"]))
    store = open_store(s3)
    assert not store.sizes("far/handover") and not nodes.workers()
    logs = [path.read_bytes() for path in nodes.folder.rglob("*") if path.is_file()]
    assert not any(SECRET.encode() in each for each in (*logs, *store.read(list(store.sizes("far")))))
    assert SECRET not in log


ECHO = """
import os, pathlib, time

class Echo:
    def load(self, signal):
        if "doubled" in os.environ["NODE"] and signal:
            pathlib.Path(signal).touch()
            time.sleep(600)
    def sample(self, shards):
        for shard in shards:
            time.sleep(600 * ("doubled" in os.environ["NODE"] and shard > 3))
            yield shard
"""


def test_a_users_loss_and_selector_run_ahead_on_nodes_that_do_not_have_their_files(nodes, recipe, s3, prefect):
    extending.write_files()
    for name in ("losses.py", "selection.py"):
        extending.append(name, "from grading.digits import is_right")
    extending.append("selection.py", ON_A_NODE)
    job = [*extending.OVERRIDES, "select.method=selection.py:OnANode", "train.batch_size=8"]
    job += ["iterations=3", "checkpoint_every=3", "generate.ahead=1"]
    job += [f"ray={{address: '{nodes.address}', reward_files: '*.json', variables: [OMP_NUM_THREADS]}}"]
    job += ["device=auto", "ray.wait_minutes=1"]  # trainer and sampler take a GPU each, and leave the selector the CPU
    run = ratchet.run_recipe(recipe, overrides=job, store=s3)
    assert run.table("examples").num_rows and all(0 < each < 1 for each in run.table("steps")["gate"].to_pylist())
    assert [each["stages"]["generate"]["sampled_by"] for each in run.status()["iterations"]] == [[0], [0], [1]]


def test_a_phase_starts_from_the_one_before_on_nodes_that_see_only_the_store(nodes, recipe, s3, bare):
    ray = {"address": nodes.address, "variables": ["OMP_NUM_THREADS"], "wait_minutes": 1}
    second = {"name": "b", "ray": ray, "device": "auto", "select": {"min_reward": 0}}
    a, b = ratchet.run_recipe(with_phases(recipe, {"name": "a"}, second, iterations=1), store=s3).status()["phases"]
    assert b["baseline"]["reward"] == a["iterations"][0]["eval"]["reward"] > a["baseline"]["reward"]
    assert b["iterations"][0]["weights"] and not open_store(s3).sizes("job/handover")


def test_a_teacher_gets_a_node_and_its_model_from_the_store(nodes, tiny_model, s3):
    teacher = shutil.copytree(tiny_model, Path("teacher").absolute())
    recipe = on_ray(nodes, f"model={tiny_model}", f"teacher.model={teacher}", "train.loss=distill")
    folders = {name: locate_model(name) for name in (recipe.model, recipe.teacher.model)}
    with start_workers(recipe, folders, ["teacher"], open_store(s3)) as workers:
        [taught] = workers.scorer.with_teacher_logprobs([sample(prompt_token_ids=[0, 9], token_ids=[7, 1])])
        assert nodes.workers()
    expected = one_by_one(AutoModelForCausalLM.from_pretrained(teacher), [([0, 9], [7, 1])])
    assert taught.teacher_logprobs == pytest.approx(expected.tolist(), abs=1e-5)


def test_tools_and_an_environment_run_on_nodes_that_do_not_have_their_files(nodes, tiny_model, s3):
    write_code(PICKS, "picks.py")
    write_code(TOOL_ON_A_NODE, "prizes.py")
    code = "generate={environment: 'picks.py:Picks', tools: ['prizes.py:prize'], n: 1, max_new_tokens: 2}"
    recipe = on_ray(nodes, f"model={tiny_model}", code, "ray.reward_files=prize.json")
    with start_workers(recipe, {recipe.model: locate_model(recipe.model)}, ["sampler"], open_store(s3)) as workers:
        [outcome] = workers.sampler.sample(SamplingJob([[draw(row={"again": 1})]], recipe.generate, 0))
    assert [(each.turns, each.tools[0]["function"]["name"]) for each in outcome.kept] == [(3, "prize")]


TOOL_ON_A_NODE = """
import os
from pathlib import Path

assert __file__.startswith(os.environ["RATCHET_NODE_SCRATCH"]) and Path(__file__).with_name("prize.json").exists()

def prize():
    'Names it.'
"""
ON_A_NODE = """
import os
from pathlib import Path

class OnANode(MedianBaseline):
    def select(self, group, rng):
        assert __file__.startswith(os.environ["RATCHET_NODE_SCRATCH"])
        assert Path(__file__).with_name("prize.json").exists()
        return super().select(group, rng)
"""


def test_losing_a_node_with_several_replicas_costs_no_shard(nodes, monkeypatch, caplog):
    from ratchet.runtime.cluster import _connected
    from ratchet.workers.actor_slots import ActorSlots
    from ratchet.workers.remote import RemoteProcesses

    (nodes.folder / "echo.py").write_text(ECHO)

    def add_node(name):
        with monkeypatch.context() as patch:
            patch.setenv("NODE", name)
            nodes.add(name, gpus=2, cpus=0)

    def start(index):
        [claim] = seats.take([names[index]]).values()
        processes = partial(RemoteProcesses, seats, [(claim, [])], lent={"NODE": ""}, pack=pickle.dumps)
        where = {"environment": {"PYTHONPATH": str(nodes.folder)}, "launch": lambda _, given: processes(given)}
        return Worker("sampler", named("echo:Echo"), **where)

    def placed():
        taken = seats.take(names, enough=any)
        return [index for index, name in enumerate(names) if name in taken]

    add_node("doubled")
    names = [f"replica {index}" for index in range(4)]
    with _connected(nodes.address), ThreadPoolExecutor(1) as beside:
        seats = ActorSlots(dict.fromkeys(names, 1), wait_minutes=2)
        try:
            replicas = Replicas(start, placed)
            shards = replicas.remote.sample(range(12))
            first = [next(shards) for _ in range(4)]
            nodes.kill("doubled")
            assert [*first, *shards] == list(range(12))

            add_node("doubled-again")
            seats.take(names)
            loading = beside.submit(replicas.remote.load, str(signal := nodes.folder / "loading"))
            wait_for(signal.exists)
            nodes.kill("doubled-again")
            loading.result()
            assert list(replicas.remote.sample(range(12))) == list(range(12))
            assert caplog.text.count("are lost") == 2 and "was killed" not in caplog.text

            shards = replicas.remote.sample(range(12))
            next(shards)
            for claim in seats.take(names, enough=any).values():  # as the trainer would, had it seen them go first
                seats.lose(claim)
            assert not replicas.alive
            for use in (lambda: list(shards), lambda: list(replicas.remote.sample([0])), replicas.remote.park):
                with pytest.raises(NodeLost):
                    use()
        finally:
            seats.leave()


def flat(folder):
    return torch.cat([each.flatten() for _, each in sorted(load_file(Path(folder, "model.safetensors")).items())])


def test_a_reward_that_hangs_costs_its_row_and_a_frozen_worker_is_named(nodes, s3):
    recipe = on_ray(nodes, "device=cpu", "stuck_after_minutes=0.1")
    with start_workers(recipe, {}, ["scorer"], open_store(s3)) as workers:
        scored = workers.scorer.score([sample(text, answer="2") for text in ("2", "hang", "3")], recipe.score.rewards)
        assert [each.reward for each in scored] == [1, None, 0] and scored[1].unscored.startswith("timeout")
        [worker] = nodes.workers()
        assert "OMP_NUM_THREADS" not in worker.environ()  # as on the node, whatever Ray gives its actors
        worker.suspend()
        with pytest.raises(WorkerStuck, match=r"no progress in prepare\(\).*suspended"):
            workers.scorer.score([sample()], recipe.score.rewards)
        assert not running([worker])


def test_a_concurrent_reward_forks_on_its_node_and_is_not_stuck_while_it_waits(nodes, s3):
    own = ("concurrency=3", "timeout=8", "on_timeout=-1")
    recipe = on_ray(nodes, "device=cpu", "stuck_after_minutes=0.1", *(f"score.rewards.0.{each}" for each in own))
    with start_workers(recipe, {}, ["scorer"], open_store(s3)) as workers:
        scored = workers.scorer.score([sample(text, answer="2") for text in ("hang", "2", "3")], recipe.score.rewards)
        assert [each.reward for each in scored] == [-1, 1, 0]
        processes = nodes.workers()
        assert len(processes) == 3  # the worker, and the forks that did not hang
    assert not running(processes)


def test_workers_get_the_named_variables_and_go_with_their_scratch_when_the_flow_is_killed(nodes, s3):
    flow = (
        "import sys; from ratchet.recipe import Recipe; from ratchet.runtime.workers import start_workers\n"
        "from ratchet.store.location import open_store; from tests.support.data import draw, sample\n"
        "recipe = Recipe.model_validate_json(sys.argv[1])\n"
        "with start_workers(recipe, {}, ['scorer'], open_store(sys.argv[2])) as workers:\n"
        "    print(workers.scorer.score([sample()], recipe.score.rewards)[0].reward, file=sys.__stdout__, flush=True)\n"
        "    input()"
    )
    recipe = on_ray(nodes, "device=cpu", "ray.variables=[GRADER_KEY]", "ray.address=auto", function="key")
    command = [sys.executable, "-c", flow, recipe.model_dump_json(), s3]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": Path(__file__).parents[2]}
    variables = {"GRADER_KEY": "7", "RAY_ADDRESS": nodes.address}  # the second as in a job that is submitted to Ray
    with subprocess.Popen(command, env=os.environ | variables, **options) as process:
        assert process.stdout.readline() == b"7.0\n"
        [worker] = nodes.workers()
        actor, scratch = worker.parent(), list(nodes.disk(nodes.names[-1]).glob("ratchet-*"))
        process.kill()
    assert scratch and actor.cmdline()[0].startswith("ray::NodeActor")
    wait_for(lambda: not running([worker, actor]) and not any(folder.exists() for folder in scratch))


def test_a_store_in_a_folder_that_a_node_lacks_is_refused(nodes):
    recipe = on_ray(nodes, "device=cpu")
    with (
        start_workers(recipe, {}, ["scorer"], open_store("store")) as workers,
        pytest.raises(InputError, match="Use an s3://"),
    ):
        workers.prepare(recipe.score.rewards, weights=True)


def test_an_address_that_is_no_cluster_is_refused():
    with pytest.raises(InputError, match="Ray Client is not supported"):
        settings("ray.address=ray://127.0.0.1:10001")
    recipe = settings(f"ray.address=127.0.0.1:{free_ports(1)[0]}")
    with (
        pytest.raises(InputError, match="Cannot join the Ray cluster"),
        start_workers(recipe, {}, ROLES, open_store("store")),
    ):
        pass


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        (["train={backend: fsdp, processes: 3}"], InputError, "needs 3 GPUs, and only 2"),
        (["generate={engine: vllm, vllm: {tensor_parallel_size: 2}}"], InputError, "2 GPUs in one node.*largest has 1"),
        (
            ["generate={engine: vllm, vllm: {tensor_parallel_size: 2}}", "ray.gpus=2", "ray.wait_minutes=0.005"],
            RatchetError,
            r"no room .* \(2 GPUs in one node\)",
        ),
    ],
)
def test_a_cluster_that_cannot_place_a_role_says_so(nodes, overrides, error, message):
    recipe = on_ray(nodes, *overrides)
    with pytest.raises(error, match=message), start_workers(recipe, {}, ROLES, open_store("store")) as workers:
        workers.prepare(recipe.score.rewards, weights=True)
