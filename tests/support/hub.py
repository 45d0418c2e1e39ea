"""As much of the Hugging Face hub as `datasets` needs to load a dataset, on loopback."""

import hashlib
import json
import re
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import parse_qs, unquote


def _hash(content):
    return hashlib.sha1(content).hexdigest()


def commit_of(files):
    return _hash(repr(files).encode())


@contextmanager
def hub(name, branches, outage=()):
    """Yields the endpoint. `branches` hold the content of each file of the dataset, by its name.

    A branch may be given other files later. While `outage` holds a status, every request gets that.
    """
    commits = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        do_POST = do_GET

        def do_HEAD(self):
            if outage:
                return self.reply(outage[0], b"", {})
            commits.update({commit_of(files): files for files in branches.values()})
            route = rf"(?:/api)?/datasets/{name}(?:/([\w-]+)/(\w+)/?(.*))?"
            match = re.fullmatch(route, unquote(self.path.partition("?")[0]))
            kind, revision, path = match.groups() if match else (None, "none", None)
            commit = revision if revision in commits else commit_of(branches.get(revision or "main"))
            if (files := commits.get(commit)) is None:
                return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound" if match else "RepoNotFound"})
            if kind == "resolve" and path in files:
                return self.reply(200, files[path], {"X-Repo-Commit": commit, "ETag": _hash(files[path])})
            if kind == "resolve" or path:
                return self.reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
            asked = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()).get("paths", files)
            listed = [
                {"type": "file", "path": each, "size": len(files[each]), "oid": _hash(files[each])}
                for each in asked
                if each in files
            ]
            about = {"id": name, "sha": commit, "siblings": [{"rfilename": each} for each in files]}
            return self.reply(200, json.dumps(listed if kind in ("tree", "paths-info") else about).encode(), {})

        def reply(self, status, body, headers):
            self.send_response(status)
            for header, value in (headers | {"Content-Length": str(len(body))}).items():
                self.send_header(header, value)
            self.end_headers()
            return body

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
