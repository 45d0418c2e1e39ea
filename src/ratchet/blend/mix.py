"""An endless, seeded sequence of prompts from several pools."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction

import numpy as np
import numpy.typing as npt

from ratchet.blend.pool import Pool
from ratchet.records import Draw, Prompt
from ratchet.seeds import derive_seed

Growth = Sequence[tuple[int, int]]
"""For each time that rows joined a source: how many prompts it had given by then, and how many rows they were."""


class Mix:
    """The next prompt always comes from the source furthest behind its share, so every stretch has the right mix.

    The whole state is the cursor, how many prompts each source has given, and the growth of those that grow.
    """

    def __init__(
        self,
        pools: Sequence[Pool],
        seed: int,
        cursor: Mapping[str, int] | None = None,
        growth: Mapping[str, Growth] | None = None,
    ) -> None:
        self._pools = {pool.source.name: pool for pool in pools}
        self._orders = {
            name: _Order(seed, name, (growth or {}).get(name) or [(0, len(pool.prompts))])
            for name, pool in self._pools.items()
        }
        self.cursor = dict(cursor or dict.fromkeys(self._pools, 0))
        weighted = any(pool.source.weight for pool in pools)
        weights = [Fraction(str(pool.source.weight or 1) if weighted else len(pool.prompts)) for pool in pools]
        self.shares = {name: weight / sum(weights) for name, weight in zip(self._pools, weights, strict=True)}

    def __iter__(self) -> Iterator[Prompt]:
        while True:
            position = sum(self.cursor.values()) + 1
            name = max(self.shares, key=lambda name: self.shares[name] * position - self.cursor[name])
            self.cursor[name] += 1
            yield self._pools[name].prompts[self._orders[name].row_at(self.cursor[name] - 1)]


class _Order:
    """A source's rows, shuffled anew for each pass. Rows that join are shuffled into what is left of the pass."""

    def __init__(self, seed: int, name: str, growth: Growth) -> None:
        self._seed, self._name = seed, name
        self._size, self._epoch, self._start = growth[0][1], 0, 0
        self._rows = self._shuffled(np.arange(self._size), 0)
        for position, added in growth[1:]:
            self._reach(position - 1 if position else 0)
            rest = np.concatenate([self._rows[position - self._start :], np.arange(self._size, self._size + added)])
            self._size, self._start = self._size + added, position
            self._rows = self._shuffled(rest, "joined", self._size)

    def row_at(self, position: int) -> int:
        """Positions are asked for in order."""
        self._reach(position)
        return int(self._rows[position - self._start])

    def _reach(self, position: int) -> None:
        if position >= (end := self._start + len(self._rows)):
            skipped = (position - end) // self._size
            self._epoch, self._start = self._epoch + 1 + skipped, end + skipped * self._size
            self._rows = self._shuffled(np.arange(self._size), self._epoch)

    def _shuffled(self, rows: npt.NDArray[np.int64], *purpose: str | int) -> npt.NDArray[np.int64]:
        # NumPy promises the same stream in every version for RandomState, and not for Generator.
        return np.random.RandomState(derive_seed(self._seed, "blend", self._name, *purpose) % 2**32).permutation(rows)


def draw(prompts: Iterable[Prompt], iteration: int, numbers: Iterable[int]) -> Iterator[Draw]:
    """As many prompts as there are numbers. No more are taken, so a mix's cursor stays true."""
    for number, prompt in zip(numbers, prompts, strict=False):
        yield Draw(**vars(prompt), iteration=iteration, draw=number)
