"""`ratchet status` on a made-up online run of 10,000 journal entries, on SeaweedFS on loopback."""

import os
import statistics
import subprocess
import sys
from itertools import count, islice
from unittest.mock import patch

from s3fs import S3FileSystem

from benchmarks.peers.bench import Row
from ratchet import open_run
from ratchet.measures import Evaluation
from ratchet.recipe import load_settings
from ratchet.store.entries import Evaluated, File, Fingerprint, Opened, Shard, Trained, Updated, Verdict, Writer
from ratchet.store.journal import Journal
from ratchet.store.location import open_store
from tests.support.s3 import BUCKET, KEY, SECRET, seaweedfs

NAME, REPEATS = "long", 5
ENTRIES = 10_024
"""With as many outside a pack as there can be."""
SHARDS, PROMPTS, CHECKPOINT_EVERY = 6, 32, 5


def file(iteration, name):
    """Status reads no file, so none is stored."""
    return File(key=f"iterations/{iteration:04d}/stage/{name}-0123456789ab.parquet", size=10**6, sha256="0" * 64)


def shards(iteration, table, pieces):
    counts = {"tokens": 51_200, "finished": 250, "reward": 130, "reward_squared": 130, "mixed": 20, "all_right": 12}
    for start in range(0, pieces * PROMPTS, PROMPTS):
        where = {"iteration": iteration, "table": table, "start": start, "stop": start + PROMPTS}
        yield Shard(file=file(iteration, f"{table}/{start:06d}"), rows=256, counts=counts, inputs=[1, 2], **where)


def evaluation(iteration):
    yield from shards(iteration, "eval_samples", 1)
    yield from shards(iteration, "eval_scores", 1)
    figures = Evaluation(256, 0.5, (0.45, 0.55), 1.0, 200.0, 0)
    verdict = Verdict(against=0, gain=0, interval=(-0.1, 0.1), more_unscored=False, best=False, accepted=True)
    yield Evaluated(iteration=iteration, split="eval", evaluation=figures, verdict=verdict if iteration else None)


def entries():
    sections = {
        "model": "made/up",
        "iterations": 1000,
        "data": {"sources": ["made-up"], "prompts_per_iteration": PROMPTS},
        "score": {"rewards": [{"kind": "math"}]},
        "select": {"method": "groups"},
        "train": {"loss": "grpo"},
        "evaluate": {"sources": ["made-up"]},
    }
    yield Opened(
        version="0",
        writer=Writer(id="writer", host="nowhere", pid=0),
        recipe=load_settings(sections, []).model_dump(mode="json"),
        fingerprints={"model": Fingerprint(location="made/up", digest="0" * 40)},
    )
    yield from evaluation(0)
    for index in count(1):
        yield from shards(index, "prompts", 1)
        for table in ("samples", "scores", "examples"):
            yield from shards(index, table, SHARDS)
        update = {"iteration": index, "steps": 8 * index, "steps_file": file(index, "steps"), "loss": 0.1, "rows": 1536}
        if index % CHECKPOINT_EVERY:
            yield Updated(**update)
            continue
        model = [file(index, f"model/{part}") for part in range(8)]
        yield Trained(weights="0" * 64, model=model, resume_state=model, **update)
        yield from evaluation(index)


def rows(bench):
    found = bench.apart(long_run)
    yield Row(
        f"`status` on {ENTRIES:,} entries on S3", f"{found['seconds']:.1f} s, {found['requests']} requests", "", ""
    )


def long_run(bench):
    """The median of the command, from its start to its end."""
    with seaweedfs() as endpoint:
        os.environ |= {"AWS_ENDPOINT_URL": endpoint, "AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
        store, times = f"s3://{BUCKET}/status", []
        journal = Journal(open_store(store) / NAME)
        for entry in islice(entries(), ENTRIES):
            journal.append(entry, "writer")
        with patch.object(S3FileSystem, "get_s3", autospec=True, side_effect=S3FileSystem.get_s3) as before_each:
            open_run(NAME, store).status()
        for _ in range(REPEATS):
            with bench.timed() as watch:
                command = [sys.executable, "-m", "ratchet", "status", NAME, "--store", store]
                subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
            times.append(watch.seconds)
    return {"seconds": statistics.median(times), "requests": before_each.call_count}
