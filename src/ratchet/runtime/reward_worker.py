"""Runs each reward in a worker of its own."""

import hashlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

from cachetools import FIFOCache

from ratchet.errors import RatchetError
from ratchet.functions import freeze
from ratchet.models.locate import ModelFolder
from ratchet.recipe import Recipe
from ratchet.recipe.rewards import AnyReward, CodeReward, NeuralReward, PythonReward, RuleReward
from ratchet.records import LARGEST_REWARD, Sample
from ratchet.roles import build
from ratchet.score.reward import Reward, Score
from ratchet.workers.worker import Worker, WorkerDied, WorkerTimedOut

log = logging.getLogger(__name__)

MOST_SCORED_AHEAD = 2**15


class RewardWorker:
    """A reward in a worker, where it can be killed if it hangs. That costs one row, not the stage."""

    def __init__(self, settings: AnyReward, recipe: Recipe, models: Mapping[str, ModelFolder], **where: Any) -> None:
        """`where` holds `Worker`'s options for where it runs."""
        if isinstance(settings, PythonReward):  # a worker that is started again must run the same code
            settings = settings.model_copy(update={"function": freeze(settings.function)})
        self._where = where
        self.settings = settings
        # The sandbox keeps the time of each program, and none can hang or end the worker.
        self._timeout = None if isinstance(settings, CodeReward) else getattr(settings, "timeout", None)
        self._stuck_after = 60 * recipe.stuck_after_minutes
        self._has_said_where = self._is_stopped = False
        self._ahead = FIFOCache[bytes, Score](MOST_SCORED_AHEAD)
        self._build = partial(build.reward, settings)
        if isinstance(settings, PythonReward):
            self._build = partial(self._build, iterations=recipe.iterations)
        elif isinstance(settings, CodeReward):
            self._build = partial(self._build, sandbox=recipe.sandbox)
        elif isinstance(settings, NeuralReward):
            self._build = partial(self._build, models[settings.model] if settings.local_model else None, recipe)
        self._worker = self._start()

    def prepare(self, weights: bool = True) -> Reward:
        if self._is_stopped:  # by another thread, while this one scores
            raise RatchetError(f"The reward '{self.settings.name}' has been stopped with the run.")
        if not self._worker.alive:
            self._worker = self._start()
        reward = self._worker.remote
        reward.prepare(weights)
        return reward

    def score(self, samples: Sequence[Sample]) -> Iterator[Score]:
        on_timeout = self.settings.on_timeout if isinstance(self.settings, PythonReward) else None
        timeouts = 0
        for score in self._scores(samples):
            if on_timeout is not None and (score.unscored or "").startswith("timeout: "):
                score, timeouts = Score(on_timeout), timeouts + 1
            if score.value is not None and not abs(score.value) < LARGEST_REWARD:
                score = Score(None, f"not_finite: it gave {score.value:g}, and the limit is ±{LARGEST_REWARD:g}")
            yield score
        if timeouts:
            log.warning(
                "The reward '%s' timed out on %d of %d responses, which score %g (on_timeout).",
                *(self.settings.name, timeouts, len(samples), on_timeout),
            )

    def score_ahead(self, samples: Sequence[Sample]) -> None:
        """For a rule, which `score` then need not ask again."""
        self._ahead.update(zip(map(_digest, samples), self._ask(samples), strict=True))

    def park(self) -> None:
        if self._worker.alive:
            self._worker.remote.park()

    def stop(self) -> None:
        self._is_stopped = True
        self._worker.stop()

    def _scores(self, samples: Sequence[Sample]) -> Iterator[Score]:
        if not isinstance(self.settings, RuleReward):
            return self._ask(samples)
        known = [self._ahead.pop(_digest(each), None) if self._ahead else None for each in samples]
        fresh = self._ask([each.without_tokens() for each, score in zip(samples, known, strict=True) if not score])
        return chain((score or next(fresh) for score in known), fresh)  # to its end, which frees the worker

    def _ask(self, samples: Sequence[Sample]) -> Iterator[Score]:
        done, died_at = 0, None
        while done < len(samples):
            reward = self.prepare()
            try:
                for score in reward.score(samples[done:]):
                    done += 1
                    yield score
            except (WorkerTimedOut, WorkerDied) as error:
                if self._timeout is None:  # it scores in batches, so no one row is to blame
                    raise
                if isinstance(error, WorkerTimedOut) and not self._has_said_where:
                    log.warning("%s %s", error, error.where)
                    self._has_said_where = True
                if isinstance(error, WorkerDied) and died_at != done:
                    died_at = done  # it may have been killed from outside, so only a second death blames the row
                elif done < len(samples):
                    done += 1
                    yield Score(None, f"{'timeout' if isinstance(error, WorkerTimedOut) else 'crash'}: {error}")

    def _start(self) -> Worker[Reward]:
        times_its_forks = isinstance(self.settings, PythonReward) and self.settings.concurrency > 1
        return Worker(
            f"reward '{self.settings.name}'",
            self._build,
            item_timeout=None if times_its_forks else self._timeout,
            stuck_after=self._stuck_after,
            **self._where,
        )


def _digest(sample: Sample) -> bytes:
    """Of all that a rule reads."""
    read = sample.prompt, sample.answer, sample.row, sample.response, sample.finish_reason, sample.transcript
    return hashlib.sha256(repr(read).encode()).digest()
