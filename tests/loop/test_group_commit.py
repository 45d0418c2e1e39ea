"""On vLLM, the sampler goes on while shards are committed, and those that are ready together become one."""

import threading
from contextlib import closing

import pytest

from ratchet import RatchetError, open_run, run_recipe
from ratchet.loop.group_commit import joined
from ratchet.loop.shards import JournalTable
from ratchet.records import Outcome
from ratchet.runtime.read_ahead import ReadAhead
from ratchet.store.journal import Journal
from ratchet.store.location import open_store
from ratchet.store.objects import Store
from tests.support import stand_in
from tests.support.processes import wait_for
from tests.support.workers import InlineWorker

JOB = ["iterations=1", "generate.shard_size=4"]
VLLM = [*JOB, "generate.engine=vllm"]


def spans(name):
    entries = Journal(open_store("runs") / name).entries
    return [(each.start, each.stop) for each in entries if each.kind == "shard" and each.table == "samples"]


@pytest.fixture
def slow_store(monkeypatch):
    """The first commit lasts until the sampler has ended. It fails after the shards that the list says."""
    sample, commit, fails_after = stand_in.Sampler.sample, JournalTable.commit, []
    is_committing, has_ended, read = threading.Event(), threading.Event(), ReadAhead._read

    def sampling(sampler, shards, *arguments):
        for number, outcome in enumerate(sample(sampler, shards, *arguments)):
            if number and outcome.kept[0].source == "train":
                assert is_committing.wait(60)
                if fails_after == [number]:
                    raise RatchetError(f"It failed after {fails_after.pop()}.")
            yield outcome

    def reading(ahead):
        try:
            read(ahead)
        finally:
            if is_committing.is_set():
                has_ended.set()

    def committing(table, draft):
        if table._table == "samples":
            is_committing.set()
            assert has_ended.wait(60), "the commit holds the sampler up"
        commit(table, draft)

    def install():
        monkeypatch.setattr(stand_in.Sampler, "sample", sampling)
        monkeypatch.setattr(ReadAhead, "_read", reading)
        monkeypatch.setattr(JournalTable, "commit", committing)
        return fails_after

    return install


def test_shards_that_end_during_a_commit_become_one_and_the_results_are_the_same(stand_in_recipe, slow_store):
    apart = run_recipe(stand_in_recipe, name="apart", overrides=JOB)
    slow_store()
    together = run_recipe(stand_in_recipe, name="together", overrides=VLLM)
    assert len(spans("apart")) == 12 and spans("together") == [(0, 1), (1, 12)]
    assert together.table("examples") == apart.table("examples")
    assert together.status()["iterations"][0]["weights"] == apart.status()["iterations"][0]["weights"]


def test_what_ended_before_a_failure_is_committed(stand_in_recipe, slow_store):
    slow_store().append(5)
    with pytest.raises(RatchetError, match="after 5"):
        run_recipe(stand_in_recipe, overrides=VLLM)
    assert spans("demo") == [(0, 1), (1, 5)]
    run_recipe(stand_in_recipe, overrides=VLLM)
    assert sorted(open_run("demo").table("samples")["draw"].to_pylist()) == sorted([*range(12)] * 4)


def test_shards_are_not_joined_across_one_that_is_committed():
    shards = [(range(start, start + 2), Outcome([start], [-start])) for start in (0, 2, 6)]
    assert joined(shards) == [(range(4), Outcome([0, 2], [0, -2])), (range(6, 8), Outcome([6], [-6]))]


def test_reading_ahead_is_bounded_and_closing_frees_the_worker():
    worker, made = InlineWorker("list", list), []
    with closing(ReadAhead(worker, (made.append(each) or each for each in range(100)), most=3)) as ready:
        first = next(iter(ready))
        wait_for(lambda: len(made) == len(first) + 4)  # three wait, and it holds one
    worker.remote.clear()
    assert first == list(range(len(first))) and len(first) <= 3 and len(made) <= len(first) + 5


def test_a_distant_store_gets_the_examples_of_many_shards_at_once(stand_in_recipe, monkeypatch):
    near, write, together = run_recipe(stand_in_recipe, name="near", overrides=JOB), Store.write, threading.Barrier(12)

    def waiting_for_the_others(store, key, content):
        if "/examples/" in key:
            together.wait(60)
        return write(store, key, content)

    monkeypatch.setattr(Store, "is_remote", True)
    monkeypatch.setattr(Store, "write", waiting_for_the_others)
    far = run_recipe(stand_in_recipe, name="far", overrides=JOB)
    assert far.table("examples") == near.table("examples")
    assert far.status()["iterations"][0]["stages"]["select"]["dropped"]
    assert far.status()["iterations"][0]["weights"] == near.status()["iterations"][0]["weights"]
