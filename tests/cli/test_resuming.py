"""`generate` and `score` keep their finished shards beside the output."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from ratchet.errors import RatchetError
from ratchet.runtime.sampler_client import SamplerClient
from tests.support.data import read_rows, write_rows
from tests.support.processes import running, wait_for

REWARD = """
import pathlib, time

def value(response):
    while response == "5" and pathlib.Path("hold").exists():
        time.sleep(0.01)
    with open("scored", "a") as log:
        print(response, file=log)
    return None if pathlib.Path("broken").exists() and int(response) > 1 else int(response) / 3
"""
SCORE = ["score", "in.jsonl", "--reward", "python:r.py:value", "-o", "out.jsonl", "--set", "generate.shard_size=2"]


def kept(output="out.jsonl"):
    return sorted(Path().glob(f".{output}.shards/*/*.json.gz"))


@pytest.fixture
def answers():
    Path("r.py").write_text(REWARD)
    write_rows("in.jsonl", [{"prompt": "Q", "response": str(number)} for number in range(8)])


@pytest.fixture
def sampler(inline, monkeypatch):
    """Records the draws that are sampled, and fails when `sampler.lasts` of them have been."""
    sample = SamplerClient.sample

    def watched(client, job):
        shards = list(job.shards)
        for shard, outcome in zip(shards, sample(client, replace(job, shards=shards)), strict=True):
            if len(watched.draws) == watched.lasts:
                raise RatchetError("The sampler is gone.")
            watched.draws += [each.draw for each in shard]
            yield outcome

    watched.draws, watched.lasts = [], None
    monkeypatch.setattr(SamplerClient, "sample", watched)
    return watched


@pytest.fixture
def generate(cli, tiny_model, sampler):
    """Runs `generate`, and returns the draws that it sampled."""
    shutil.copytree(tiny_model, "model")
    write_rows("in.jsonl", [{"prompt": "x" * 300 if number == 1 else f"Pick {100 + number}"} for number in range(6)])

    def run(*more, lasts=None, output="out.parquet"):
        sampler.draws, sampler.lasts = [], lasts
        small = ["--set", "generate={n: 2, max_new_tokens: 3, shard_size: 4}"]
        run.result = cli("generate", "in.jsonl", "--model", "model", "-o", output, *small, *more, code=int(bool(lasts)))
        return sampler.draws

    return run


def test_a_stopped_generate_samples_only_the_rest_and_writes_the_same_bytes(generate):
    generate(output="whole.parquet")
    assert generate(lasts=4) == [0, 1, 2, 3]
    assert not Path("out.parquet").exists()
    assert generate() == [4, 5]
    assert "10 rows written to out.parquet; dropped 2 prompt_too_long" in generate.result.out
    assert Path("out.parquet").read_bytes() == Path("whole.parquet").read_bytes()
    assert not list(Path().glob(".*"))


def test_a_damaged_shard_alone_is_made_again_also_at_another_shard_size(generate):
    generate(lasts=4)
    first = kept("out.parquet")[0]
    first.write_bytes(first.read_bytes()[:-9])
    assert generate("--set", "generate.shard_size=2") == [0, 1, 4, 5]
    assert "cannot be read" in generate.result.err


@pytest.mark.parametrize("change", ["row", "model", "seed=1", "generate.temperature=0.5", "data.system=Hi"])
def test_shards_of_another_job_are_not_used(generate, change):
    generate(lasts=2)
    if change == "row":
        write_rows("in.jsonl", [{"prompt": "Pick 999"}, *read_rows("in.jsonl")[1:]])
    elif change == "model":
        Path("model/generation_config.json").write_text(json.dumps({"eos_token_id": 3}))
    assert generate(*(["--set", change] if "=" in change else [])) == [0, 1, 2, 3, 4, 5]
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize(
    ("mend", "scored_again"), [("cause", "234567"), ("limit", ""), ("function and limit", "01234567")]
)
def test_after_too_many_failures_only_what_must_be_is_scored_again(cli, inline, answers, mend, scored_again):
    Path("broken").touch()
    cli(*SCORE, code=1)
    Path("scored").write_text("")
    Path("broken").unlink()
    Path("r.py").write_text(REWARD + "# edited" * ("function" in mend))
    cli(*SCORE, *(["--set", "score.max_unscored=1"] if "limit" in mend else []))
    assert "".join(Path("scored").read_text().split()) == scored_again


@pytest.mark.slow
def test_a_killed_score_keeps_its_finished_shards(cli, answers):
    Path("hold").touch()
    with subprocess.Popen([sys.executable, "-m", "ratchet", *SCORE]) as process:
        try:
            wait_for(lambda: len(kept()) == 2 and "4" in Path("scored").read_text())
            family = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.kill()
    Path("scored").write_text("")
    wait_for(lambda: not running(family))
    Path("hold").unlink()
    assert "Resuming: 4 of 8" in cli(*SCORE).err
    assert Path("scored").read_text().split() == list("4567")
    assert [row["reward"] for row in read_rows("out.jsonl")] == [number / 3 for number in range(8)]
    assert not list(Path().glob(".*"))
