"""Does the recipe that `ratchet init` writes improve the model, with no edit?

    python benchmarks/first_run.py FOLDER OUTPUT SEED

FOLDER holds train.jsonl, which is all that `init` sees, and test.jsonl. The recipe and the run go in the folder OUTPUT.
"""

import resource
import sys
from pathlib import Path

import ratchet
from ratchet.init.write import write_recipe

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def cpu_minutes():
    usage = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    return sum(each.ru_utime + each.ru_stime for each in usage) / 60


def main(folder, output, seed):
    folder, output = Path(folder).absolute(), Path(output).absolute()
    recipe, store = output / f"first-{seed}.yaml", str(output / "runs")
    output.mkdir(parents=True, exist_ok=True)
    if not recipe.exists():
        print(write_recipe(str(folder / "train.jsonl"), recipe, MODEL, [], [], store).text)
    started = cpu_minutes()
    overrides = [f"seed={seed}", f"evaluate.test.0.path={folder / 'test.jsonl'}"]
    status = ratchet.run_recipe(recipe, store=store, overrides=overrides).status()
    figures = [each["reward"] for each in status["test"].values()]
    print(f"seed {seed}: test accuracy from {figures[0]:.3f} to {figures[-1]:.3f}, at iteration {status['best']}")
    print(f"{started:.1f} CPU minutes for imports and init, and {cpu_minutes() - started:.1f} for the run")


if __name__ == "__main__":
    main(*sys.argv[1:])
