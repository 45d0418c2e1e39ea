"""Does a run make a real model better, and does the export hold the gain?

    python benchmarks/learning.py FOLDER [KEY=VALUE ...]

FOLDER holds train.jsonl and test.jsonl, with `question` and a whole number as `answer`. The gate decides on the first
100 training problems, which are then not trained on. The export is measured with transformers alone.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

import ratchet


def accuracy_in_transformers(folder, problems, recipe):
    """Greedy. An answer is right if it is finished and its last number is the reference."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    right = 0
    for start in range(0, len(problems), 50):
        batch = problems[start : start + 50]
        system = {"role": "system", "content": recipe.data.system}
        chats = [[system, {"role": "user", "content": problem["question"]}] for problem in batch]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        outputs = model.generate(**inputs, do_sample=False, max_new_tokens=recipe.generate.max_new_tokens)
        for problem, ids in zip(batch, outputs[:, inputs["input_ids"].shape[1] :].tolist(), strict=True):
            numbers = re.findall(r"\d+", tokenizer.decode(ids, skip_special_tokens=True))
            right += tokenizer.eos_token_id in ids and numbers[-1:] == [problem["answer"]]
    return right / len(problems)


def main(folder, *overrides):
    train, test = Path(folder, "train.jsonl").absolute(), Path(folder, "test.jsonl").absolute()
    task = [
        f"data.sources.0.path={train}",
        "data.prompts_per_iteration=64",
        f"evaluate.sources.0.path={train}",
        "evaluate.sources.0.limit=100",
        f"evaluate.test.0.path={test}",
    ]
    recipe = ratchet.load_recipe("quickstart", [*task, *overrides])
    with tempfile.TemporaryDirectory() as scratch:
        run = ratchet.run_recipe(recipe, store=Path(scratch, "runs"))
        run.export(Path(scratch, "best"))
        problems = [json.loads(line) for line in test.read_text().splitlines()]
        exported = accuracy_in_transformers(Path(scratch, "best"), problems, recipe)
        status = run.status()
    for name, figures in status["test"].items():
        print(f"{name}: accuracy {figures['reward']:.3f}, finished {figures['finished']:.3f}")
    print(f"iteration {status['best']}, exported, in transformers: accuracy {exported:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
