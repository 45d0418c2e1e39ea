"""The work of `sampling`, on one vLLM server: through a run's generate stage, and from a bare client."""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.peers import sampling
from benchmarks.peers.bench import MODEL


def rows(bench):
    both = bench.apart(on_one_server)
    yield sampling.compared("Embedded sampling", bench.apart(sampling.ratchet), "vLLM on CPU", both["a bare client"])
    for name in ("a bare client", "one that asks for seeds and log-probs too"):
        yield sampling.compared("Sampling through vLLM, stored", both["ratchet"], name, both[name])


def on_one_server(bench):
    """Ratchet starts it. Each side finds its prefix cache empty."""
    import httpx

    from benchmarks.peers import contenders
    from ratchet import load_recipe
    from ratchet.history.sums import total
    from ratchet.loop.driver import drive

    prompts = contenders.tokenizer().apply_chat_template(sampling.chats(bench), add_generation_prompt=True)["input_ids"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.json").write_text(json.dumps(_recipe(bench)))
        with drive(load_recipe(Path(folder, "job.json")), "vllm", folder) as driver:
            driver.blend(1, driver.next_wave(1))
            [socket] = driver.workers.weights.launcher.new_folder().parent.glob("sampler-*/0.sock")
            client = httpx.Client(base_url="http://vllm", transport=httpx.HTTPTransport(uds=str(socket)), timeout=3600)

            def ask(prompt, **more):
                body = {"model": "policy", "prompt": prompt, "n": sampling.N, "max_tokens": sampling.NEW_TOKENS}
                reply = client.post("/v1/completions", json=body | {"temperature": 1} | more)
                return reply.json()["usage"]["completion_tokens"]

            def stage():
                driver.generate(1)
                return total(driver.state.shards(1, "samples"), "tokens")

            def bare(**more):
                with ThreadPoolExecutor(len(prompts)) as threads:
                    return sum(threads.map(partial(ask, **more), prompts))

            def measured(work):
                client.post("/reset_prefix_cache").raise_for_status()
                with bench.timed() as watch:
                    tokens = work()
                return {"tokens": tokens, "seconds": watch.seconds}

            ask(prompts[0], max_tokens=4, logprobs=0)  # its first answers are slow
            return {
                "a bare client": measured(bare),
                "ratchet": measured(stage),
                "one that asks for seeds and log-probs too": measured(partial(bare, seed=0, logprobs=0)),
            }


def _recipe(bench):
    prompts = {"path": str(bench.data / "gsm8k/test.jsonl"), "limit": sampling.PROMPTS}
    server = {"args": ["--max-model-len=1024", "--max-num-batched-tokens=32768"]}
    return {
        "model": MODEL,
        "precision": bench.precision,
        "data": {"sources": [prompts], "prompts_per_iteration": sampling.PROMPTS},
        "generate": {"engine": "vllm", "vllm": server, "n": sampling.N, "max_new_tokens": sampling.NEW_TOKENS},
        "score": {"rewards": [{"kind": "math"}]},
        "select": {"min_reward": 1},
        "evaluate": {"sources": [{"path": str(bench.data / "gsm8k/train.jsonl"), "limit": 1}]},
    }
