"""The proven gate on a real model: it promotes a gain, survives a kill, and a guard stops a regression.

    python benchmarks/gate_real.py word-sums FOLDER [gain:SEED | kill | guard ...]

Each case is one iteration of rejection sampling on SmolLM2-135M-Instruct. The gate uses the task's 200 test problems.
`kill` sends SIGKILL in the middle of the second wave, resumes, and compares the verdict with that of `gain:0`.
`guard` mixes in bare numbers as responses. The gate pays for brevity on 80 of the problems, and guards accuracy on 120.
"""

import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import yaml

from ratchet import RatchetError, open_run, run_recipe

REWARDS = """
def brief(response):
    return -len(response) / 1000


def terse(response):
    return len(response.split()) <= 10
"""


def recipe(task, folder, seed=0, guarded=False):
    settings = {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "seed": seed,
        "iterations": 1,
        "data": {"sources": [str(task / "train.jsonl")], "prompts_per_iteration": 48, "system": "Answer briefly."},
        "generate": {"n": 4, "temperature": 0.6, "max_new_tokens": 48, "shard_size": 32},
        "score": {"rewards": [{"kind": "math", "sources": ["train", "test"]}]},
        "select": {"min_reward": 0.5, "top_k": 2},
        "train": {"learning_rate": 3e-5, "batch_size": 8},
        "evaluate": {"sources": [str(task / "test.jsonl")], "gate": "proven"},
    }
    if guarded:
        train, test = ((task / name).read_text().splitlines() for name in ("train.jsonl", "test.jsonl"))
        bare = [json.dumps({"prompt": row["question"], "response": row["answer"]}) for row in map(json.loads, train)]
        for name, lines in {"terse": bare, "test": test[:120], "style": test[120:]}.items():
            (folder / f"{name}.jsonl").write_text("\n".join(lines))
        (folder / "rewards.py").write_text(REWARDS)
        terse = {"kind": "python", "function": "rewards.py:terse", "sources": ["style"]}
        settings["evaluate"] |= {
            "sources": ["test.jsonl", "style.jsonl"],
            "rewards": [*settings["score"]["rewards"], terse],
            "guards": [{"source": "test", "max_drop": 0.02}],
        }
        settings["score"]["rewards"].append({"kind": "python", "function": "rewards.py:brief"})
        settings["select"] |= {"fixed": ["terse.jsonl"], "fixed_per_iteration": 96}
    (path := folder / "job.yaml").write_text(yaml.safe_dump(settings))
    return path


def kill_in_the_second_wave(path, folder):
    command = [sys.executable, "-m", "ratchet", "run", path, "--name", "kill", "--store", folder]
    process, sampled = subprocess.Popen(command), 0
    while sampled <= 64 and process.poll() is None:
        time.sleep(0.2)
        with suppress(RatchetError, IndexError):
            sampled = open_run("kill", folder).status()["iterations"][0]["stages"]["evaluate"]["rows"]
    process.kill()
    print(f"Killed with {sampled} held-out responses committed.", flush=True)
    process.wait()


def main():
    task, folder = (Path(each).absolute() for each in sys.argv[1:3])
    folder.mkdir(parents=True, exist_ok=True)
    for case in sys.argv[3:] or ["gain:0", "gain:1", "gain:2", "kill", "guard"]:
        path = recipe(task, folder, int(case.partition(":")[2] or 0), guarded=case == "guard")
        if case == "kill":
            kill_in_the_second_wave(path, folder)
        status = run_recipe(path, name=case.replace(":", "-"), store=folder).status()
        [after] = status["iterations"]
        for name, figures in after["eval"]["sources"].items():
            print(f"{case}: {name} {status['baseline']['sources'][name]['reward']:.3f} -> {figures['reward']:.3f}")
        print(f"{case}: {after['gate']}", flush=True)
        if case == "kill":
            is_same = after["gate"] == open_run("gain-0", folder).status()["iterations"][0]["gate"]
            print(f"kill: the verdict is {'the same as' if is_same else 'NOT that of'} gain:0", flush=True)


if __name__ == "__main__":
    main()
