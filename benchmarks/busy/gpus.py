"""The simulated GPUs: what each does when, and the vLLM servers on them, which Ratchet's own sampler talks to."""

import asyncio
import hashlib
import json
import math
import random
from collections import Counter
from pathlib import Path

from aiohttp import web

from benchmarks.busy import assumptions as given

MODEL_WORK = ("sampling", "training")
_TICK = 0.1
_INSTANT = [
    "/health",
    "/metrics",
    "/reset_encoder_cache",
    "/reset_prefix_cache",
    "/pause",
    "/resume",
    "/init_weight_transfer_engine",
    "/shutdown_weight_transfer_engine",
    "/start_weight_update",
    "/finish_weight_update",
]


def digest_of(model):
    return hashlib.sha256(Path(model, "model.safetensors").read_bytes()).hexdigest()


class Ledger:
    def __init__(self):
        self.entries = []
        self.awake = {gpu: set() for gpu in range(given.GPUS)}

    def add(self, what, gpus, start, end):
        self.entries.append((what, len(gpus), start, end))

    async def spend(self, what, gpus, seconds):
        start = asyncio.get_running_loop().time()
        self.add(what, gpus, start, start + seconds)
        await asyncio.sleep(seconds)

    def hold(self, role, gpus, holds):
        for gpu in gpus:
            (self.awake[gpu].add if holds else self.awake[gpu].discard)(role)

    def require_alone(self, role, gpus):
        assert all(self.awake[gpu] == {role} for gpu in gpus), f"The {role} works, and the GPUs hold {self.awake}."

    def between(self, first, last):
        """Seconds by activity, as a mean over the GPUs."""
        seconds = Counter()
        for what, gpus, start, end in self.entries:
            seconds[what] += max(min(end, last) - max(start, first), 0) * gpus / given.GPUS
        return +seconds


class Answers:
    """Worked sums with a boxed result. They are cut from texts made beforehand, so that the simulation is quick."""

    def __init__(self, tokenizer):
        chance = random.Random(0)
        pairs = ((chance.randrange(99), chance.randrange(99)) for _ in range(4000))
        text = "".join(
            f"Next we add the {a} that were left to the {b} new ones: {a} + {b} = {a + b}.\n" for a, b in pairs
        )
        self._ids = list(map(str, tokenizer.encode(text).ids))
        self._logprobs = [repr(-chance.expovariate(3)) for _ in self._ids]
        endings = (f"\nThe answer is \\boxed{{{result}}}.<|im_end|>" for result in (7, 8))
        self._endings = [list(map(str, tokenizer.encode(each).ids)) for each in endings]

    def make(self, seed, most):
        chance = random.Random(seed)
        ending = chance.choice(self._endings)
        wanted = max(int(chance.lognormvariate(*given.LOG_LENGTH)), len(ending))
        start, length = chance.randrange(len(self._ids) - given.LONGEST), min(wanted, most)
        ending = ending if wanted <= most else []
        ids = ",".join(self._ids[start : start + length - len(ending)] + ending)
        logprobs = ",".join(self._logprobs[start : start + length]) if most > 1 else "0"
        choice = f'"token_ids":[{ids}],"logprobs":{{"token_logprobs":[{logprobs}]}}'
        return length, f'{{"choices":[{{"finish_reason":"{"stop" if ending else "length"}",{choice}}}]}}'


class Replica:
    """It decodes all of its requests together, and takes new ones at the next tick."""

    def __init__(self, gpu, model, ledger, answers):
        self._gpus, self._ledger, self._answers = [gpu], ledger, answers
        self._weights, self._keeps_weights = digest_of(model), False
        self._running, self._new, self._prefixes = {}, [], set()
        self._tokens, self._prefill, self._decoding = 0.0, 0.0, None
        ledger.hold("sampler", self._gpus, True)

    async def handle(self, request):
        body = json.loads(await request.read() or "{}")
        if request.path == "/v1/completions":
            return web.Response(text=await self._complete(body))
        return web.json_response(await self._manage(request.path, request.query, body))

    async def _manage(self, route, query, body):
        match route, body.get("action"):
            case "/v1/models", _:
                return {"data": [{"max_model_len": 8192}]}
            case "/sleep", _:
                self._keeps_weights = query["level"] == "1"
                await self._spend("taking turns", given.SLEEP + self._keeps_weights * given.MODEL_BYTES / given.TO_HOST)
                self._ledger.hold("sampler", self._gpus, False)
            case "/wake_up", _:
                self._ledger.hold("sampler", self._gpus, query.get("tags") != "weights")
                seconds = given.WAKE + self._keeps_weights * given.MODEL_BYTES / given.TO_HOST
                await self._spend("taking turns", seconds / 2 if "tags" in query else seconds)
            case "/weight_checker", "reset":
                self._weights = "zeros"
            case "/weight_checker", "checksum":  # vLLM copies and hashes one tensor after another
                await self._spend("checksums", given.MODEL_BYTES * (1 / given.TO_HOST + 1 / given.SHA256))
                return {"checksums": {"dp0:pp0:tp0:model.norm.weight": self._weights}}
            case "/collective_rpc", _:
                self._weights = digest_of(body["kwargs"]["weights_path"])
                await self._spend("loading weights", given.MODEL_BYTES / given.DISK)
            case "/get_world_size", _:
                return {"world_size": 1}
            case "/update_weights", _:
                self._weights = body["update_info"]["digest"]
                await self._spend("sending weights", given.MODEL_BYTES / given.BUCKETS / given.BETWEEN_GPUS)
            case _ if route not in _INSTANT:
                raise web.HTTPNotFound(text=f"{route} is not simulated.")
        return {}

    async def _spend(self, what, seconds):
        assert not self._running, f"Requests are under way while {what}."
        self._prefixes.clear()
        await self._ledger.spend(what, self._gpus, seconds)

    async def _complete(self, body):
        self._ledger.require_alone("sampler", self._gpus)
        if "prompt_logprobs" in body:
            chance = random.Random(self._weights)
            found = [{str(token): {"logprob": -10 * chance.random()}} for token in body["prompt"]]
            return json.dumps({"choices": [{"prompt_logprobs": found}]})
        length, reply = self._answers.make(body.get("seed", 0), body["max_tokens"])
        if length == 1:  # a probe, which takes far less than a tick
            await asyncio.sleep(given.decoding(1, 0))
            return reply
        self._new.append((done := asyncio.Event(), tuple(body["prompt"]), length))
        self._decoding = self._decoding or asyncio.create_task(self._decode())
        await done.wait()
        return reply

    async def _decode(self):
        loop = asyncio.get_running_loop()
        tick = math.ceil(loop.time() / _TICK)
        await asyncio.sleep(tick * _TICK - loop.time())
        while self._new or self._running:
            for done, prompt, length in self._new:
                self._prefill += (prompt not in self._prefixes) * len(prompt) * given.FORWARD
                self._prefixes.add(prompt)
                self._running[done] = self._tokens - len(prompt), self._tokens + length
            self._new = []
            self._ledger.add("sampling", self._gpus, tick * _TICK, tick * _TICK + self._work(_TICK))
            await asyncio.sleep((tick := tick + 1) * _TICK - loop.time())
            for done in [done for done, (_, end) in self._running.items() if end <= self._tokens]:
                del self._running[done]
                done.set()
        self._decoding = None

    def _work(self, seconds):
        """Returns how many of them were needed."""
        self._prefill -= (prefill := min(self._prefill, seconds))
        starts, ends = zip(*self._running.values(), strict=True)
        each = given.decoding(len(starts), len(starts) * self._tokens - sum(starts))
        before, self._tokens = self._tokens, min(self._tokens + (seconds - prefill) / each, max(ends))
        return prefill + (self._tokens - before) * each
