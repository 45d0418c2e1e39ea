"""What does each shipped method make of the same model and task?

    python benchmarks/methods.py FOLDER STORE [RECIPE ...] [KEY=VALUE ...]

FOLDER holds train.jsonl and test.jsonl. The gate decides on the first 64 training problems, which are then not trained
on. Runs are kept in STORE, so the command can be stopped and given again. Each recipe prints a row of a table.
"""

import sys
from pathlib import Path

import ratchet

RECIPES = [
    "rejection-sampling",
    "rest-em",
    "judge-rejection-sampling",
    "conditional-sft",
    "iterative-dpo",
    "online-dpo",
    "group-dpo",
    "grpo",
]
# A judge that two cores can run. It is too small for the default prompt, so it is given verdicts to copy.
SMALL_JUDGE = [
    "score.rewards.1.model=HuggingFaceTB/SmolLM2-360M-Instruct",
    "score.rewards.1.max_new_tokens=16",
    "score.rewards.1.template=Question: {question}\nResponse: {response}\n\nIs the response clear and correct? "
    "Reply with exactly <score>1</score> if it is, or <score>0</score> if it is not.",
]


def row(status):
    start, best = status["test"]["baseline"], status["test"]["best"]
    stages = [iteration["stages"] for iteration in status["iterations"]]
    cells = [
        f"`{status['run']}`",
        sum(each["generate"]["rows"] for each in stages),
        sum(each["train"]["rows"] for each in stages),
        f"{status['best']} of {len(stages)}",
        f"{start['reward']:.3f} to {best['reward']:.3f}",
        f"{start['finished']:.0%} to {best['finished']:.0%}",
    ]
    return f"| {' | '.join(map(str, cells))} |"


def main(folder, store, *arguments):
    train, test = Path(folder, "train.jsonl").absolute(), Path(folder, "test.jsonl").absolute()
    overrides = [
        f"data.sources.0.path={train}",
        f"evaluate.sources.0.path={train}",
        "evaluate.sources.0.limit=64",
        f"evaluate.test.0.path={test}",
        *(each for each in arguments if "=" in each),
    ]
    print("| Recipe | Answers sampled | Examples | Best iteration | Test accuracy | Finished |")
    print("|---|---|---|---|---|---|")
    for name in [each for each in arguments if "=" not in each] or RECIPES:
        judge = SMALL_JUDGE if "judge" in name else []
        print(row(ratchet.run_recipe(name, store=store, overrides=[*judge, *overrides]).status()), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
