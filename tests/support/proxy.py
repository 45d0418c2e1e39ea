"""A loopback proxy that makes a real server unreachable, slow or, in the words of S3, overloaded."""

import socket
import threading
import time
from collections import Counter
from contextlib import suppress
from urllib.parse import urlsplit

_SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"
_OVERLOADED = b"HTTP/1.1 503 Slow Down\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % len(_SLOW_DOWN)
_NO_ROUTE = b"HTTP/1.1 404 Not Found\r\nConnection: close\r\nContent-Length: 8\r\n\r\n"
_REFUSALS = {"503": (_OVERLOADED, _SLOW_DOWN), "404": (_NO_ROUTE, b"No route")}


class FaultyProxy:
    """Its `fault` is None or one of these.

    unreachable: connections are cut and new ones refused.
    slow: each piece of a request is held back for `delay` seconds.
    503: every request is answered so.
    404: likewise, as by a gateway whose server is down.
    deaf: requests are carried out, and their replies lost.
    cut: replies break off after their first kilobyte.
    headers: requests break off before their body, as when their sender is killed there.

    `refuses` is given each request's headers in lower case, and may return a status and an S3 error code to answer.
    """

    def __init__(self, upstream, delay=2.0):
        self.fault = None
        self.refuses = lambda headers: None
        self.replies = 0
        self.faulted = 0
        """Requests that have met a fault."""
        self.downloads = Counter()
        """How often each path has been asked for."""
        self._upstream = ("127.0.0.1", urlsplit(upstream).port)
        self._delay = delay
        self._connections = set()
        self._port = 0
        self._listen()
        self.url = f"http://127.0.0.1:{self._port}"

    def set(self, fault):
        before, self.fault = self.fault, fault
        if fault == "unreachable":
            _cut(self._listener, *self._connections.copy())
        elif before == "unreachable":
            self._listen()

    def close(self):
        self.set("unreachable")

    def _listen(self):
        self._listener = socket.create_server(("127.0.0.1", self._port))
        self._port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, args=[self._listener], daemon=True).start()

    def _accept(self, listener):
        with suppress(OSError):
            while True:
                client, _ = listener.accept()
                server = socket.create_connection(self._upstream)
                self._connections.add(client)
                for each, carry in ((client, self._requests), (server, self._replies)):
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._until_closed, args=[carry, client, server], daemon=True).start()

    def _until_closed(self, carry, client, server):
        with suppress(OSError):
            carry(client, server)
        self._connections.discard(client)
        _cut(client, server)

    def _requests(self, client, server):
        while data := client.recv(2**20):
            if data.startswith(b"GET "):
                self.downloads[data.split()[1].decode()] += 1
            fault = self.fault
            self.faulted += fault is not None
            is_start = data.startswith((b"GET /", b"HEAD /", b"PUT /", b"POST /", b"DELETE /"))
            refusal = is_start and self.refuses(data.partition(b"\r\n\r\n")[0].decode().lower())
            if refusal or fault in _REFUSALS:
                head, body = _s3_error(*refusal) if refusal else _REFUSALS[fault]
                client.sendall(head + (b"" if data.startswith(b"HEAD") else body))
                while client.recv(2**20):
                    pass
                return
            if fault == "headers" and data.startswith(b"PUT "):
                server.sendall(b"".join(data.partition(b"\r\n\r\n")[:2]))
                server.shutdown(socket.SHUT_WR)
                while client.recv(2**20):  # until the server has answered, and hung up
                    pass
                return
            if fault == "slow":
                time.sleep(self._delay)
            server.sendall(data)

    def _replies(self, client, server):
        while data := server.recv(2**20):
            if self.fault == "deaf" and not data.startswith(b"HTTP/1.1 100"):
                return
            if self.fault == "cut" and len(data) > 1024:
                client.sendall(data[:1024])
                return
            client.sendall(data)
            self.replies += 1


def _s3_error(status, code):
    body = f"<Error><Code>{code}</Code><Message>It is {code}.</Message></Error>".encode()
    return b"HTTP/1.1 %d Refused\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % (status, len(body)), body


def _cut(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
        each.close()
