"""Does a report stay small, and looking inside cheap, as a run grows?

    python benchmarks/large_report.py STORE [SAMPLES ...]

Writes a made-up GRPO run of each size into STORE, unless it is there: by default 100,000 and 1,000,000 samples, which
take 0.4 GB. Then it runs each command in a process of its own, and prints a row of a table. It fails if a report
reaches 5 MB. The made-up model pads its answers and loses its entropy, so the reports also show two warnings.
"""

import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ratchet.measures import Evaluation
from ratchet.recipe import load_settings
from ratchet.store.entries import Closed, Evaluated, Fingerprint, Opened, Shard, Trained, Updated, Verdict, Writer
from ratchet.store.journal import Journal
from ratchet.store.location import open_store
from ratchet.store.tables import TABLE_SPECS, to_parquet

N, SHARD, SHARDS_IN_AN_ITERATION, CHECKPOINT_EVERY, BATCH = 8, 1000, 5, 5, 100
PROMPTS = SHARD // N * SHARDS_IN_AN_ITERATION
SOURCE_ROWS = 100_000
chance = np.random.default_rng(0)


def answers(iteration, start, n, progress):
    """One shard. Rewards are graded, so that no two are alike."""
    draws = start + np.arange(SHARD) // n
    lengths = chance.integers(16, 48 + 96 * progress, SHARD)
    rewards = chance.normal(0, 0.3, SHARD) + lengths / 100
    rows = (iteration * PROMPTS + draws) % SOURCE_ROWS if n > 1 else draws
    offsets = np.concatenate([[0], lengths.cumsum()])
    columns = {
        "iteration": [iteration] * SHARD,
        "draw": draws,
        "k": np.arange(SHARD) % n,
        "source": ["made-up"] * SHARD,
        "prompt_id": [f"made-up:{row}" for row in rows],
        "prompt": [f"Question {row}" for row in rows],
        "response": ["word " * length for length in lengths],
        "finish_reason": ["stop"] * SHARD,
        "num_tokens": lengths,
        "token_ids": pa.ListArray.from_arrays(offsets, chance.integers(0, 50_000, offsets[-1], np.int32)),
        "logprobs": pa.ListArray.from_arrays(offsets, -chance.random(offsets[-1], np.float32)),
        "reward": rewards,
        "rewards": [f'{{"model": {reward}}}' for reward in rewards],
        "beats": [[]] * SHARD,
    }
    schema = pa.schema(TABLE_SPECS["examples"].columns)
    table = pa.table([columns.get(field.name, pa.nulls(SHARD, field.type)) for field in schema], schema=schema)
    sums = {"tokens": lengths.sum(), "finished": SHARD, "reward": rewards.sum(), "reward_squared": rewards @ rewards}
    return table, {name: float(value) for name, value in sums.items()}


def write_run(store, name, samples):
    journal, iterations = Journal(open_store(store) / name), max(samples // (SHARD * SHARDS_IN_AN_ITERATION), 1)

    def commit(entry):
        journal.append(entry, "writer")
        return entry.number

    def shards(tables, iteration, start, n, inputs):
        """Every answer is kept, so one file can stand for its samples, scores and examples."""
        rows, counts = answers(iteration, start, n, iteration / iterations)
        pq.write_table(rows, sink := pa.BufferOutputStream(), compression="zstd", use_dictionary=False)
        file = journal.folder.write(f"{tables[0]}/{iteration}-{start}.parquet", sink.getvalue().to_pybytes())
        where = {"iteration": iteration, "start": start, "stop": start + SHARD // n, "file": file, "rows": SHARD}
        for table in tables:
            inputs = [commit(Shard(table=table, counts=counts, inputs=inputs, seconds=1, **where))]
        return inputs, counts

    def evaluate(iteration, weights, best):
        inputs, counts = shards(["eval_samples", "eval_scores"], iteration, 0, 1, [weights])
        reward = counts["reward"] / SHARD
        figures = Evaluation(SHARD, reward, (reward - 0.02, reward + 0.02), 1.0, counts["tokens"] / SHARD, 0)
        gain = reward - best[0]
        judged = {"gain": gain, "interval": (gain - 0.03, gain + 0.03), "best": gain > 0, "accepted": True}
        verdict = Verdict(against=best[1], more_unscored=False, **judged) if iteration else None
        commit(Evaluated(iteration=iteration, split="eval", evaluation=figures, verdict=verdict, inputs=inputs))
        return max(best, (reward, iteration))

    sections = {
        "model": "made/up",
        "iterations": iterations,
        "data": {"sources": ["made-up"], "prompts_per_iteration": PROMPTS},
        "score": {"rewards": [{"kind": "model", "model": "made/up"}]},
        "select": {"method": "groups"},
        "train": {"loss": "grpo"},
        "evaluate": {"sources": ["made-up"]},
    }
    known = Fingerprint(location="made-up", digest="0" * 64, rows=SOURCE_ROWS)
    weights = commit(
        Opened(
            version="0",
            writer=Writer(id="writer", host="nowhere", pid=0),
            recipe=load_settings(sections, []).model_dump(mode="json"),
            fingerprints=dict.fromkeys(["model", "data.sources.0", "evaluate.sources.0"], known),
        )
    )
    best, count = evaluate(0, weights, (0.0, 0)), PROMPTS * N // BATCH
    for index in range(1, iterations + 1):
        inputs = [weights]
        for start in range(0, PROMPTS, SHARD // N):
            inputs += shards(["samples", "scores", "examples"], index, start, N, [weights])[0]
        entropy = chance.uniform(0.8, 1.2, count) * 0.005 ** (index / iterations)
        steps = [{"loss": chance.normal(), "entropy": each, "tokens": 64 * BATCH} for each in entropy]
        file = journal.folder.write(f"steps/{index}.parquet", to_parquet(steps))
        update = {"iteration": index, "inputs": inputs, "steps": index * count, "steps_file": file, "loss": 0}
        if index % CHECKPOINT_EVERY and index < iterations:
            weights = commit(Updated(**update))
        else:
            weights = commit(Trained(weights="0" * 64, model=[], resume_state=[], **update))
            best = evaluate(index, weights, best)
    commit(Closed(state="complete"))


def measure(*arguments):
    started = time.monotonic()
    child = subprocess.Popen([sys.executable, "-m", "ratchet", *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"ratchet {' '.join(arguments)} failed.")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return f"{usage.ru_utime + usage.ru_stime:.1f} | {time.monotonic() - started:.1f} | {peak / 1e6:.0f} MB"


def main(store, *sizes):
    print("| Samples | Command | CPU seconds | Seconds | Peak memory | Page |")
    print("|---|---|---|---|---|---|")
    for samples in map(int, sizes or [100_000, 1_000_000]):
        name = f"large-{samples}"
        if not Path(store, name).exists():
            # A child's peak memory counts from its parent's, so this process must stay small.
            writer = multiprocessing.get_context("spawn").Process(target=write_run, args=(store, name, samples))
            writer.start()
            writer.join()
        page = Path(store, f"{name}.html")
        costs = measure("report", name, "--store", store, "-o", str(page))
        print(f"| {samples:,} | `report` | {costs} | {page.stat().st_size / 1e6:.2f} MB |", flush=True)
        for command, *options in (["samples", "--json", "--min-reward", "2"], ["lineage"]):
            costs = measure(command, name, "--store", store, *options)
            print(f"| {samples:,} | `{' '.join([command, *options])}` | {costs} | |", flush=True)
        if page.stat().st_size >= 5e6:
            sys.exit(f"{page} is 5 MB or more.")


if __name__ == "__main__":
    main(*sys.argv[1:])
