"""How many more steps an hour does `generate.ahead: 1` give, and does the model learn as well?

    taskset -c 0,1 python benchmarks/ahead.py FOLDER STORE [KEY=VALUE ...]

FOLDER holds train.jsonl and test.jsonl. Online GRPO runs with three seeds, with the lag and without, and every role
computes on one thread. Without the lag one worker does both jobs, so it has no weights to hand over. That baseline is
timed with the other core idle, and its other two seeds then run side by side. The only checkpoint is the last, and it
is tested whatever the gate says. Finished runs and tests are kept in the folder STORE, and are not made again.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean

import ratchet
from ratchet.flows.server import local_server
from ratchet.history.busy import timeline
from ratchet.history.state import State
from ratchet.store.entries import Update
from ratchet.store.journal import Journal
from ratchet.store.location import open_store

SEEDS = range(3)
SETTINGS = [
    "precision=bfloat16",
    "iterations=14",
    "checkpoint_every=1000",
    "data.prompts_per_iteration=8",
    "generate.n=8",
    "select.refill=null",
    "train.batch_size=64",
    "evaluate.gate='off'",
    "evaluate.sources.0.limit=8",
    "evaluate.test=[]",
]


def start(folder, store, overrides, ahead, seed):
    data = [f"{key}.sources.0.path={folder / 'train.jsonl'}" for key in ("data", "evaluate")]
    settings = [*SETTINGS, *data, *overrides, f"generate.ahead={ahead}", f"seed={seed}"]
    command = [sys.executable, "-m", "ratchet", "run", "grpo", "--name", name(ahead, seed), "--store", store]
    threads = {"OMP_NUM_THREADS": str(1 + ahead)}  # with the lag, the sampler and the trainer get half each
    return subprocess.Popen([*command, *(f"--set={each}" for each in settings)], env=os.environ | threads)


def name(ahead, seed):
    return f"ahead-{ahead}-seed-{seed}"


def accuracy(folder, store, recipe, run):
    if not (kept := Path(store, f"{run}.json")).exists():
        settings = {"precision": recipe.precision, "data.system": recipe.data.system}
        settings |= {"generate.max_new_tokens": recipe.generate.max_new_tokens}
        command = [sys.executable, "-m", "ratchet", "evaluate", folder / "test.jsonl", "--reward", "math", "--json"]
        command += ["--model", f"run:{run}@{recipe.iterations}", "--store", store]
        command += [f"--set={key}={value}" for key, value in settings.items()]
        kept.write_bytes(subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"}))
    return json.loads(kept.read_text())["reward"]


def share_of(since, until, intervals):
    return sum(max(min(end, until) - max(begin, since), 0) for begin, end in intervals) / (until - since)


def figures(store, ahead, seed):
    """The steady pace leaves out the first iteration, which nothing overlaps, and the last, with its checkpoint."""
    state = State().apply(Journal(open_store(store) / name(ahead, seed)).entries)
    times = timeline(state)
    first, *_, steady, last = (entry for entry in state.counting if isinstance(entry, Update))
    began, window = state.evaluated["eval", 0].time, [times.iterations[each.iteration] for each in (first, steady)]
    return {
        "steady": 3600 * (steady.steps - first.steps) / (steady.time - first.time).total_seconds(),
        "whole": 3600 * last.steps / (last.time - began).total_seconds(),
        "busy": [share_of(*window, times.lanes[role].model) for role in ("sampler", "trainer")],
    }


def main(folder, store, *overrides):
    folder, rounds = Path(folder).absolute(), [[(1, 0)], [(0, 0)], [(1, 1)], [(0, 1), (0, 2)], [(1, 2)]]
    with local_server() as url:
        os.environ["PREFECT_API_URL"] = url
        for together in rounds:
            runs = [start(folder, store, overrides, *each) for each in together]
            if {run.wait() for run in runs} != {0}:
                sys.exit("A run has failed.")
    found = {(ahead, seed): figures(store, ahead, seed) for ahead in (0, 1) for seed in SEEDS}
    test = partial(accuracy, folder, store, ratchet.load_recipe("grpo", [*SETTINGS, *overrides]))
    with ThreadPoolExecutor(2) as threads:
        accuracies = dict(zip(found, threads.map(test, [name(*each) for each in found]), strict=True))
    print("| `ahead` | Seed | Steps an hour, steady | With both ends | Sampler busy | Trainer busy | Accuracy |")
    print("|---|---|---|---|---|---|---|")
    for (ahead, seed), each in found.items():
        busy, right = " | ".join(f"{share:.0%}" for share in each["busy"]), accuracies[ahead, seed]
        print(f"| {ahead} | {seed} | {each['steady']:.0f} | {each['whole']:.0f} | {busy} | {right:.3f} |")
    ratios = [found[1, 0][pace] / found[0, 0][pace] for pace in ("steady", "whole")]
    means = [fmean(accuracies[ahead, seed] for seed in SEEDS) for ahead in (0, 1)]
    print("At seed 0 the lag gives {:.2f}x the steps an hour, and {:.2f}x with both ends.".format(*ratios))
    print("Mean accuracy is {:.3f} without the lag, and {:.3f} with it.".format(*means))


if __name__ == "__main__":
    main(*sys.argv[1:])
