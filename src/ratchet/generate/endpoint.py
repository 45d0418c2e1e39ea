"""An episode's own OpenAI-compatible address. It lives in the episode's process, and only passes requests on."""

import json
import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from pydantic import ValidationError

from ratchet.generate.openai_api import MODEL, ChatRequest, chunks, error
from ratchet.records import Row


class Endpoint(ThreadingTCPServer):
    """`answer` is called in a thread for each request, and returns a completion or an error."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, answer: Callable[[ChatRequest], Row]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer = answer
        self.url = f"http://127.0.0.1:{self.server_address[1]}/v1"
        self.key = secrets.token_urlsafe()  # loopback is open to every account on the machine
        threading.Thread(target=self.serve_forever, args=[3600], daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    server: Endpoint

    def do_GET(self) -> None:
        if self._admits("/v1/models"):
            model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "ratchet"}
            self._send(200, {"object": "list", "data": [model]})

    def do_POST(self) -> None:
        if not self._admits("/v1/chat/completions"):
            return
        try:
            request = ChatRequest.model_validate_json(self._body())
        except ValidationError as invalid:
            problem = invalid.errors()[0]
            place = ".".join(map(str, problem["loc"])) or "The body"
            self._send(400, error("invalid_request", f"{place}: {problem['msg']}."))
            return
        whole = self.server.answer(request)
        if "error" in whole or not request.stream:
            self._send(400 if "error" in whole else 200, whole)
            return
        events = [*map(json.dumps, chunks(whole, bool((request.stream_options or {}).get("include_usage")))), "[DONE]"]
        self._send_text(200, "text/event-stream", "".join(f"data: {event}\n\n" for event in events))

    def log_message(self, format: str, *args: object) -> None:
        pass

    def _admits(self, path: str) -> bool:
        given = self.headers.get("Authorization", "").encode(errors="replace")
        if not secrets.compare_digest(given, f"Bearer {self.server.key}".encode()):
            status, refusal = 401, error("invalid_api_key", "Send the api_key that this episode's agent was given.")
        elif self.path.partition("?")[0].rstrip("/") != path:
            status, refusal = 404, error("not_found", "Only /v1/chat/completions and /v1/models are served.")
        else:
            return True
        self._body(2**20)  # or the client may see a reset, and not the refusal
        self._send(status, refusal)
        return False

    def _body(self, most: int = 2**31) -> bytes:
        length = self.headers.get("Content-Length", "")
        return self.rfile.read(min(int(length), most)) if length.isdecimal() else b""

    def _send(self, status: int, body: Row) -> None:
        self._send_text(status, "application/json", json.dumps(body))

    def _send_text(self, status: int, kind: str, text: str) -> None:
        with suppress(ConnectionError):  # the agent has stopped waiting
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text.encode())
