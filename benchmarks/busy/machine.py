"""All that is simulated, in one event loop: the GPUs, and the distance to the S3 server."""

import asyncio

import aiohttp
from aiohttp import web
from yarl import URL

from benchmarks.busy import assumptions as given
from benchmarks.busy.gpus import Ledger, Replica

_TURN = 1e8
"""Bytes of a file that cross the link before the next file's."""
_HOP_BY_HOP = ("expect", "connection", "transfer-encoding")


class Machine:
    def __init__(self, answers, store_url, ranks):
        self.ledger, self.requests = Ledger(), 0
        self.steps = asyncio.Queue()
        """When each optimizer step ends."""
        self._answers, self._store_url, self._ranks = answers, store_url, ranks
        self._link = asyncio.Lock()
        self._clock = asyncio.get_running_loop().clock

    async def start(self, socket):
        """Workers reach it at `socket`. Returns the URL of the distant S3 server."""
        self._client = aiohttp.ClientSession(
            auto_decompress=False, skip_auto_headers=["Content-Type"], timeout=aiohttp.ClientTimeout()
        )
        await web.UnixSite(await _serving(self._from_a_worker), socket).start()
        await web.TCPSite(proxy := await _serving(self._to_the_store), "127.0.0.1", 0).start()
        return f"http://127.0.0.1:{proxy.addresses[0][1]}"

    async def stop(self):
        await self._client.close()

    async def _from_a_worker(self, request):
        body = await request.json()
        gpus = body["gpus"]
        match request.path:
            case "/serve":
                replica = Replica(gpus[0], body["model"], self.ledger, self._answers)
                await web.UnixSite(await _serving(replica.handle), body["socket"], backlog=1024).start()
            case "/hold":
                self.ledger.hold("trainer", gpus, body["holds"])
            case "/spend":
                if body["what"] == "training":
                    self.ledger.require_alone("trainer", gpus)
                await self.ledger.spend(body["what"], gpus, body["seconds"])
            case "/stepped":
                self.steps.put_nowait(asyncio.get_running_loop().time())
        return web.Response()

    async def _to_the_store(self, request):
        """A small file of weights or of resume state takes as long as the large one that it stands for."""
        self.requests += 1
        if "Expect" in request.headers:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = await request.content.read()
        await asyncio.sleep(given.LATENCY[request.method] + len(body) / given.CONNECTION)
        if request.path.endswith(".safetensors") and request.method in ("GET", "PUT"):
            # Files share the link equally. A rank sends one at a time, and a model goes four at a time.
            size, files = (given.STATE_BYTES / self._ranks, 1) if "/state/" in request.path else (given.MODEL_BYTES, 4)
            for _ in range(round(size / files / _TURN)):
                async with self._link:
                    await asyncio.sleep(files * _TURN / given.LINK)
        if self._client.closed:  # the simulation has ended meanwhile
            return web.Response(status=503)
        self._clock.requests_to_store += 1
        try:
            url = URL(self._store_url + request.raw_path, encoded=True)
            async with self._client.request(request.method, url, headers=_passed(request), data=body or None) as reply:
                content = await reply.read()
        finally:
            self._clock.requests_to_store -= 1
        await asyncio.sleep(len(content) / given.CONNECTION)
        return web.Response(status=reply.status, headers=_passed(reply), body=content)


def _passed(message):
    return {name: value for name, value in message.headers.items() if name.lower() not in _HOP_BY_HOP}


async def _serving(handler):
    await (runner := web.ServerRunner(web.Server(handler, access_log=None))).setup()
    return runner
