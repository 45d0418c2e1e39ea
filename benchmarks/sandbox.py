"""What the sandbox adds to a program: HumanEval's solutions under the `code` reward, and under bare Python.

    python benchmarks/sandbox.py HumanEval.jsonl.gz

The two take turns, one program at a time. Run it on an idle machine.
"""

import gzip
import json
import subprocess
import sys
import time
from statistics import median

from ratchet.recipe.rewards import CodeReward
from ratchet.recipe.sandbox import SandboxSettings
from ratchet.records import Sample
from ratchet.sandbox.mounts import PYTHON
from ratchet.score.code.reward import CodeVerifier


def timed(function, *arguments):
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def main(path):
    reward = CodeVerifier(CodeReward(kind="code"), SandboxSettings())

    def sandboxed(row, body):
        sample = Sample(prompt_id=row["task_id"], source="", prompt=row["prompt"], row=row, response=body)
        return next(reward.score([sample])).value

    def bare(row, body):
        source = f"{row['prompt']}{body}\n{row['test']}\ncheck({row['entry_point']})"
        return subprocess.run([PYTHON, "-s", "-c", source]).returncode == 0

    with gzip.open(path, "rt") as file:
        rows = list(map(json.loads, file))
    results = [[timed(way, row, row["canonical_solution"]) for way in (sandboxed, bare)] for row in rows]
    for name, column in zip(("sandboxed", "bare"), zip(*results, strict=True), strict=True):
        passed, seconds = zip(*column, strict=True)
        print(f"{name}: {sum(passed):.0f} of {len(rows)} pass, in a median of {median(seconds):.3f} s")
    added = sorted(ours[1] - theirs[1] for ours, theirs in results)
    print(f"added: median {median(added):.3f} s, mean {sum(added) / len(added):.3f} s, most {added[-1]:.3f} s")
    print(f"empty bodies that pass: {sum(sandboxed(row, '    pass') for row in rows):.0f}")


if __name__ == "__main__":
    main(sys.argv[1])
