"""A hub model, when the hub cannot be asked."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, hf_api

from ratchet.errors import InputError, TransientError
from ratchet.models.locate import locate_model

WHOLE = {"config.json": b"{}", "model.safetensors": b"weights"}
SHARDED = {
    "config.json": b"{}",
    "model.safetensors.index.json": b'{"weight_map": {"a": "model-1.safetensors"}}',
    "model-1.safetensors": b"weights",
}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """An imitation on loopback. `repos` holds each model's commits, the newest last; `status` makes it fail."""
    state = SimpleNamespace(repos={}, status=None)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def do_HEAD(self):
            route = r"(?:/api/models)?/(\w+/\w+)(?:/(\w+)/(\w+)/?(.*))?"
            name, kind, revision, path = re.fullmatch(route, self.path.partition("?")[0]).groups()
            commits = {f"{number:040}": files for number, files in enumerate(state.repos[name])}
            commit = revision if revision in commits else max(commits)
            tags = {each: hashlib.sha1(content).hexdigest() for each, content in commits[commit].items()}
            listed = [
                {"type": "file", "path": each, "size": len(commits[commit][each]), "oid": tags[each]} for each in tags
            ]
            body = json.dumps(listed if kind == "tree" else {"id": name, "sha": commit}).encode()
            body = commits[commit][path] if kind == "resolve" else body
            self.send_response(state.status or 200)
            for header, value in {"Content-Length": len(body), "X-Repo-Commit": commit, "ETag": tags.get(path)}.items():
                self.send_header(header, str(value))
            self.end_headers()
            return body

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)
        yield state
        server.shutdown()


@pytest.mark.parametrize("files", [WHOLE, SHARDED], ids=["whole", "sharded"])
@pytest.mark.parametrize("weights", [False, True])
def test_weights_that_are_not_cached_get_one_error_that_names_the_cause(hub, monkeypatch, files, weights):
    hub.repos["a/model"] = [files]
    assert not any(locate_model("a/model", weights=False).path.glob("*.safetensors"))
    for hub.status in (429, 503):
        with pytest.raises(TransientError, match=f"hub answered {hub.status}"):
            locate_model("a/model", weights=weights)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="HF_HUB_OFFLINE"):
        locate_model("a/model", weights=weights)


def test_a_cached_model_needs_no_hub(hub):
    hub.repos["a/model"] = [SHARDED]
    model, hub.status = locate_model("a/model"), 503
    assert locate_model("a/model", weights=False) == locate_model("a/model", model.digest()) == model


def test_an_adapters_fingerprint_pins_its_base(hub):
    config = json.dumps({"base_model_name_or_path": "a/model"}).encode()
    hub.repos |= {"a/model": [WHOLE], "a/adapter": [{"adapter_config.json": config, "adapter_model.safetensors": b"x"}]}
    first = locate_model("a/adapter")
    hub.repos["a/model"].append(WHOLE | {"model.safetensors": b"other weights"})
    assert locate_model("a/adapter", first.digest()) == first != locate_model("a/adapter")
