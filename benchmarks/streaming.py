"""Peak memory of a supervised run by the size of its data, on Linux: `python -m benchmarks.streaming --help`.

The reading, the hold-out, the search for near-copies, the loop and the store are the real ones. The trainer is the
tests' stand-in, in the same process, which also has no Prefect: a model's memory would only hide any growth.
"""

import argparse
import json
import random
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch

from ratchet.loop import driver as driving
from ratchet.preflight.check import Findings
from ratchet.preflight.overlap import find_overlap
from ratchet.recipe import load_recipe
from tests.support import stand_in


def write_conversations(path: Path, count: int) -> None:
    """Of two exchanges each, and all different."""
    chance = random.Random(0)
    words = ["".join(chance.choices("abcdefghijklmnopqrstuvwxyz", k=5)) for _ in range(5000)]
    with path.open("w") as file:
        for _ in range(count):
            turns = [
                {"role": role, "content": " ".join(chance.choices(words, k=12))} for role in ("user", "assistant") * 2
            ]
            file.write(json.dumps({"messages": turns}) + "\n")


def run(folder: Path, rows_per_iteration: int | None, iterations: int) -> tuple[int, int]:
    """The rows trained on, and the peak of resident memory in bytes."""
    recipe = load_recipe(f"model: {folder}/model\ndata: {{sources: [{folder}/chat.jsonl]}}\ngenerate: {{by: data}}")
    recipe.data.rows_per_iteration = rows_per_iteration
    with (
        patch.object(driving, "start_workers", lambda *given: nullcontext(stand_in.workers(*given[:3]))),
        patch.object(driving, "check", lambda _, inputs, *__, **___: Findings(find_overlap(inputs))),
        driving.drive(recipe, "sft", str(folder / "store")) as driver,
    ):
        driver.stop_after(iterations)
        driver.evaluate(0)
        for iteration in driver.iterations():
            driver.blend(iteration, driver.next_wave(iteration))
            for stage in (driver.generate, driver.score, driver.select, driver.train, driver.evaluate):
                stage(iteration)
    trained = sum(update.rows for update in driver.state.updates.values())
    return trained, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int, nargs="*", default=[100_000, 1_000_000])
    parser.add_argument("--rows-per-iteration", type=int)
    parser.add_argument("--iterations", type=int, default=10**6, help="Stop after so many. Default: a whole pass.")
    options, peaks = parser.parse_args(), []
    for count in options.rows:
        with tempfile.TemporaryDirectory() as name, ProcessPoolExecutor(1, get_context("spawn")) as process:
            (folder := Path(name)).joinpath("model").mkdir()
            for file in ("config.json", "model.safetensors"):
                (folder / "model" / file).write_text("{}")
            write_conversations(folder / "chat.jsonl", count)
            started = time.monotonic()
            trained, peak = process.submit(run, folder, options.rows_per_iteration, options.iterations).result()
            peaks.append(peak)
            print(
                f"{count:,} conversations, {trained:,} trained on: {peak / 2**20:.1f} MiB, "
                f"{peak / peaks[0]:.2f} times the first ({time.monotonic() - started:.0f} s)",
                flush=True,
            )
