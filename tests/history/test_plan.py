from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from ratchet.history.state import State
from ratchet.loop.shards import JournalTable
from ratchet.runtime.shards import missing
from ratchet.store.entries import File, Shard


@given(st.lists(st.tuples(st.integers(1, 5), st.booleans()), max_size=8), st.integers(1, 7))
def test_missing_shards_fill_exactly_the_gaps_at_any_shard_size(stretches, size):
    shards, total, file = [], 0, File(key="k", size=0, sha256="")
    for length, committed in stretches:
        if committed:
            shards.append(Shard(iteration=1, table="samples", start=total, stop=total + length, file=file, rows=0))
        total += length
    spans = missing(
        JournalTable(SimpleNamespace(state=State().apply(reversed(shards))), 1, "samples"), range(total), size
    )
    assert sorted(number for span in [*spans, *(shard.draws for shard in shards)] for number in span) == [*range(total)]
    assert all(0 < len(span) <= size for span in spans)
