import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import s3fs

from ratchet import InputError, RatchetError
from ratchet.errors import TransientError
from ratchet.records import Part
from ratchet.store import tables
from ratchet.store.entries import FORMAT, File, Joined, Parent, Skipped
from ratchet.store.journal import Journal, TakenOver, run_folder
from ratchet.store.location import open_store
from tests.support.data import draw, sample, snapshot


@pytest.fixture
def store(store_url):
    return open_store(store_url)


def entry(iteration=1):
    return Skipped(iteration=iteration, reason="none")


def test_a_race_to_create_has_one_winner(store):
    with ThreadPoolExecutor(6) as threads:
        for key in map(str, range(4 if store.url.startswith("s3:") else 25)):  # on S3 a race takes seconds
            won = list(threads.map(store.create, [key] * 6, [bytes([writer]) * 999 for writer in range(6)]))
            assert won.count(True) == 1
            assert store.read([key]) == [bytes([won.index(True)]) * 999]


def test_a_create_that_is_retried_wins_again(store):
    assert [store.create("key", content) for content in (b"mine", b"mine", b"theirs")] == [True, True, False]


def test_an_object_written_by_another_process_is_seen_at_once(store):
    store.write("folder/a", b"")
    assert (store.names("folder"), store.read(["folder/a", "folder/b"])) == (["a"], [b"", None])
    script = f"from ratchet.store.location import open_store; open_store({store.url!r}).write('folder/b', b'new')"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert (store.names("folder"), store.read(["folder/b"])) == (["a", "b"], [b"new"])


def test_a_folder_comes_back_whole_and_a_retried_upload_gives_the_same_keys(store):
    Path("up/inner").mkdir(parents=True)
    contents = {"small [1].json": b"{}", "inner/large": bytes(range(256)) * 140_000}
    for name, content in contents.items():
        Path("up", name).write_bytes(content)
    files = store.upload_folder(Path("up"), "model")
    assert store.upload_folder(Path("up"), "model") == files
    store.download_folder(files, Path("down"))
    assert {name: Path("down", name).read_bytes() for name in contents} == contents


def test_damage_is_caught_on_reading(store):
    file = store.write("a/file", b"good")
    store.check(file)
    store.write("a/file", b"evil")
    for read in (store.read_checked, store.check):
        with pytest.raises(RatchetError, match="a/file is damaged"):
            read(file)
    store.remove([file.key, "never-there"])
    with pytest.raises(RatchetError, match="a/file is missing"):
        store.check(file)
    with pytest.raises(RatchetError, match="a/file is missing"):
        store.download_folder([file], Path("down"))


def test_a_write_that_fails_leaves_nothing(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(RatchetError, match="No space left"):
        open_store(tmp_path).write("key", b"content")
    assert not list(tmp_path.iterdir())


def test_once_another_writer_has_appended_the_old_one_never_can(store):
    old = Journal(store)
    old.append(entry(1), "old")
    Journal(store).append(entry(2), "new")
    for _ in range(2):
        with pytest.raises(TakenOver):
            old.append(entry(3), "old")
    assert [(each.iteration, each.writer_id) for each in Journal(store).entries] == [(1, "old"), (2, "new")]


def test_an_append_whose_reply_was_lost_is_found_again(store, monkeypatch):
    def lose_the_reply(key, content):
        type(store).create(store, key, content)
        raise TransientError("connection reset")

    journal = Journal(store)
    with monkeypatch.context() as patch, pytest.raises(TransientError):
        patch.setattr(store, "create", lose_the_reply)
        journal.append(entry(), "me")
    journal.catch_up("me")
    assert journal.entries == Journal(store).entries != []


@pytest.mark.parametrize(
    ("key", "content", "message"),
    [
        ("000001", json.dumps({"format": FORMAT + 1}), "Upgrade Ratchet"),
        ("000001", "{", "damaged"),
        ("000002", "{}", "missing"),
    ],
)
def test_a_journal_that_cannot_be_trusted_is_refused(tmp_path, key, content, message):
    store = open_store(tmp_path)
    store.write(f"journal/{key}.json", content.encode())
    with pytest.raises(RatchetError, match=message):
        Journal(store)


@pytest.mark.parametrize("name", ["../other", "/etc", "a/../../b", ".."])
def test_no_name_or_key_leads_outside_the_store(tmp_path, name):
    with pytest.raises(InputError, match="cannot name a run"):
        run_folder(open_store(tmp_path), name)
    with pytest.raises(ValueError, match="outside the run"):
        File(key=name, size=0, sha256="")
    with pytest.raises(ValueError, match="should match pattern"):
        File(key="key", size=0, sha256="", run=name)
    with pytest.raises(ValueError, match="should match pattern"):
        Parent(run=name, iteration=1, stage="blend")
    with pytest.raises(ValueError, match="outside the run"):
        Joined(iteration=1, source="s", files=[Part(name, "", 1)], position=0)
    with pytest.raises(InputError, match="outside the run"):
        open_store(tmp_path).read([name])


@pytest.mark.parametrize("link", ["run", "run/folder", "run/folder/file"])
def test_no_symbolic_link_leads_outside_the_store(link):
    file = (open_store("outside") / "run").write("folder/file", b"private")
    folder = open_store("store") / "run"
    Path("store", link).parent.mkdir(parents=True)
    Path("store", link).symlink_to(Path("outside", link).absolute())
    for attempt in [
        lambda: pickle.loads(pickle.dumps(folder)).read_checked(file),
        lambda: (open_store("store") / "rerun").check(file.model_copy(update={"run": "run"})),
        lambda: folder.download_folder([file], Path("down")),
        lambda: folder.write(file.key, b"changed"),
        lambda: folder.remove([file.key]),
    ]:
        with pytest.raises(RatchetError, match="is a symbolic link"):
            attempt()
    assert open_store("store").names() == ([] if link == "run" else ["run"])
    assert link == "run" or open_store("store").sizes("run") == {}
    assert snapshot(".") == {Path("outside/run/folder/file"): b"private"} | snapshot("store")


def test_the_store_itself_may_be_a_symbolic_link():
    Path("disk").mkdir()
    Path("store").symlink_to("disk")
    folder = open_store("store") / "run"
    assert folder.read_checked(folder.write("a/b", b"kept")) == Path("disk/run/a/b").read_bytes()


def test_a_listing_reaches_every_depth_and_no_neighbour(store):
    for key in ("a/1", "a/b/2", "a/b/3", "ab/4"):
        store.write(key, key.encode())
    assert store.sizes("a") == {"a/1": 3, "a/b/2": 5, "a/b/3": 5}
    assert (store.sizes("a", after="a/b/2"), store.sizes("none")) == ({"a/b/3": 5}, {})
    store.remove(["a/b/2", "a/b/3"])
    assert store.is_remote or store.names("a") == ["1"]


@pytest.mark.slow
def test_a_listing_goes_on_over_many_pages(s3, monkeypatch):
    store = open_store(s3)
    keys = [store.write(f"a/{number}", b"").key for number in range(7)]
    monkeypatch.setattr(store._fs, "call_s3", partial(store._fs.call_s3, MaxKeys=2))
    assert list(store.sizes("a", after="a/1")) == keys[2:]


def test_records_come_back_from_tables_as_they_went_in():
    draws = [draw(answer="007", row={"x": [1, {"y": None}]}), draw([{"role": "user", "content": "é"}], 1)]
    scored = [sample(token_ids=[1], logprobs=[-0.5], seed=2**62, rewards={"a": None}, unscored="declined")]
    assert tables.decode(tables.encode("prompts", draws)) == draws
    for origin in ({"origin": "sampled", "weights_from": 0}, {"origin": "fixed"}):
        stored = [replace(each, **origin) for each in scored]
        assert tables.decode(tables.encode("scores", stored)) == stored
    assert tables.decode(tables.encode("examples", [])) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "bucket", "message"),
    [
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "runs", "no credentials.*AWS_ACCESS_KEY_ID"),
        ({"AWS_SECRET_ACCESS_KEY": "wrong"}, "runs", "refused access"),
        ({"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}, "runs", "Cannot reach.*AWS_ENDPOINT_URL"),
        ({}, "no-such-bucket", "bucket .* does not exist"),
    ],
)
def test_an_s3_store_that_cannot_be_used_says_why(s3, monkeypatch, variables, bucket, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    with pytest.raises(InputError, match=message):
        open_store(f"s3://{bucket}/prefix")
