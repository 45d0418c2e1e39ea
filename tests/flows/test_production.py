"""Whole runs as real processes, with a vLLM that Ratchet starts and with sharded trainers."""

import re
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from ratchet import open_run, run_recipe
from ratchet.store.journal import Journal
from ratchet.store.location import open_store
from tests.support import sockets, vllm
from tests.support.processes import running, wait_for, workers

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("prefect")]


@pytest.fixture
def managed(monkeypatch):
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
    return ["generate.engine=vllm", f"generate.vllm.command={vllm.program()}"]


@contextmanager
def started(recipe, overrides):
    """The run's process. Afterwards it must have completed on loopback alone, and left nothing running."""
    command = [sys.executable, "-m", "ratchet", "run", recipe, *(f"--set={each}" for each in overrides)]
    with Path("log").open("w") as log:
        process = psutil.Popen(command, stderr=log, stdout=subprocess.DEVNULL)
    try:
        with sockets.watched(process) as seen:
            yield process, seen
            family = set()
            while process.poll() is None:
                with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
                    family |= set(process.children(recursive=True))
                    process.wait(timeout=0.5)
    finally:
        if process.poll() is None:
            process.kill()
    assert process.returncode == 0, Path("log").read_text()
    assert not sockets.beyond_loopback(seen)
    wait_for(lambda: not running(family), seconds=10)


def committed(process, pattern):
    def there():
        assert process.poll() is None, Path("log").read_text()
        return len(list(Path("runs/demo/iterations").glob(pattern))) >= 2

    wait_for(there, seconds=600)


def assert_complete_with_every_row_once(rows):
    run = open_run("demo")
    status = run.status()
    assert (status["state"], status["baseline"]["reward"]) == ("complete", 0)
    assert status["iterations"][status["best"] - 1]["eval"]["reward"] == 1
    samples = run.table("samples").to_pylist()
    assert Counter(Counter((row["iteration"], row["draw"], row["k"]) for row in samples).values()) == {1: rows}
    return run


def test_vllm_with_fsdp_completes_though_the_server_and_a_rank_are_killed(recipe, managed, monkeypatch):
    monkeypatch.delenv("PREFECT_API_URL")  # so that it starts its own server, whose sockets are listed too
    train = ["train.backend=fsdp", "train.processes=2", "train.snapshot_minutes=0", "train.epochs=2"]
    overrides = [*managed, *train, "generate.vllm.concurrency=1", "generate.shard_size=4"]
    with started(recipe, overrides) as (process, seen):
        committed(process, "0002/generate/samples/*.parquet")
        family = process.children(recursive=True)
        next(member for member in family if "EngineCore" in " ".join(member.cmdline())).kill()
        committed(process, "0002/train/snapshot-*")
        next(each for each in workers(process) if each.environ().get("RANK") == "1").kill()

    for expected in ("ratchet run", "flows.application", "VLLM::", "RANK=0", "RANK=1"):
        assert any(expected in program for program in seen["127.0.0.1"]), (expected, seen)
    log = Path("log").read_text()
    assert log.count("vLLM is ready") == 2 and "has died" in log
    assert "Rank 1 of the trainer was killed" in log and "resumes from the snapshot" in log
    run = assert_complete_with_every_row_once(96)
    # The restarted server sampled from the trained weights: under the starting ones, 1 is twice as likely as 2.
    late = Counter(run.table("samples", 2)["response"].to_pylist()[24:])
    assert late["2"] > 2 * late["1"]
    trained = [entry for entry in Journal(open_store("runs") / "demo").entries if entry.kind == "trained"]
    assert trained[-1].steps == sum(2 * -(-entry.rows // 2) for entry in trained)


def test_online_grpo_with_two_vllm_replicas_zero_3_and_lora(recipe, managed):
    train = "train={loss: grpo, backend: deepspeed, processes: 2, lora: true, learning_rate: 0.01, batch_size: 8}"
    online = ["checkpoint_every=2", "select={method: groups}", train]
    with started(recipe, [*managed, *online, "generate.vllm.replicas=2", "generate.temperature=0.8"]):
        pass
    log = Path("log").read_text()
    assert log.count(" is ready") == 2
    assert all(re.match(r"\d\d:\d\d:\d\d  ", line) for line in log.splitlines()), "a library writes noise"
    run = assert_complete_with_every_row_once(96)
    # Both replicas got the first iteration's weights, though those were never stored.
    assert not list(Path("runs/demo/iterations/0001").rglob("*.safetensors"))
    assert set(run.table("steps")["iteration"].to_pylist()) == {1, 2}
    assert max(run.table("steps")["sampler_gap"].to_pylist()) < 1e-3
    # Its log-probs are after temperature, as the transformers engine's are.
    embedded = run_recipe(recipe, name="embedded", overrides=["iterations=1", "generate.temperature=0.8"])
    assert embedded.table("samples", 1)["seed"] == run.table("samples", 1)["seed"]
    ours, theirs = (
        {(row["draw"], row["response"]): row["logprobs"] for row in each.table("samples", 1).to_pylist()}
        for each in (embedded, run)
    )
    shared = ours.keys() & theirs.keys()
    assert len(shared) > 10
    for key in shared:
        assert theirs[key] == pytest.approx(ours[key], abs=1e-3)


def test_the_transformers_engine_with_a_sharded_trainer_on_s3_goes_on_with_one_process(recipe, s3):
    run_recipe(recipe, store=s3, overrides=["train.backend=fsdp", "train.processes=2", "iterations=1"])
    finished = len(Journal(open_store(s3) / "demo").entries)
    mixed, single = run_recipe(recipe, store=s3), run_recipe(recipe, name="single")
    later = Journal(open_store(s3) / "demo").entries[finished:]
    assert {entry.iteration for entry in later if entry.kind in ("shard", "trained")} == {2}
    assert mixed.table("samples")["token_ids"] == single.table("samples")["token_ids"]
    losses = [[each["stages"]["train"]["loss"] for each in run.status()["iterations"]] for run in (mixed, single)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)


def test_a_server_that_does_not_start_says_why_and_leaves_no_store(cli, recipe, managed, inline):
    overrides = [*managed, "generate.vllm.args=--max-model-len 99999"]
    shown = cli("run", recipe, *(f"--set={each}" for each in overrides), code=1)
    assert "vLLM did not start" in shown.err and "max_model_len (99999) is greater" in shown.err
    assert not Path("runs").exists()
