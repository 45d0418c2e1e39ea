"""An OpenAI-compatible chat endpoint that does as a test tells it, faults included."""

import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HANG_UP = object()


@dataclass
class Raw:
    status: int
    body: str = ""
    headers: dict = field(default_factory=dict)


@dataclass
class Call:
    path: str
    authorization: str | None
    body: dict

    @property
    def text(self):
        return self.body["messages"][0]["content"]

    @property
    def is_trial(self):
        return str(self.text).startswith("Reply with the word OK")


def completion(content, finish_reason="stop", **message):
    return Raw(
        200, json.dumps({"choices": [{"message": {"content": content, **message}, "finish_reason": finish_reason}]})
    )


@contextmanager
def endpoint(answer, trial=lambda call: "OK"):
    """`answer(call)` returns a verdict's text, a `Raw` reply or `HANG_UP`. Yields a judge's settings, and the calls."""
    calls = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            call = Call(self.path, self.headers["Authorization"], body)
            if not call.is_trial:
                calls.append(call)
            if (reply := (trial if call.is_trial else answer)(call)) is HANG_UP:
                return
            reply = reply if isinstance(reply, Raw) else completion(reply)
            with suppress(ConnectionError):
                self.send_response(reply.status)
                for header in reply.headers.items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(reply.body.encode())

        def log_message(self, *arguments): ...

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        try:
            yield {"kind": "judge", "model": "grader:8b", "url": f"http://127.0.0.1:{server.server_port}/v1"}, calls
        finally:
            server.shutdown()
