"""What the journal says of some shards together. No table is read."""

from collections import Counter
from collections.abc import Iterable

from ratchet.store.entries import Shard


def rows(shards: Iterable[Shard]) -> int:
    return sum(shard.rows for shard in shards)


def drops(shards: Iterable[Shard]) -> Counter[str]:
    return sum((Counter(shard.dropped) for shard in shards), Counter())


def total(shards: Iterable[Shard], count: str) -> float:
    return sum(shard.counts.get(count, 0) for shard in shards)
