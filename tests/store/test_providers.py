"""What S3's providers answer, by their docs, imitated by a proxy in front of a real server."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from ratchet.errors import InputError, TransientError
from ratchet.store import retries
from ratchet.store.location import open_store
from ratchet.store.s3 import _TRANSFER, _require_supported, use_credentials
from tests.support.proxy import FaultyProxy
from tests.support.s3 import KEY, OTHER_KEY, SECRET

pytestmark = pytest.mark.slow


@pytest.fixture
def proxy(s3, s3_server, monkeypatch):
    proxy = FaultyProxy(s3_server)
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
    monkeypatch.setattr(retries, "SECONDS_TO_FIRST_RETRY", 0.01)
    monkeypatch.setattr(retries, "SECONDS_OF_PATIENCE", 20)
    yield proxy
    proxy.close()


@pytest.fixture
def keys_file(proxy, monkeypatch, tmp_path):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(path := tmp_path / "credentials"))
    path.write_text(profile(KEY))
    return path


def profile(key):
    return f"[default]\naws_access_key_id = {key}\naws_secret_access_key = {SECRET}\n"


def expire(proxy, key, answer=(400, "ExpiredToken")):
    proxy.refuses = lambda headers: f"credential={key}/" in headers and answer


@pytest.mark.parametrize("answer", [(400, "ExpiredToken"), (400, "TokenRefreshRequired"), (403, "InvalidAccessKeyId")])
def test_expired_keys_are_waited_out_until_their_file_is_renewed(s3, proxy, keys_file, monkeypatch, answer):
    store = open_store(s3)
    file = store.write("shard", b"rows")
    for old, new, use in [
        (KEY, OTHER_KEY, lambda: store.create("entry", b"mine")),
        (OTHER_KEY, KEY, lambda: store.check(file)),
    ]:
        expire(proxy, old, answer)
        # It is not renewed at once, and is then found empty and half written.
        contents = [profile(new), profile(new)[:45], "", profile(old)]
        monkeypatch.setattr(retries, "_tell", lambda _, left=contents: keys_file.write_text(left.pop()))
        use()
        assert not contents
    assert store.read(["entry"]) == [b"mine"]


def test_a_worker_reads_the_renewed_file_by_itself(s3, proxy, keys_file):
    script = "import pickle, sys\nstore = pickle.load(open('store', 'rb'))\nfor line in sys.stdin:\n"
    script += "    print(store.write('model', line.encode()).size, flush=True)"
    Path("store").write_bytes(pickle.dumps(open_store(s3) / "run"))
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        os.write(worker.stdin.fileno(), b"a\n")
        assert worker.stdout.readline() == b"2\n"
        expire(proxy, KEY)
        keys_file.write_text(profile(OTHER_KEY))
        assert worker.communicate(b"abc\n")[0] == b"4\n"


def test_keys_that_cannot_work_are_named_without_a_wait(s3, proxy, monkeypatch):
    monkeypatch.setattr(retries, "_tell", lambda _: pytest.fail("it waits"))
    store = open_store(s3)
    for answer in [(403, "AccessDenied"), (403, "InvalidAccessKeyId"), (401, "Unauthorized")]:
        expire(proxy, KEY, answer)
        with pytest.raises(InputError, match="refused access"):
            store.write("shard", b"rows")
    expire(proxy, KEY)
    with pytest.raises(InputError, match=r"have expired.*credentials file"):
        open_store(s3)


def test_variables_that_say_that_they_have_expired_give_a_message(s3, monkeypatch):
    monkeypatch.setenv("AWS_CREDENTIAL_EXPIRATION", "2020-01-01T00:00:00Z")
    with pytest.raises(InputError, match="have expired"):
        open_store(s3)


def test_every_part_has_the_checksum_that_object_lock_demands(s3, proxy, monkeypatch):
    monkeypatch.setitem(_TRANSFER, "chunksize", 5 * 2**20)
    requests = []

    def object_lock(headers):
        requests.append(headers)
        return headers.startswith("put ") and "content-md5:" not in headers and (400, "InvalidRequest")

    proxy.refuses = object_lock
    store, content = open_store(s3), os.urandom(11 * 2**20)
    Path("model").mkdir()
    Path("model/weights").write_bytes(content)
    for file in (*store.upload_folder(Path("model"), "model"), store.write("table", content)):
        store.check(file)
    assert sum("partnumber=" in each for each in requests) == 6


@pytest.mark.parametrize(
    "answer", [(400, "ClientDisconnect"), (400, "ExpiredRequest"), (403, "RequestTimeTooSkewed"), (499, "")]
)
def test_a_request_that_broke_off_or_came_late_may_pass(s3, proxy, answer):
    store = open_store(s3)
    proxy.refuses = lambda headers: answer
    with pytest.raises(TransientError), retries.impatience():
        store.write("shard", b"rows")


@pytest.mark.parametrize("bucket", ["runs--usw2-az1--x-s3", "point--usw2-az1--xa-s3"])
def test_s3_express_is_refused_by_name_before_any_request(proxy, bucket):
    with pytest.raises(InputError, match="S3 Express"):
        open_store(f"s3://{bucket}/runs")
    assert not proxy.downloads


def test_a_url_without_a_bucket_gets_a_message(proxy):
    with pytest.raises(InputError, match="bucket"):
        open_store("s3://")


def test_googles_interface_is_known_by_its_host():
    for host in ("storage.googleapis.com", "STORAGE.googleapis.com:443/", "storage.europe-west3.rep.googleapis.com"):
        with pytest.raises(InputError, match="Google Cloud Storage"):
            _require_supported("s3://bucket/runs", f"https://{host}")
    _require_supported("s3://storage.googleapis.com/runs--x-s3", "https://googleapis.com.example")


@pytest.mark.parametrize("given_by", ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "file", "block"])
def test_it_is_refused_before_any_request_wherever_the_endpoint_is_given(s3, proxy, monkeypatch, given_by):
    monkeypatch.setattr("ratchet.store.s3._GOOGLE", "localhost")
    endpoint = proxy.url.replace("127.0.0.1", "localhost")
    if given_by == "block":
        use_credentials(s3, {"endpoint_url": endpoint})
    elif given_by == "file":
        Path("config").write_text(f"[default]\nendpoint_url = {endpoint}\n")
        monkeypatch.setenv("AWS_CONFIG_FILE", "config")
        monkeypatch.delenv("AWS_ENDPOINT_URL")
    else:
        monkeypatch.setenv(given_by, endpoint)
    with pytest.raises(InputError, match="Google Cloud Storage"):
        open_store(s3)
    assert not proxy.downloads
