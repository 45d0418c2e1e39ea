"""A real S3 server behind a proxy that fails."""

import os
import time
from pathlib import Path

import pytest
import s3fs
from botocore.exceptions import ClientError
from s3fs.errors import translate_boto_error

from ratchet import load_recipe
from ratchet.errors import InputError, RatchetError, TransientError
from ratchet.loop.driver import drive
from ratchet.store import objects, retries
from ratchet.store.faults import explaining_s3
from ratchet.store.location import open_store
from ratchet.store.s3 import _TRANSFER, S3Store
from tests.support.proxy import FaultyProxy
from tests.support.s3 import BUCKET

pytestmark = pytest.mark.slow


@pytest.fixture
def proxy(s3, s3_server, monkeypatch):
    proxy = FaultyProxy(s3_server)
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    monkeypatch.setattr(retries, "SECONDS_TO_FIRST_RETRY", 0.01)
    yield proxy
    proxy.close()


@pytest.fixture
def waits(proxy, monkeypatch):
    """One item for each wait, at which the fault ends."""
    waits = []
    monkeypatch.setattr(retries, "_tell", lambda attempt: (waits.append(attempt), proxy.set(None)))
    return waits


@pytest.mark.parametrize("fault", ["unreachable", "503", "404", "deaf", "headers"])
def test_a_commit_and_an_upload_outlast_a_fault(s3, proxy, waits, fault):
    store = open_store(s3)
    Path("model").mkdir()
    Path("model/weights").write_bytes(b"trained")
    proxy.set(fault)
    assert store.create("entry", b"mine") and not store.create("entry", b"another's")
    proxy.set(fault)
    [file] = store.upload_folder(Path("model"), "model")
    assert len(waits) == 2 and store.read_checked(file) == b"trained"


def test_a_write_whose_body_never_comes_leaves_no_empty_object(s3, proxy):
    store = open_store(s3)
    Path("model").mkdir()
    Path("model/weights").write_bytes(b"trained")
    store.write("length", b"before")
    proxy.set("headers")
    for write, arguments in [
        (store.create, ("entry", b"mine")),
        (store.write, ("length", b"after")),
        (store.upload_folder, (Path("model"), "model")),
    ]:
        with pytest.raises(TransientError), retries.impatience():
            write(*arguments)
    assert store.read(["entry", "length", "model/weights"]) == [None, b"before", None]


def test_a_gateways_404_is_no_missing_file(s3, proxy, waits):
    store = open_store(s3)
    file = store.write("model/weights", b"trained")
    for use in (store.read_checked, store.check, lambda file: store.download_folder([file], Path("here"))):
        proxy.set("404")
        use(file)
    proxy.set("404")
    assert store.names("model") == ["weights"]
    proxy.set("404")
    store.remove([file.key])
    assert len(waits) == 5 and store.read([file.key]) == [None]


def test_a_failed_part_is_sent_again_though_the_keys_may_not_abort_an_upload(s3, waits, monkeypatch):
    call = s3fs.S3FileSystem._call_s3

    async def failing(filesystem, method, *arguments, **keywords):
        if method == "upload_part" and not waits:
            raise ConnectionResetError
        if method == "abort_multipart_upload":
            raise translate_boto_error(ClientError({"Error": {"Code": "AccessDenied"}}, "AbortMultipartUpload"))
        return await call(filesystem, method, *arguments, **keywords)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", failing)
    monkeypatch.setitem(_TRANSFER, "chunksize", 5 * 2**20)
    store, content = open_store(s3), bytes(10 * 2**20)
    assert store.read_checked(store.write("weights", content)) == content and len(waits) == 1


def test_a_server_that_ignores_the_condition_of_a_write_is_refused(s3, monkeypatch):
    write = S3Store._write
    monkeypatch.setattr(S3Store, "_write", lambda store, *what, exclusive: write(store, *what, False))
    with pytest.raises(InputError, match="ignores If-None-Match"):
        open_store(s3).create("entry", b"mine")


def test_downloads_that_break_off_are_made_again(s3, proxy, waits, monkeypatch):
    monkeypatch.setattr(objects, "_LARGE_FOLDER", 0)
    store, content = open_store(s3), os.urandom(2**17)
    files = [store.write(f"model/{name}", content) for name in "ab"]
    proxy.set("cut")
    store.download_folder(files, Path("here"))
    assert waits and Path("here/a").read_bytes() == Path("here/b").read_bytes() == content


def test_patience_ends_and_is_not_spent_at_the_start_or_on_a_refusal(s3, proxy, monkeypatch):
    waits = []
    monkeypatch.setattr(retries, "_tell", waits.append)
    store = open_store(s3)
    with pytest.raises(RatchetError, match="refuses a request"), explaining_s3(s3):
        store._fs.cat_file(store.locate(store.write("short", b"x").key), start=5, end=9)
    with pytest.raises(InputError, match="bucket"):
        open_store("s3://no-such-bucket")
    proxy.set("unreachable")
    with pytest.raises(InputError, match="Cannot reach"):
        open_store(s3)
    with pytest.raises(TransientError), retries.impatience():
        store.write("heartbeat", b"")
    assert not waits
    monkeypatch.setattr(retries, "SECONDS_OF_PATIENCE", 0.05)
    with pytest.raises(TransientError):
        store.write("shard", b"")
    assert waits


def test_patience_begins_when_a_long_upload_fails(monkeypatch):
    monkeypatch.setattr(retries, "SECONDS_OF_PATIENCE", 0.05)
    monkeypatch.setattr(retries, "SECONDS_TO_FIRST_RETRY", 0.001)
    outcomes = [None, TransientError("Reset.")]

    def upload():
        time.sleep(0.1)
        if error := outcomes.pop():
            raise error

    retries.with_retries(upload)
    assert not outcomes


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's device that is always full")
def test_a_download_onto_a_full_disk_is_not_blamed_on_the_store(s3, waits):
    store = open_store(s3)
    Path("weights").symlink_to("/dev/full")
    with pytest.raises(RatchetError, match="The disk is full"):
        store.download_folder([store.write("model/weights", b"trained")], Path())
    assert not waits


def test_an_upload_that_the_server_has_forgotten_is_no_missing_bucket(s3):
    last_step = {"Bucket": BUCKET, "Key": "large", "MultipartUpload": {"Parts": [{"PartNumber": 1, "ETag": "0"}]}}
    with pytest.raises(TransientError, match="lost track"), explaining_s3(s3):
        open_store(s3)._fs.call_s3("complete_multipart_upload", UploadId="forgotten", **last_step)


def test_ctrl_c_does_not_wait_for_the_store(s3, proxy, waits, recipe, inline):
    with pytest.raises(KeyboardInterrupt), drive(load_recipe(recipe), None, s3):
        proxy.set("unreachable")
        raise KeyboardInterrupt
    assert not waits
