"""How much does `concurrency` gain on a reward that waits?

    python benchmarks/slow_reward.py

Times the whole of `ratchet score`, start-up included, on 256 answers that each take a second. It takes five minutes,
nearly all of them asleep.
"""

import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ANSWERS, CONCURRENCY = 256, 64
FUNCTIONS = {"plain": "plain", "async": "awaited"}
SOURCE = """
import asyncio, time

def plain(response):
    time.sleep(1)
    return int(response)

async def awaited(response):
    await asyncio.sleep(1)
    return int(response)
"""


def seconds(folder, function, concurrency):
    output = folder / f"{function}-{concurrency}.jsonl"
    command = [sys.executable, "-m", "ratchet", "score", "answers.jsonl", "--reward", f"python:waits.py:{function}"]
    started = time.monotonic()
    subprocess.run(
        [*command, "--set", f"score.rewards.0.concurrency={concurrency}", "-o", output],
        cwd=folder,
        check=True,
        stdout=subprocess.DEVNULL,
    )
    taken = time.monotonic() - started
    assert [json.loads(line)["reward"] for line in output.read_text().splitlines()] == list(range(ANSWERS))
    return taken


def main():
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor() as threads:
        folder = Path(name)
        (folder / "waits.py").write_text(SOURCE)
        rows = (json.dumps({"prompt": "Count.", "response": str(number)}) for number in range(ANSWERS))
        (folder / "answers.jsonl").write_text("\n".join(rows))
        together = [seconds(folder, function, CONCURRENCY) for function in FUNCTIONS.values()]
        in_turn = list(threads.map(lambda function: seconds(folder, function, 1), FUNCTIONS.values()))
    print(f"| Function | `concurrency: 1` | `concurrency: {CONCURRENCY}` | Share of the time |\n|---|---|---|---|")
    for label, slow, fast in zip(FUNCTIONS, in_turn, together, strict=True):
        print(f"| {label} | {slow:.1f} s | {fast:.1f} s | {fast / slow:.1%} |")


if __name__ == "__main__":
    main()
