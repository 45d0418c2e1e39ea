"""What the sandbox adds to a program: HumanEval's solutions under the `code` reward, and under bare Python.

    python benchmarks/sandbox.py HumanEval.jsonl.gz

The two take turns, one program at a time. Other work on the machine lengthens the clock's time,
but hardly the processor's.
"""

import gzip
import json
import resource
import subprocess
import sys
import time
from statistics import fmean, median

from ratchet.recipe.rewards import CodeReward
from ratchet.recipe.sandbox import SandboxSettings
from ratchet.records import Sample
from ratchet.sandbox.mounts import PYTHON
from ratchet.score.code.reward import CodeVerifier


def clocks():
    used = (resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return {"clock": time.perf_counter(), "processor": sum(each.ru_utime + each.ru_stime for each in used)}


def timed(function, row):
    before, passed, after = clocks(), function(row, row["canonical_solution"]), clocks()
    return {"passed": passed} | {name: after[name] - before[name] for name in before}


def main(path):
    reward = CodeVerifier(CodeReward(kind="code"), SandboxSettings())

    def sandboxed(row, body):
        sample = Sample(prompt_id=row["task_id"], source="", prompt=row["prompt"], row=row, response=body)
        return next(reward.score([sample])).value

    def bare(row, body):
        source = f"{row['prompt']}{body}\n{row['test']}\ncheck({row['entry_point']})"
        return subprocess.run([PYTHON, "-S", "-c", source]).returncode == 0

    with gzip.open(path, "rt") as file:
        rows = list(map(json.loads, file))
    pairs = [(timed(sandboxed, row), timed(bare, row)) for row in rows]
    print(f"{sum(ours['passed'] for ours, _ in pairs):.0f} of {len(rows)} pass in the sandbox")
    for name in ("clock", "processor"):
        added = [ours[name] - theirs[name] for ours, theirs in pairs]
        print(
            f"{name}: a median of {median(ours[name] for ours, _ in pairs):.3f} s in the sandbox. It adds a median of "
            f"{median(added):.3f} s, a mean of {fmean(added):.3f} s and at most {max(added):.3f} s"
        )


if __name__ == "__main__":
    main(sys.argv[1])
