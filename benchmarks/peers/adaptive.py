"""Useful groups for each sampled token, from the starting model on word-sums, with and without `generate.adaptive`."""

import tempfile

from benchmarks.peers.bench import MODEL, Row

PROMPTS, N = 48, 8


def rows(bench):
    plain = bench.apart(one_wave, "false")
    for name, setting in {"by default": "true", "one answer a round": "{step: 1}"}.items():
        ours = bench.apart(one_wave, setting)
        ratio = (ours["useful"] / ours["tokens"]) / (plain["useful"] / plain["tokens"])
        yield Row(f"Adaptive sampling, {name}", _shown(ours), f"{N} answers each: {_shown(plain)}", f"{ratio:.2f}×")


def _shown(figures):
    return f"{figures['useful']} of {PROMPTS} groups from {figures['tokens']:,.0f} tokens"


def one_wave(bench, adaptive):
    from benchmarks.peers.race import collect
    from ratchet import load_recipe
    from ratchet.history.sums import total
    from ratchet.loop.driver import drive
    from ratchet.loop.shards import read

    overrides = [
        f"model={MODEL}",
        f"data.sources.0.path={bench.data / 'word-sums/train.jsonl'}",
        f"data.prompts_per_iteration={PROMPTS}",
        f"generate={{n: {N}, temperature: 0.8, max_new_tokens: 40, shard_size: 512, adaptive: {adaptive}}}",
        "select.refill=null",
    ]
    recipe = load_recipe("grpo", overrides)
    with tempfile.TemporaryDirectory(dir=bench.folder) as store, drive(recipe, "adaptive", store) as driver:
        collect(driver, 1)
        useful = {sample.draw for sample in read(driver, driver.state.shards(1, "examples"))}
        return {"useful": len(useful), "tokens": total(driver.state.shards(1, "samples"), "tokens")}
