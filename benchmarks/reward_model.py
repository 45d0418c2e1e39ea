"""Does the `reward-model` recipe learn to tell right solutions of GSM8K problems from wrong ones?

    python benchmarks/reward_model.py FOLDER STORE [SEED ...] [KEY=VALUE ...]

FOLDER holds GSM8K's train.jsonl, and graded.jsonl, whose rows have `prompt`, `response` and `is_correct`. The questions
with both kinds of response are cut into three folds. Seed N holds out all pairs of fold N, and trains on one pair of
each other question. There is one checkpoint, which is reported whatever the gate says of it. Seed 0 goes on to the
second phase. Runs are kept in STORE, so the command can be stopped and given again.
"""

import json
import random
import sys
from collections import defaultdict
from itertools import product
from pathlib import Path

import numpy as np

import ratchet

FOLDS = 3


def questions(folder):
    """For each that has any, its pairs of a right and a wrong response."""
    graded = defaultdict(lambda: {True: [], False: []})
    for row in map(json.loads, (folder / "graded.jsonl").read_text().splitlines()):
        graded[row["prompt"]][row["is_correct"]].append(row["response"])
    pairs = (
        [{"prompt": prompt, "chosen": one, "rejected": other} for one, other in product(each[True], each[False])]
        for prompt, each in graded.items()
    )
    return [each for each in pairs if each]


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def run(seed, folder, store, overrides):
    """For each held-out question, how its pairs were ranked: by the reward model, and by length."""
    chance, every = random.Random(seed), questions(folder)
    held_out = every[seed % FOLDS :: FOLDS]
    training = [chance.choice(pairs) for pairs in every if pairs not in held_out]
    files, name = store.with_name(f"{store.name}-pairs") / str(seed), f"gsm8k-{seed}"
    rm = [
        f"data.sources=[{write(files / 'train.jsonl', training)}]",
        f"data.rows_per_iteration={len(training)}",
        f"evaluate={{sources: [{write(files / 'held-out.jsonl', (pair for each in held_out for pair in each))}]}}",
    ]
    policy = [
        "iterations=1",
        f"data={{sources: [{folder / 'train.jsonl'}], prompts_per_iteration: 8}}",
        "generate.max_new_tokens=128",
        "select={min_reward: null, keep_cut_off: true}",  # the model is seldom right, so the reward model chooses
        f"evaluate.sources=[{{path: {folder / 'train.jsonl'}, limit: 8, name: held-out}}]",
    ]
    phases = [*(f"phases.rm.{each}" for each in rm), *(f"phases.policy.{each}" for each in policy)]
    recipe = ratchet.load_recipe("reward-model", [f"seed={seed}", *phases, *overrides])
    recipe.phases = recipe.phases[: 1 if seed else 2]
    ratchet.run_recipe(recipe, name=name, store=store)

    rows = ratchet.open_run(f"{name}.rm", store).table("eval_scores", 1).to_pandas()
    by_prompt = rows.drop_duplicates("draw").groupby("prompt").accuracy.apply(list)
    shorter = [[(1 + np.sign(len(pair["rejected"]) - len(pair["chosen"]))) / 2 for pair in each] for each in held_out]
    return [by_prompt[pairs[0]["prompt"]] for pairs in held_out], shorter


def accuracy(ranked):
    """A question's pairs share responses, so the standard error is over questions."""
    right, sizes = np.array([[sum(each), len(each)] for each in ranked]).T
    mean = right.sum() / sizes.sum()
    error = np.std(right - mean * sizes, ddof=1) * np.sqrt(len(sizes)) / sizes.sum()
    return f"{mean:.3f} ± {error:.3f}"


def row(name, columns):
    return f"| {name} | {sum(map(len, columns[0]))} | {' | '.join(map(accuracy, columns))} |"


def main(folder, store, *arguments):
    overrides, results = [each for each in arguments if "=" in each], []
    print("| Seed | Held-out pairs | Reward model | Shorter wins |\n|---|---|---|---|")
    for seed in [int(each) for each in arguments if "=" not in each] or range(FOLDS):
        results.append(run(seed, Path(folder).absolute(), Path(store).absolute(), overrides))
        print(row(seed, results[-1]), flush=True)
    print(row("All", [[each for fold in column for each in fold] for column in zip(*results, strict=True)]))


if __name__ == "__main__":
    main(*sys.argv[1:])
