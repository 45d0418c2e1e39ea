"""Many requests in flight, under the usual limit on open files. The servers are sockets that answer as vLLM does."""

import asyncio
import resource
import subprocess
import sys
import threading
from collections import Counter, defaultdict
from contextlib import contextmanager
from pathlib import Path

import pytest
from aiohttp import web

from ratchet.open_files import connections_that_fit

SAMPLE = """
import gc, resource, sys
from types import SimpleNamespace
from ratchet.engines.protocol import Request
from ratchet.engines.shards import run_shards
from ratchet.engines.vllm.engine import VllmEngine
from ratchet.engines.vllm.server import Server
from ratchet.recipe.generate import Sampling
from ratchet.recipe.hardware import Vllm

class Plain(Server):
    name = "plain"
    def load(self, weights): ...
    def recover(self): ...

for hard, prompts in [(4096, 256), (512, 64)]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(1024, hard), hard))
    servers = [Plain(Vllm(request_timeout=120), "http://vllm", socket=path) for path in sys.argv[1:]]
    chat = SimpleNamespace(context=None, end_ids=[1], vocabulary=SimpleNamespace(padding=set()))
    engine = VllmEngine(servers, chat, "the concurrency")
    Plain.model = engine.lookahead // 2
    requests = [Request([0], seed, Sampling(), group=group) for group in range(prompts) for seed in range(8)]
    [completions] = run_shards(engine, [requests])
    print(len(completions))
    del engine, servers
    gc.collect()
"""


@contextmanager
def sockets(count):
    """They answer once as many requests are waiting as the model's name says. Yields their paths, and those numbers."""
    waiting, full, loop = Counter(), defaultdict(asyncio.Event), asyncio.new_event_loop()

    async def answer(request):
        wanted = (await request.json())["model"]
        waiting[wanted] += 1
        if waiting[wanted] == wanted:
            full[wanted].set()
        await full[wanted].wait()
        choice = {"finish_reason": "stop", "token_ids": [1], "logprobs": {"token_logprobs": [-1.0]}}
        return web.json_response({"choices": [choice]})

    application, paths = web.Application(), [f"{number}.sock" for number in range(count)]
    application.router.add_post("/v1/completions", answer)
    loop.run_until_complete((runner := web.AppRunner(application)).setup())
    for path in paths:
        loop.run_until_complete(web.UnixSite(runner, Path(path), backlog=2048).start())
    (thread := threading.Thread(target=loop.run_forever)).start()
    try:
        yield paths, full
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(runner.cleanup())


@pytest.mark.slow
def test_eight_replicas_are_filled_if_the_limit_can_be_raised_and_get_fewer_requests_if_not():
    assert connections_that_fit(4096, "this test's sockets") == 4096
    with sockets(8) as (paths, at_once):
        done = subprocess.run([sys.executable, "-c", SAMPLE, *paths], capture_output=True, text=True)
    assert done.stdout.split() == ["2048", "512"], done.stderr[-2000:]
    raised, capped = at_once
    assert raised == 2048 and 256 < capped < 512
    assert done.stderr.count("ulimit -n") == 1 and "Asking again" not in done.stderr


def test_a_system_that_refuses_to_raise_the_limit_gets_fewer_connections(monkeypatch, caplog):
    def refuse(*_):
        raise ValueError("current limit exceeds maximum limit")  # as macOS does, though its hard limit is infinite

    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, resource.RLIM_INFINITY))
    monkeypatch.setattr(resource, "setrlimit", refuse)
    assert connections_that_fit(8, "the judge's concurrency") == 8 and not caplog.text
    assert 0 < connections_that_fit(2000, "the judge's concurrency") < 1024
    assert "the judge's concurrency" in caplog.text
