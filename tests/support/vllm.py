"""A real vLLM server for tests to attach to, and a proxy in front of it for injecting faults."""

import json
import os
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from ratchet.models.device import LOOPBACK
from ratchet.workers.lifetime import OwnedProcess, scratch_folder
from tests.support import transfer
from tests.support.processes import free_ports, unavailable, wait_for

KEY = "vllm-key-7c1e"


def program():
    return os.environ.get("RATCHET_VLLM") or unavailable("RATCHET_VLLM is not set; `make test-slow` builds vLLM")


@contextmanager
def serve(model):
    """Started as a user would, so with log-probs in vLLM's default mode. Yields its URL."""
    [port] = free_ports(1)
    options = [
        "--host=127.0.0.1",
        f"--port={port}",
        "--dtype=float32",
        "--enforce-eager",
        "--no-enable-chunked-prefill",
        "--enable-lora",
        # On a CPU, an adapter's slot in the output layer kills the engine when prompts' log-probs are batched.
        *("--lora-target-modules", "qkv_proj", "o_proj", "gate_up_proj", "down_proj"),
        *transfer.SERVER_OPTIONS,
    ]
    variables = {
        "VLLM_API_KEY": KEY,
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        **transfer.SERVER_VARIABLES,
    }
    command, url = [program(), "serve", str(model), *options], f"http://127.0.0.1:{port}"
    with scratch_folder() as folder, (folder / "log").open("wb") as log:
        server = OwnedProcess(command, env=os.environ | variables | LOOPBACK, stdout=log, stderr=log)

        def healthy():
            assert server.process.poll() is None, (folder / "log").read_text()
            with suppress(httpx.TransportError):
                return httpx.get(f"{url}/health").is_success

        try:
            wait_for(healthy, seconds=600)
            yield url
        finally:
            server.stop()


@contextmanager
def proxy(upstream, intercept, socket=None):
    """`intercept(path, body)` returns a status to answer with, or None to pass the request on. Yields the URL."""

    class Handler(BaseHTTPRequestHandler):
        def forward(self):
            content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, answer = intercept(self.path, json.loads(content or "{}")), b""
            if status is None:
                headers = {
                    name: self.headers[name] for name in ("Authorization", "Content-Type") if name in self.headers
                }
                reply = client.request(self.command, upstream + self.path, content=content, headers=headers)
                status, answer = reply.status_code, reply.content
            with suppress(ConnectionError):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(answer)

        do_GET = do_POST = forward

        def log_message(self, *arguments): ...

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    transport = httpx.HTTPTransport(uds=socket)
    with httpx.Client(timeout=120, transport=transport) as client, Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
