import pytest

from ratchet.engines.protocol import Engine
from ratchet.engines.shards import run_shards


class LastFirst(Engine):
    """Answers its newest request at each step, with that request. Notes which it held at once."""

    def __init__(self, lookahead):
        super().__init__()
        self.lookahead, self.jobs, self.held = lookahead, [], []

    def _start(self, jobs):
        self.jobs += jobs

    def _step(self):
        self.held.append({job.request for job in self.jobs})
        (job := self.jobs.pop()).finish(job.request)


SHARDS = [[1, 2], [], [3], [4, 5, 6], [7]]


@pytest.mark.parametrize("lookahead", [0, 1, 3, 100])
def test_results_come_in_order_and_each_is_counted(lookahead):
    counted = []
    assert list(run_shards(LastFirst(lookahead), SHARDS, lambda: counted.append(1))) == SHARDS
    assert len(counted) == 7


def test_without_lookahead_a_shard_has_the_engine_to_itself_and_is_given_before_the_next_is_read():
    engine, upcoming = LastFirst(0), iter(SHARDS)
    assert next(run_shards(engine, upcoming)) == [1, 2] and list(upcoming) == SHARDS[1:]
    list(run_shards(engine, SHARDS[1:]))
    assert engine.held == [{1, 2}, {1}, {3}, {4, 5, 6}, {4, 5}, {4}, {7}]


def test_an_engine_is_kept_full_behind_a_slow_request_and_no_fuller():
    list(run_shards(engine := LastFirst(3), [[number] for number in range(6)]))
    assert engine.held == [{0, 1, 2}, {0, 1, 3}, {0, 1, 4}, {0, 1, 5}, {0, 1}, {0}]


def test_a_failed_request_fails_its_own_shard_and_cancels_the_later_ones():
    class InTurn(LastFirst):
        def _step(self):
            (job := self.jobs.pop(0)).finish(job.request)

    results = run_shards(engine := InTurn(100), [[1], [ValueError("bad")], [3], [4]])
    assert next(results) == [1]
    with pytest.raises(ValueError, match="bad"):
        next(results)
    assert [job.cancelled() for job in engine.jobs] == [True, True]


def test_an_engine_that_fails_leaves_nobody_waiting():
    future = (engine := LastFirst(0)).submit(1)
    with pytest.raises(ZeroDivisionError):
        engine.run_until(lambda: 1 / 0)
    assert future.cancelled()
