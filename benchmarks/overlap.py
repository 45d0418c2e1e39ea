"""How well the search for overlap works, and what it costs.

python benchmarks/overlap.py accuracy FOLDER   # with gsm8k/, svamp/ and the other sets of RATCHET_TEST_DATA
python benchmarks/overlap.py cost [PROMPTS]
"""

import json
import random
import re
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import psutil

from ratchet.blend.overlap import Overlap
from ratchet.blend.pool import Pool
from ratchet.files.spool import Spool
from ratchet.recipe import load_settings
from ratchet.records import Prompt

INSTRUCTION = "Solve the following problem. Think step by step, and put your final answer on a line of its own.\n\n"
PLANTED = 50


def pool(path: Path, held_out: set[bytes] | tuple[()] = ()) -> Pool:
    return Pool(load_settings({"data": {"sources": [{"path": str(path)}]}}, []).data.sources[0], None, held_out)


def spool(texts: Iterable[str]) -> Spool[Prompt]:
    return Spool(Prompt(prompt_id=str(number), source="", prompt=text) for number, text in enumerate(texts))


def search(train: list[str], test: list[str]) -> set[tuple[int, int]]:
    pairs = Overlap({"train": [spool(train)], "test": [spool(test)]}).pairs()
    return {(int(pair.prompt.prompt_id), int(pair.other.prompt_id)) for pair in pairs}


def other_word(text: str) -> str:
    words = list(re.finditer(r"[a-z]{4,}", text))
    return text[: (word := words[len(words) // 2]).start()] + "something" + text[word.end() :] if words else text


EDITS = {
    "case and punctuation": lambda text: re.sub(r"[.,?!:;](?!\d)|['\"]", "", text).upper(),
    "instruction added": lambda text: INSTRUCTION + text,
    "one word changed": other_word,
    "last fifth cut": lambda text: text[: text.rfind(" ", 0, len(text) * 4 // 5)],
    "one number changed (should be 0)": lambda text: re.sub(r"\d+", lambda n: str(int(n[0]) + 1000), text, count=1),
}


def accuracy(folder: Path) -> None:
    shipped = Path(__file__).parents[1] / "recipes/data"
    sets = {"arithmetic": [shipped / "arithmetic-train.jsonl", shipped / "arithmetic-test.jsonl"]}
    sets |= {
        name: [folder / name / "train.jsonl", folder / name / "test.jsonl"] for name in ("word-sums", "gsm8k", "svamp")
    }
    sets |= {"math500": [folder / "math500/verl.parquet"], "humaneval": [folder / "humaneval/HumanEval.jsonl.gz"]}
    for name, paths in sets.items():
        texts = [[prompt.question for prompt in pool(path).prompts] for path in paths]
        train, test = texts if len(texts) == 2 else (texts[0][::2], texts[0][1::2])
        found = search(train, test)
        print(f"{name}: {len(train):,} training and {len(test):,} test prompts, {len(found)} pairs as they are")
        for held, other in sorted(found):
            print(f"    {test[held]!r}\n    {train[other]!r}\n")
        prefix = INSTRUCTION + "".join(f"Q: {text}\nA: 12\n\n" for text in train[:4])
        prefixed = search([prefix + text for text in train], [prefix + text for text in test])
        print(f"  more pairs when all share a few-shot prefix: {len(prefixed - found)}")
        for label, edit in EDITS.items():
            changed = [number for number, text in enumerate(test) if edit(text) != text]
            chosen = random.Random(0).sample(changed, min(PLANTED, len(changed)))
            pairs = search(train + [edit(test[number]) for number in chosen], test)
            hits = sum((number, place) in pairs for place, number in enumerate(chosen, len(train)))
            print(f"  {label}: {hits} of {len(chosen)} planted copies found")


def cost(count: int) -> None:
    """On made-up prompts: an instruction, then 45 words with Zipf's frequencies. 2,000 are held out."""
    draw = random.Random(0)
    words = ["".join(draw.choices("etaoinshrdlucmfw", k=draw.randint(2, 7))) for _ in range(20_000)]
    common = [word for rank, word in enumerate(words, 1) for _ in range(len(words) // rank)]

    def make() -> str:
        return INSTRUCTION + " ".join(draw.choices(common, k=45))

    def training(size: int) -> Iterator[str]:
        return (held_out[number].upper() if number < PLANTED else make() for number in range(size))

    held_out = [make() for _ in range(2000)]
    gate = spool(held_out)
    for size in (count, count // 10):  # the larger first, since it could reuse memory that the smaller has freed
        train = spool(training(size))
        pairs, seconds, growth = measured(gate, train)
        print(f"{size:,} prompts: {pairs} pairs of {PLANTED}, {seconds:.1f} s of CPU, {growth / 1e6:.0f} MB more")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "train.jsonl")
        path.write_text("".join(json.dumps({"prompt": text, "answer": "1"}) + "\n" for text in training(size)))
        began = time.process_time()
        pool(path, {b"a held-out prompt"})
        print(f"At {size:,}, the search takes {seconds / (time.process_time() - began):.2f} of the time of reading.")


def measured(gate: Spool[Prompt], train: Spool[Prompt]) -> tuple[int, float, int]:
    """The pairs found, the CPU time, and how far resident memory rose."""
    process = psutil.Process()
    seen, began = [process.memory_info().rss], time.process_time()
    with ThreadPoolExecutor() as threads:
        found = threads.submit(lambda: len(list(Overlap({"gate": [gate], "train": [train]}).pairs())))
        while not wait([found], 0.02).done:
            seen.append(process.memory_info().rss)
    return found.result(), time.process_time() - began, max(seen) - seen[0]


if __name__ == "__main__":
    if sys.argv[1:2] == ["cost"]:
        cost(int(sys.argv[2]) if sys.argv[2:] else 1_000_000)
    else:
        accuracy(Path(sys.argv[2]))
