"""The folders in scratch that hold iterations' weights. Each is deleted once it is neither recent nor kept."""

from collections.abc import Collection
from pathlib import Path

from ratchet.models.locate import ModelFolder
from ratchet.runtime.launcher import LocalLauncher

MOST_RECENT = 2
"""So that a sampler can load its own weights again, and a rejection needs no download."""


class WeightFolders:
    def __init__(self, launcher: LocalLauncher) -> None:
        self._launcher = launcher
        self._recent: dict[int, Path] = {}
        self.kept: dict[int, ModelFolder | None] = {}
        """For a sampler that lags, whose thread reads them. None for weights that it was sent, and alone has."""
        self.adapters: set[Path] = set()
        """Those that hold an adapter alone."""

    def find(self, iteration: int) -> Path | None:
        return kept.path if (kept := self.kept.get(iteration)) else self._recent.get(iteration)

    def remember(self, iteration: int, folder: Path) -> None:
        self._recent.pop(iteration, None)
        self._recent[iteration] = folder
        while len(self._recent) > MOST_RECENT:
            self.forget(next(iter(self._recent)))

    def forget(self, iteration: int) -> None:
        if folder := self._recent.pop(iteration, None):
            self._discard(folder)

    def keep_only(self, iterations: Collection[int]) -> None:
        for iteration in self.kept.keys() - iterations:
            if kept := self.kept.pop(iteration):
                self._discard(kept.path)

    def _discard(self, folder: Path) -> None:
        if folder not in [*self._recent.values(), *(each.path for each in self.kept.values() if each)]:
            self.adapters.discard(folder)
            self._launcher.discard(folder)
