"""Tokens a second over three turns, when the environment answers at once and when it waits a random 0 to 2 s.

    python benchmarks/slow_tools.py [MODEL] [--episodes 64] [--batch-size 16]

A busy machine slows the model down and not the waits, which would then be too easy to hide. So the waits are stretched
by the slowdown of the instant run, and the seconds that count are those of the CPU plus those with nothing to sample.
On an idle machine these are the clock's. Run it with OMP_NUM_THREADS=1.
"""

import argparse
import resource
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from ratchet.models.locate import locate_model
from ratchet.recipe import load_settings
from ratchet.records import Draw
from ratchet.roles.sampler import Sampler

ENVIRONMENT = """
import random, time

class Waiting:
    def reset(self, longest):
        self.longest = longest

    def step(self, reply):
        time.sleep(random.uniform(0, self.longest))
        return "Go on.", 0, False
"""


def measure(sampler, sampling, episodes, longest):
    """Tokens, and seconds: on the clock, of the CPU, and with nothing to sample."""
    engine, idle = sampler._engine, []
    wait = type(engine)._wait_for_news

    def timed_wait():
        started = time.monotonic()
        wait(engine)
        idle.append(time.monotonic() - started)

    def cpu():
        return sum(resource.getrusage(resource.RUSAGE_SELF)[:2])

    engine._wait_for_news = timed_wait
    prompts = (f"Tell a long story about the number {number}." for number in range(episodes // sampling.n))
    shards = [
        [Draw(prompt_id=str(number), source="", prompt=prompt, row={"longest": longest}, draw=number)]
        for number, prompt in enumerate(prompts)
    ]
    clock, used = time.monotonic(), cpu()
    samples = [sample for outcome in sampler.sample(shards, sampling, 0) for sample in outcome.kept]
    assert {sample.turns for sample in samples} == {3}
    return sum(len(sample.token_ids) for sample in samples), time.monotonic() - clock, cpu() - used, sum(idle)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--episodes", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--precision", default="float32")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        Path(scratch, "waiting.py").write_text(ENVIRONMENT)
        generate = {"environment": f"{scratch}/waiting.py:Waiting", "max_turns": 3, "max_new_tokens": 16}
        generate |= {"batch_size": options.batch_size}
        recipe = load_settings({"device": "cpu", "precision": options.precision, "generate": generate}, ())
        sampler = Sampler(recipe, model := locate_model(options.model), Path(scratch), 1, False, False)
        sampler.load(model)
        measure(sampler, recipe.generate, 4, 0)
        slowdown, speeds = 1.0, []
        for name, longest in (("instant", 0), ("0 to 2 s", 2)):
            tokens, clock, cpu, idle = measure(sampler, recipe.generate, options.episodes, longest * slowdown)
            slowdown = slowdown if longest else max((clock - idle) / cpu, 1.0)
            speeds.append(tokens / (cpu + idle / slowdown))
            print(
                f"{name}: {tokens} tokens, {speeds[-1]:.1f} a second ({clock:.1f} s on the clock, "
                f"{cpu:.1f} of the CPU, {idle:.1f} idle; slowdown {slowdown:.2f})"
            )
        sampler.close()
    print(f"Kept: {speeds[1] / speeds[0]:.0%}")


if __name__ == "__main__":
    main()
