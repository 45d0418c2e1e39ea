"""Time to an accuracy on word-sums. Both sides are tested after every 64 samples, and that is not timed."""

import math
import re
import tempfile
from statistics import fmean, median

from benchmarks.peers.bench import MODEL, Row, Stopwatch
from ratchet.runtime.sampler_client import SamplingJob

GOAL = 0.72
SEEDS = (0, 1, 2)
RATES = (2e-5, 5e-5, 1e-5)
RECIPE, RATE = "rejection-sampling", 1e-5
"""Chosen on training problems that were held out, and not on the test."""
TESTED_EVERY, MOST_SAMPLES = 64, 768
SYSTEM = "Answer briefly."


def rows(bench):
    (rate, theirs), ours = _trl_at_its_best(bench), [bench.apart(ratchet, seed)["seconds"] for seed in SEEDS]
    shown = f"`{RECIPE}`: {_listed(ours)}", f"TRL's GRPO at {rate:g}: {_listed(theirs)}"
    yield Row(f"Time to {GOAL} on word-sums", *shown, f"{median(theirs) / median(ours):.1f}× sooner")


def _trl_at_its_best(bench):
    """The rate that is quickest with the first seed, and its time with each. Another is given up when slower."""
    best, quickest = RATES[0], math.inf
    for rate in RATES:
        limit = [round(quickest)] if math.isfinite(quickest) else []
        if (seconds := bench.apart(trl, SEEDS[0], rate, *limit)["seconds"]) < quickest:
            best, quickest = rate, seconds
    return best, [quickest, *(bench.apart(trl, seed, best)["seconds"] for seed in SEEDS[1:])]


def trl(bench, seed, rate, limit=math.inf):
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from benchmarks.peers import contenders

    model, tokenizer, curve = contenders.plain_model(), contenders.tokenizer(), []
    problems, test = bench.rows("word-sums/train.jsonl"), bench.rows("word-sums/test.jsonl")

    def reward(completions, completion_ids, answer, **_):
        finished = [ids[-1] == tokenizer.eos_token_id for ids in completion_ids]
        return list(map(float, map(_is_right, [each[0]["content"] for each in completions], finished, answer)))

    def answer(chats):
        copy = contenders.plain_model()  # the engine would change how TRL's own computes
        copy.load_state_dict(model.state_dict())
        return contenders.embedded_sampler(copy, n=1, temperature=0, max_new_tokens=40, batch_size=200)(chats)

    class Tester(TrainerCallback):
        seconds = 0.0

        def on_step_begin(self, *_, **__):
            self.started = bench.now()

        def on_step_end(self, args, state, control, **_):
            self.seconds += bench.now() - self.started
            if self.seconds < limit and 32 * state.global_step % TESTED_EVERY == 0:
                curve.append((self.seconds, _accuracy(answer(list(map(_chat, test))), test)))
                print(f"{32 * state.global_step} samples: {curve[-1]}", flush=True)
            control.should_training_stop |= self.seconds >= limit or any(each >= GOAL for _, each in curve)

    settings = GRPOConfig(
        **contenders.trl_settings(bench),
        seed=seed,
        learning_rate=rate,
        per_device_train_batch_size=8,  # quicker than 4 or 32
        gradient_accumulation_steps=4,
        num_generations=4,
        temperature=0.8,
        max_completion_length=40,
        max_steps=MOST_SAMPLES // 32,
    )
    data = Dataset.from_list([{"prompt": _chat(each), "answer": each["answer"]} for each in problems])
    GRPOTrainer(model, reward, settings, train_dataset=data, processing_class=tokenizer, callbacks=[Tester()]).train()
    return _result(curve)


def ratchet(bench, seed):
    """A shipped recipe, with its storage. As on the other side, no checkpoint is written and no gate decides."""
    from ratchet import load_recipe
    from ratchet.loop.driver import drive
    from ratchet.records import Draw

    overrides = {
        "model": MODEL,
        "seed": seed,
        "iterations": MOST_SAMPLES,
        "checkpoint_every": MOST_SAMPLES,
        "data.prompts_per_iteration": TESTED_EVERY // 4,
        "data.sources.0.path": bench.data / "word-sums/train.jsonl",
        "generate.batch_size": 200,
        "train.learning_rate": RATE,
        "evaluate.sources.0.limit": 1,  # a run begins with an evaluation, which nothing here reads
    }
    recipe = load_recipe(RECIPE, [f"{key}={value}" for key, value in overrides.items()])
    problems, watch, curve = bench.rows("word-sums/test.jsonl"), Stopwatch(), []
    draws = [Draw(prompt_id="", source="", prompt=_chat(each), draw=number) for number, each in enumerate(problems)]
    with tempfile.TemporaryDirectory(dir=bench.folder) as store, drive(recipe, "race", store) as driver:
        driver.evaluate(0)
        for iteration in range(1, MOST_SAMPLES // TESTED_EVERY + 1):
            with bench.timed(watch):
                collect(driver, iteration)
                driver.train(iteration)
            job = SamplingJob([draws], recipe.evaluation_sampling, 0, driver.run.weights(driver.state.latest))
            [answers] = driver.workers.sampler.sample(job)
            curve.append((watch.seconds, _accuracy(answers.kept, problems)))
            print(f"{iteration * TESTED_EVERY} samples: {curve[-1]}", flush=True)
            if curve[-1][1] >= GOAL:
                break
    return _result(curve)


def collect(driver, iteration):
    """An iteration as far as its training."""

    while wave := driver.next_wave(iteration):
        driver.blend(iteration, wave)
        for stage in (driver.generate, driver.score, driver.select):
            stage(iteration)


def _chat(problem):
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": problem["question"]}]


def _is_right(response, finished, answer):
    return finished and re.findall(r"\d+", response)[-1:] == [answer]


def _accuracy(samples, problems):
    pairs = zip(samples, problems, strict=True)
    return fmean(_is_right(sample.response, sample.finished, problem["answer"]) for sample, problem in pairs)


def _result(curve):
    return {"seconds": next((seconds for seconds, accuracy in curve if accuracy >= GOAL), math.inf), "curve": curve}


def _listed(times):
    each = ", ".join(f"{seconds:.0f}" if math.isfinite(seconds) else "never" for seconds in times)
    return f"{median(times):.0f} s ({each})"
