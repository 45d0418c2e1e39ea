import gc
import logging
import os
import sys
import tempfile
import uuid
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import certifi
import pytest
from hypothesis import settings

from ratchet.urls import credentials
from tests.support.data import write_recipe

# No test may reach the developer's own Prefect server, store or cloud account.
for name in [name for name in os.environ if name.startswith(("PREFECT_", "AWS_")) or name == "RATCHET_STORE"]:
    del os.environ[name]
_home = tempfile.TemporaryDirectory()
# Each of Prefect's many clients would parse all of the root certificates, and here none of them uses TLS.
_one_certificate = Path(_home.name, "one.pem")
_one_certificate.write_text("".join(certifi.contents().partition("-----END CERTIFICATE-----")[:2]))
os.environ |= {
    "PREFECT_API_SSL_CERT_FILE": str(_one_certificate),
    "PREFECT_HOME": _home.name,
    "DO_NOT_TRACK": "1",
    "OMP_NUM_THREADS": "1",  # the models are tiny, and tests run side by side
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:1",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


LONGEST_FIRST = [
    "test_production",
    "test_cluster",
    "test_service",
    "test_processes",
    "test_attached",
    "test_ranks",
    "test_on_vllm",
    "test_loop",
]


def pytest_configure(config):
    """The other tests expect the CPU's float32, so they get that on a machine with GPUs too."""
    if "not gpu" in config.option.markexpr:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_modifyitems(items):
    """Files are handed to two processes in this order, so that neither is left with a long one at the end."""
    places = {name: place for place, name in enumerate(LONGEST_FIRST)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports make a million objects and next to no garbage, so the collector need never look at them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _own_store_keys():
    with patch.dict(credentials):
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support import models

    return models.save(models.guesser(), tmp_path_factory.mktemp("guesser"))


@pytest.fixture
def cuda():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("torch finds no CUDA device")
    return torch.device("cuda")


@pytest.fixture(scope="session")
def outside_data():
    if not os.environ.get("RATCHET_TEST_DATA"):
        pytest.skip("RATCHET_TEST_DATA does not name the folder of public datasets")
    return Path(os.environ["RATCHET_TEST_DATA"])


@pytest.fixture
def recipe(tmp_path, tiny_model):
    """A recipe file whose task, always answering 2, the tiny model learns in an iteration."""
    return write_recipe(tmp_path, tiny_model)


@pytest.fixture(scope="session")
def prefect_server():
    from prefect.logging.configuration import setup_logging

    from ratchet.flows.server import local_server

    setup_logging()  # else its handler is made in some test, and keeps that test's captured stream
    with local_server() as url:
        yield url


@pytest.fixture
def prefect(prefect_server, monkeypatch):
    """Points this process and its children at the shared server."""
    from prefect.settings import PREFECT_API_URL, temporary_settings

    monkeypatch.setenv("PREFECT_API_URL", prefect_server)
    with temporary_settings({PREFECT_API_URL: prefect_server}):
        yield prefect_server


@pytest.fixture(scope="session")
def s3_server():
    from tests.support.s3 import seaweedfs

    with seaweedfs() as endpoint:
        yield endpoint


@pytest.fixture
def s3(s3_server, monkeypatch):
    """The URL of an empty store on S3."""
    import s3fs

    from tests.support.s3 import BUCKET, KEY, SECRET

    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    s3fs.S3FileSystem.clear_instance_cache()
    yield f"s3://{BUCKET}/{uuid.uuid4().hex}"
    s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.slow)])
def store_url(request, tmp_path):
    return request.getfixturevalue("s3") if request.param == "s3" else str(tmp_path / "store")


@pytest.fixture
def inline(monkeypatch, request):
    """Builds workers in this process, which saves importing torch for each and lets a test inject faults."""

    from tests.support.workers import InlineWorker

    if {"prefect", "bare"} & set(request.fixturenames):
        monkeypatch.setattr("ratchet.tasks.artifacts.publish", lambda *_: None)  # a second of plotting for each run
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr("ratchet.workers.early.started", lambda *_: nullcontext())
    monkeypatch.setattr("ratchet.runtime.pool.Worker", InlineWorker)
    monkeypatch.setattr("ratchet.runtime.launcher.Worker", InlineWorker)
    monkeypatch.setattr("ratchet.runtime.reward_worker.Worker", InlineWorker)
    monkeypatch.setattr("ratchet.blend.filter.Worker", InlineWorker)
    monkeypatch.setattr("ratchet.preflight.fit.Worker", InlineWorker)


@pytest.fixture
def bare(inline, monkeypatch):
    """The same flows and tasks as plain functions, for tests of the loop's logic. It halves the time of a tiny run."""
    from prefect import Flow, Task

    from ratchet.flows import loop

    for name, value in vars(loop).items():
        if isinstance(value, Flow | Task):
            monkeypatch.setattr(loop, name, value.fn)
    monkeypatch.setattr("ratchet.flows.server.prefect_api", nullcontext)
    monkeypatch.setattr("ratchet.tasks.reporting.APILogHandler", logging.NullHandler)
    monkeypatch.setattr("ratchet.tasks.artifacts.progress_shown", nullcontext)


@pytest.fixture
def stand_in_recipe(bare, monkeypatch, tmp_path):
    """A recipe whose runs go through the real loop and store with no model, in a fraction of a second."""
    from tests.support import stand_in

    return stand_in.install(monkeypatch, tmp_path)


@pytest.fixture
def cli(monkeypatch, capfd):
    """Runs a `ratchet` command in this process, and checks its exit code."""
    from ratchet.cli import main

    def run(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["ratchet", *map(str, arguments)])
        capfd.readouterr()
        with pytest.raises(SystemExit) as exit:
            main()
        out, err = capfd.readouterr()
        assert exit.value.code == code, out + err
        assert "Traceback" not in err, err
        return SimpleNamespace(out=out, err=err)

    yield run
    logging.getLogger("ratchet").handlers.clear()
