"""An endless, seeded sequence of prompts from several pools."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction

import numpy as np
import numpy.typing as npt

from ratchet.blend.pool import Pool
from ratchet.records import Draw, Prompt
from ratchet.seeds import derive_seed


class Mix:
    """The next prompt always comes from the source furthest behind its share, so every stretch has the right mix.

    The cursor, how many prompts each source has given, is the whole state.
    """

    def __init__(self, pools: Sequence[Pool], seed: int, cursor: Mapping[str, int] | None = None) -> None:
        self._pools = {pool.source.name: pool for pool in pools}
        self._seed = seed
        self.cursor = dict(cursor or dict.fromkeys(self._pools, 0))
        weighted = any(pool.source.weight for pool in pools)
        weights = [Fraction(str(pool.source.weight or 1) if weighted else len(pool.prompts)) for pool in pools]
        self.shares = {name: weight / sum(weights) for name, weight in zip(self._pools, weights, strict=True)}
        self._orders: dict[str, tuple[int, npt.NDArray[np.int64]]] = {}

    def __iter__(self) -> Iterator[Prompt]:
        while True:
            position = sum(self.cursor.values()) + 1
            name = max(self.shares, key=lambda name: self.shares[name] * position - self.cursor[name])
            prompts = self._pools[name].prompts
            epoch, offset = divmod(self.cursor[name], len(prompts))
            self.cursor[name] += 1
            yield prompts[self._order(name, epoch)[offset]]

    def _order(self, name: str, epoch: int) -> npt.NDArray[np.int64]:
        if name not in self._orders or self._orders[name][0] != epoch:
            # NumPy promises the same stream in every version for RandomState, and not for Generator.
            random = np.random.RandomState(derive_seed(self._seed, "blend", name, epoch) % 2**32)
            self._orders[name] = epoch, random.permutation(len(self._pools[name].prompts))
        return self._orders[name][1]


def draw(prompts: Iterable[Prompt], iteration: int, numbers: Iterable[int]) -> Iterator[Draw]:
    """As many prompts as there are numbers. No more are taken, so a mix's cursor stays true."""
    for number, prompt in zip(numbers, prompts, strict=False):
        yield Draw(**vars(prompt), iteration=iteration, draw=number)
