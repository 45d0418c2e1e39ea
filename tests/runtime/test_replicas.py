"""How shards are shared among samplers on several machines. tests/runtime/test_cluster.py has them lose nodes."""

import threading
from types import SimpleNamespace

import pytest

from ratchet.runtime.replicas import Replicas
from tests.support.workers import InlineWorker


@pytest.mark.parametrize(("one_at_a_time", "by_the_other"), [(True, [1, 2, 3, 4, 5]), (False, [1, 3, 5])])
def test_a_long_shard_holds_up_no_other_replica(one_at_a_time, by_the_other):
    last_is_done, before_the_first = threading.Event(), []

    def sample(shards):
        for shard in shards:
            if shard == 0:
                assert last_is_done.wait(60)
            elif not last_is_done.is_set():
                before_the_first.append(shard)
            if shard == 5:
                last_is_done.set()
            yield shard

    def start(_):
        return InlineWorker("sampler", lambda: SimpleNamespace(sample=sample))

    assert list(Replicas(start, lambda: [0, 1], one_at_a_time).remote.sample(range(6))) == list(range(6))
    assert before_the_first == by_the_other


def test_a_replica_that_is_found_lost_between_shards_gets_a_warning(caplog):
    has_failed = threading.Event()

    def sample(shards):
        if shards == [0]:
            workers[0].is_doomed, workers[0].alive, workers[0].stop = True, False, has_failed.set
        else:
            assert has_failed.wait(30)
        return iter(shards)

    workers = [InlineWorker("sampler", lambda: SimpleNamespace(sample=sample)) for _ in range(2)]
    assert list(Replicas(workers.__getitem__, lambda: [0, 1], one_at_a_time=True).remote.sample(range(3))) == [0, 1, 2]
    assert caplog.text.count("The surviving replicas take over") == 1
