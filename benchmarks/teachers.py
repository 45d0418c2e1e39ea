"""How far does a teacher take a small model?

    python benchmarks/teachers.py FOLDER STORE RECIPE SEED [KEY=VALUE ...]

FOLDER holds train.jsonl and test.jsonl. RECIPE is `teacher-then-grpo` or `distill`. The gate decides on the first 100
training problems, which are then not trained on. The teacher of `teacher-then-grpo` is asked each of the others once.
"""

import resource
import sys
from pathlib import Path

import ratchet

HELD_OUT = 100


def main(folder, store, recipe, seed, *overrides):
    train, test = Path(folder, "train.jsonl").absolute(), Path(folder, "test.jsonl").absolute()
    task = [
        f"seed={seed}",
        f"data.sources.0.path={train}",
        f"evaluate.sources.0.path={train}",
        f"evaluate.sources.0.limit={HELD_OUT}",
        f"evaluate.test.0.path={test}",
    ]
    phases = [phase["name"] for phase in ratchet.load_recipe(recipe).phases]
    if phases:
        task.append(f"phases.warm.data.prompts_per_iteration={len(train.read_text().splitlines()) - HELD_OUT}")
    name = f"{recipe}-{seed}"
    ratchet.run_recipe(recipe, name=name, store=store, overrides=[*task, *overrides])
    for run in [f"{name}.{phase}" for phase in phases] or [name]:
        status = ratchet.open_run(run, store).status()
        before, after = (figures["reward"] for figures in status["test"].values())
        print(f"{run}: test accuracy from {before:.3f} to {after:.3f}, at iteration {status['best']}")
    usage = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    print(f"{sum(each.ru_utime + each.ru_stime for each in usage) / 60:.1f} CPU minutes")


if __name__ == "__main__":
    main(*sys.argv[1:])
