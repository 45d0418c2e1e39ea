"""How far does a teacher take a small model?

    python benchmarks/teachers.py FOLDER STORE RECIPE SEED [KEY=VALUE ...]

FOLDER holds train.jsonl and test.jsonl. RECIPE is `teacher-then-grpo` or `distill`. The gate decides on a sixth of the
training file's sums, and no problem with one of those is trained on. Every seed asks the teacher the same problems.
"""

import json
import re
import resource
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import ratchet


def sum_of(line):
    """Equal for problems that differ only in their wording."""
    row = json.loads(line)
    return *re.findall(r"\d+", row["question"]), row["answer"]


def split(file, train, valid):
    lines = file.read_text().splitlines(keepends=True)
    held_out = dict(list({sum_of(line): line for line in lines}.items())[::6])
    train.write_text("".join(line for line in lines if sum_of(line) not in held_out))
    valid.write_text("".join(held_out.values()))


def main(folder, store, recipe, seed, *overrides):
    name, phases = f"{recipe}-{seed}", ratchet.load_recipe(recipe).phases
    with TemporaryDirectory() as scratch:
        train, valid = Path(scratch, "train.jsonl"), Path(scratch, "valid.jsonl")
        split(Path(folder, "train.jsonl"), train, valid)
        task = [
            f"seed={seed}",
            f"data.sources.0.path={train}",
            f"evaluate.sources.0.path={valid}",
            f"evaluate.test.0.path={Path(folder, 'test.jsonl').absolute()}",
        ]
        if phases:
            asked = phases[0]["data"]["prompts_per_iteration"]
            task.append(f"phases.warm.data.sources=[{{path: {train}, limit: {asked}}}]")
        ratchet.run_recipe(recipe, name=name, store=store, overrides=[*task, *overrides])
    status = ratchet.open_run(f"{name}.{phases[-1]['name']}" if phases else name, store).status()
    before, after = (status["test"][each]["reward"] for each in ("baseline", "best"))
    print(f"{status['run']}: test accuracy from {before:.3f} to {after:.3f}, at iteration {status['best']}")
    usage = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    print(f"{sum(each.ru_utime + each.ru_stime for each in usage) / 60:.1f} CPU minutes")


if __name__ == "__main__":
    main(*sys.argv[1:])
