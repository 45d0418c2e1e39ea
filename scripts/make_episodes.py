"""Writes the data of the recipes `calculator` and `guess` into recipes/data."""

import json
import random
from itertools import product
from pathlib import Path

QUESTIONS = ["What is {} times {}?", "Multiply {} by {}.", "What is the product of {} and {}?", "Work out {} x {}."]
OPENINGS = [
    *("Guess my number", "Find my number", "I have a number", "I chose a number", "Name my number"),
    *("Guess the digit", "Find the digit", "I hid a digit", "I picked a digit", "Which digit is it"),
]
RANGES = ["from 1 to 7", "between 1 and 7", "1 to 7", "in the range 1 to 7"]


def write(name, rows):
    with (Path(__file__).parents[1] / f"recipes/data/{name}.jsonl").open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def calculator(chance):
    """No factor is in more than one row."""
    factors = chance.sample(range(12, 10_000), 1000)
    for split, size in {"demonstrations": 32, "train": 200, "valid": 64, "test": 200}.items():
        rows = []
        for _ in range(size):
            a, b = factors.pop(), factors.pop()
            prompt = chance.choice(QUESTIONS).format(a, b)
            call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": f"{a} * {b}"}}}
            messages = [
                {"role": "user", "content": prompt},
                {"role": "assistant", "content": "", "tool_calls": [call]},
                {"role": "tool", "content": str(a * b)},
                {"role": "assistant", "content": f"The answer is {a * b}."},
            ]
            rows.append(
                {"messages": messages} if split == "demonstrations" else {"prompt": prompt, "answer": str(a * b)}
            )
        write(f"calculator-{split}", rows)


def guess(chance):
    """Every split has all seven games, in wordings of its own. The demonstrations guess at random."""
    prompts = [f"{opening}, {span}" for opening, span in product(OPENINGS, RANGES)]
    chance.shuffle(prompts)
    splits = {"valid": prompts[:5], "test": prompts[5:15], "train": prompts[15:19]}
    for split, own in splits.items():
        write(f"guess-{split}", [{"prompt": prompt, "secret": secret} for prompt in own for secret in range(1, 8)])
    rows = []
    for _ in range(64):
        secret, messages = chance.randint(1, 7), [{"role": "user", "content": chance.choice(prompts[15:])}]
        for number in chance.choices(range(1, 8), k=3):
            hint = {"role": "user", "content": "Higher" if number < secret else "Lower"}
            messages += [{"role": "assistant", "content": str(number)}, hint]
            if number == secret:
                break
        rows.append({"messages": messages[:-1]})
    write("guess-demonstrations", rows)


if __name__ == "__main__":
    calculator(random.Random(0))
    guess(random.Random(0))
