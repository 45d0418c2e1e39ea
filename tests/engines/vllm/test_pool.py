"""Which server gets a request, and when. The servers are simulated: each answers with its number and its weights."""

import asyncio
from functools import partial
from types import SimpleNamespace

from ratchet.engines.protocol import Request
from ratchet.engines.shards import run_shards
from ratchet.engines.vllm.engine import VllmEngine
from ratchet.engines.vllm.server import Server, ServerFault
from ratchet.recipe.generate import Sampling
from ratchet.recipe.hardware import Vllm

LOST, RIGHT = 0, 1


class Simulated(Server):
    name = model = "simulated"

    def __init__(self, number, restarts_at=None, concurrency=1):
        super().__init__(Vllm(concurrency=concurrency), "http://vllm")
        self.number, self.restarts_at, self.holds = number, restarts_at, LOST

    def load(self, weights): ...

    def recover(self):
        self.holds = RIGHT

    async def send(self, method, route, body=None, timeout=None):
        if body["seed"] == self.restarts_at:
            self.restarts_at, self.holds = None, LOST
            raise ServerFault("It hung up.")
        choice = {"finish_reason": "stop", "token_ids": [self.number, self.holds], "logprobs": {"token_logprobs": []}}
        return {"choices": [choice]}


def answers(servers, groups):
    chat = SimpleNamespace(context=None, end_ids=[], vocabulary=SimpleNamespace(padding=set()))
    requests = [Request([0], seed, Sampling(), group=group) for seed, group in enumerate(groups)]
    [completions] = run_shards(VllmEngine(servers, chat, "concurrency"), [requests])
    return [each.token_ids for each in completions]


def holding_back(servers, is_held, last):
    """Such requests end only once the one with the seed `last` has come."""
    last_has_come = asyncio.Event()

    async def hold_back(send, method, route, body, timeout):
        if body["seed"] == last:
            last_has_come.set()
        if is_held(body["seed"]):
            await asyncio.wait_for(last_has_come.wait(), 30)
        return await send(method, route, body)

    for server in servers:
        server.send = partial(hold_back, server.send)
    return servers


def test_a_group_stays_on_one_server_and_the_next_goes_to_the_least_busy():
    servers = holding_back([Simulated(0, concurrency=2), Simulated(1, concurrency=2)], lambda _: True, last=3)
    assert [number for number, _ in answers(servers, [7, 7, 7, 8])] == [0, 0, 0, 1]


def test_no_request_waits_behind_a_long_answer_while_another_server_is_free():
    servers = holding_back([Simulated(0), Simulated(1)], lambda seed: seed == 0, last=7)
    assert [number for number, _ in answers(servers, range(8))] == [0] + [1] * 7


def test_requests_that_wait_behind_a_failure_are_not_answered_from_lost_weights(monkeypatch, caplog):
    monkeypatch.setattr("ratchet.engines.vllm.pool.time", SimpleNamespace(sleep=lambda _: None))
    assert answers([Simulated(0, restarts_at=1)], [None] * 4) == [[0, RIGHT]] * 4
    assert "Asking again for 3 answers" in caplog.text
