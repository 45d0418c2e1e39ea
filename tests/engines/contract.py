"""What every engine promises. A test class inherits this, and supplies the fixtures `engine` and `tokens_computed`.

The engine's model must not end a greedy answer to `PROMPT` by itself.
"""

from concurrent.futures import ThreadPoolExecutor

from ratchet.engines.protocol import Request
from ratchet.engines.shards import run_shards
from ratchet.recipe.generate import Sampling

PROMPT = [0, 40, 41]


def request(tokens, seed=0, prompt=PROMPT, **sampling):
    return Request(prompt, seed, Sampling(**{"temperature": 0, "max_new_tokens": tokens} | sampling))


def wait(engine, future):
    engine.run_until(future.done)
    return future.result()


class EngineContract:
    long = 200
    """Tokens that take much longer than a request's round trip."""

    def test_a_short_request_returns_before_a_long_one_and_so_does_one_that_comes_later(self, engine):
        long, short = engine.submit(request(self.long)), engine.submit(request(2))
        first = wait(engine, short)
        later = wait(engine, engine.submit(request(3)))
        assert not long.done()
        ids = wait(engine, long).token_ids
        assert (len(ids), first.token_ids, later.token_ids) == (self.long, ids[:2], ids[:3])

    def test_other_threads_can_hold_conversations_with_an_idle_engine(self, engine):
        def three_turns(ids):
            for _ in range(3):
                ids = ids + engine.submit(request(2, prompt=ids)).result(60).token_ids
            return ids

        finished = []
        with ThreadPoolExecutor(2) as threads:
            talks = [threads.submit(three_turns, PROMPT) for _ in range(2)]
            for talk in talks:
                talk.add_done_callback(lambda done: (finished.append(done), engine.wake()))
            engine.run_until(lambda: len(finished) == 2)
        assert [talk.result() for talk in talks] == [PROMPT + wait(engine, engine.submit(request(6))).token_ids] * 2

    def test_a_cancelled_request_is_computed_no_further(self, engine, tokens_computed):
        before = tokens_computed()
        abandoned, other = engine.submit(request(self.long, prompt=[0, 50])), engine.submit(request(self.long))
        wait(engine, engine.submit(request(2)))
        assert abandoned.cancel()
        wait(engine, other)  # by which time it would have ended
        assert self.long < tokens_computed() - before < 1.6 * self.long

    def test_abandoned_shards_are_computed_no_further(self, engine, tokens_computed):
        before = tokens_computed()
        results = run_shards(
            engine, [[request(2)], [request(self.long, prompt=[0, 50])], [request(self.long, prompt=[0, 51])]]
        )
        next(results)
        results.close()
        wait(engine, engine.submit(request(self.long)))
        assert self.long < tokens_computed() - before < 1.9 * self.long

    def test_parking_cancels_what_is_unfinished(self, engine):
        long = engine.submit(request(self.long))
        short = wait(engine, engine.submit(request(2)))
        engine.park()
        engine.unpark()
        assert long.cancelled()
        assert wait(engine, engine.submit(request(2))).token_ids == short.token_ids
