"""Writes the quickstart's data into recipes/data. No calculation is in more than one of the splits."""

import json
import random
from pathlib import Path

SIZES = {"valid": 64, "test": 64, "train": 600}
PLACES = ["shelf", "table", "cart", "tray"]
THINGS = ["jars", "cups", "plates", "lemons", "candles", "boxes"]
TEMPLATES = {
    "+": [
        "A {place} holds {a} {things}. Someone adds {b} more. How many {things} are on the {place} now?",
        "There are {a} people on a bus, and {b} more get on. How many people are on the bus now?",
    ],
    "-": [
        "A {place} holds {a} {things}. Someone takes {b} away. How many {things} are left?",
        "There are {a} people on a bus, and {b} get off. How many people are left on the bus?",
    ],
    "*": [
        "There are {a} rows with {b} {things} in each row. How many {things} are there in all?",
        "One ticket costs {b} dollars. How many dollars do {a} tickets cost?",
    ],
}

PAIRS = 128
GOOD = ["{sum} = {answer}.", "The answer is {answer}.", "{sum} = {answer}, so the answer is {answer}."]
BAD = [
    "{prompt}",
    "To find the answer, we need to work out {sum}.",
    "The answer is {wrong}. No, it is {answer}, or perhaps {wrong}.",
    "The answer is {answer}. The answer is {answer}. The answer is {answer}.",
]


def write(name, rows):
    lines = (json.dumps(row) + "\n" for row in rows)
    (Path(__file__).parents[1] / f"recipes/data/arithmetic-{name}.jsonl").write_text("".join(lines))


def main():
    chance = random.Random(0)
    sums = [(a, sign, b) for sign in "+-" for a in range(11, 60) for b in range(2, 10)]
    sums += [(a, "*", b) for a in range(2, 13) for b in range(2, a + 1)]
    chance.shuffle(sums)
    for split, size in SIZES.items():
        problems = []
        for a, sign, b in (sums.pop() for _ in range(size)):
            words = {"place": chance.choice(PLACES), "things": chance.choice(THINGS)}
            prompt = chance.choice(TEMPLATES[sign]).format(a=a, b=b, **words)
            answer = {"+": a + b, "-": a - b, "*": a * b}[sign]
            problems.append({"prompt": prompt, "answer": answer, "sum": f"{a} {sign} {b}", "wrong": answer + 1})
        write(split, ({"prompt": each["prompt"], "answer": str(each["answer"])} for each in problems))

    def pair(problem):
        """A clear answer is preferred to an evasive, hedged or repeated one."""
        chosen, rejected = (chance.choice(forms).format(**problem) for forms in (GOOD, BAD))
        return {"prompt": problem["prompt"], "chosen": chosen, "rejected": rejected}

    write("pairs", map(pair, problems[-PAIRS:]))  # of the training problems


if __name__ == "__main__":
    main()
