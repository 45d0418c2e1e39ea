"""The score stage: from samples to scores, while the sampler works if that is possible, and afterwards."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from ratchet import progress
from ratchet.errors import TransientError
from ratchet.history.sums import rows
from ratchet.loop import preemption
from ratchet.loop.rounds import scored_draft
from ratchet.loop.shards import Draft, JournalTable, read
from ratchet.loop.writer import RunWriter
from ratchet.recipe.rewards import AnyReward, rows_at_once
from ratchet.records import Sample
from ratchet.runtime.scorer_client import ScorerClient
from ratchet.runtime.shards import run_shards
from ratchet.score.stage import Failures
from ratchet.select.stage import SelectSamples
from ratchet.store.entries import Shard, Table
from ratchet.store.tables import SPLITS

log = logging.getLogger(__name__)


def score(run: RunWriter, scorer: ScorerClient, select: SelectSamples, iteration: int) -> None:
    Scoring(run, scorer, iteration, "samples", select).finish()


class Scoring:
    """A shard that mostly failed is committed only if the table as a whole passes.

    Otherwise a reward that was down for a while would leave its failures in the journal, and no resume could score
    those rows again.
    """

    def __init__(
        self, run: RunWriter, scorer: ScorerClient, iteration: int, source: Table, select: SelectSamples | None = None
    ) -> None:
        """Under `generate.adaptive`, `select` tells which training prompts need more responses."""
        self._scorer = scorer
        self._select = select if run.recipe.generate.adaptive else None
        self._run = run
        self._iteration = iteration
        self._source, self._table = source, dict(SPLITS.values())[source]
        self._rewards = run.recipe.score.rewards if source == "samples" else run.recipe.evaluation_rewards
        self._limit = run.recipe.score.max_unscored
        # Held-out responses need its log-probs only where no reward measures them.
        self._teacher = run.recipe.teacher if run.state.distils and (source == "samples" or not self._rewards) else None
        self._keeps_up = scorer.works_beside_sampler(self._rewards)
        self._keeps_up &= not self._teacher or scorer.teacher_works_beside_sampler(self._teacher)
        self._scores_ahead = True
        self._failures = Failures()
        self._at_once = rows_at_once(self._rewards)
        self._waiting: list[Shard] = []

    def ahead(self, samples: Sequence[Sample]) -> None:
        """While their shard waits for its longest response. Nothing is committed."""
        if self._scores_ahead and not preemption.is_noticed():
            try:
                with progress.listening(lambda rows: None):
                    self._scorer.score_ahead(samples, self._rewards)
            except Exception:  # `keep_up` or `finish` meets it again, once the responses are committed
                self._scores_ahead = False

    def keep_up(self, *shards: Shard) -> None:
        """Between two of the sampler's shards. A reward in trouble is left to `finish`, so that sampling goes on."""
        self._waiting += shards
        if not self._keeps_up or rows(self._waiting) < self._at_once:
            return
        table = JournalTable(self._run, self._iteration, self._table)
        drafts, self._waiting = self._drafts(self._waiting), []
        while True:
            try:
                with progress.listening(lambda rows: None):
                    draft = next(drafts, None)
            except TransientError as error:
                log.warning("%s Scoring waits until sampling is over.", error)
                self._keeps_up = False
                return
            if draft is None:
                return
            if self._mostly_failed(draft):
                self._keeps_up = False
                return
            self._failures.add(draft.outcome.kept)
            table.commit(draft)

    def finish(self, control: Sequence[Shard] = ()) -> None:
        """`control` holds answers that the rewards have scored before. If they still can, failures are the model's."""
        todo, committed = self.pending(), self._run.state.shards(self._iteration, self._table)

        def drafts() -> Iterator[Draft]:
            doubtful = []
            for draft in self._drafts(todo):
                self._failures.add(draft.outcome.kept)
                if self._mostly_failed(draft):
                    doubtful.append(draft)
                else:
                    yield draft
            if doubtful and not self._can_score_again(control):
                whole = Failures()
                for shard in self._run.state.shards(self._iteration, self._table):
                    whole.add(read(self._run, [shard]))
                for draft in doubtful:
                    whole.add(draft.outcome.kept)
                whole.require_at_most(self._limit)
            yield from doubtful

        table = JournalTable(self._run, self._iteration, self._table)
        run_shards(table, drafts(), table.label, rows([*todo, *committed]), rows(todo))
        self.warn_of_failures()

    def warn_of_failures(self) -> None:
        if self._failures.reasons:
            log.warning("%s", self._failures)

    def pending(self) -> list[Shard]:
        return self._run.state.unmatched(self._iteration, self._source, self._table)

    def _drafts(self, shards: Sequence[Shard]) -> Iterator[Draft]:
        """Small shards are scored together, or they would limit a reward's concurrency."""
        together: list[Shard] = []
        for shard in shards:
            together.append(shard)
            if rows(together) >= self._at_once or shard is shards[-1]:
                scored = iter(score_samples(self._scorer, read(self._run, together), self._rewards))
                for each in together:
                    own = list(islice(scored, each.rows))
                    if self._teacher:  # a shard at a time, so that its batches are the same after a resume
                        own = self._scorer.with_teacher_logprobs(own, as_loss=self._source != "samples")
                    yield scored_draft(self._run, each, own, self._select)
                together = []

    def _mostly_failed(self, draft: Draft) -> bool:
        return Failures().add(draft.outcome.kept).exceed(self._limit)

    def _can_score_again(self, control: Sequence[Shard]) -> bool:
        known = [sample for sample in read(self._run, control) if sample.reward is not None][:16]
        return bool(known) and not Failures().add(self._scorer.score(known, self._rewards)).exceed(self._limit)


def score_samples(scorer: ScorerClient, samples: Sequence[Sample], rewards: Sequence[AnyReward]) -> list[Sample]:
    """With no rewards they stay as they are."""
    scored = scorer.score(list(map(_last_exchange, samples)), rewards) if rewards else samples
    return [
        replace(new, prompt=old.prompt, transcript=old.transcript) for old, new in zip(samples, scored, strict=True)
    ]


def _last_exchange(sample: Sample) -> Sample:
    """A row's conversation is trained on from its first reply, but its last reply answers its last user turn."""
    turns = sample.transcript or []
    asked = max((place + 1 for place, turn in enumerate(turns[:-1]) if turn["role"] == "user"), default=0)
    if sample.origin != "file" or not asked:
        return sample
    return replace(sample, prompt=[*sample.messages, *turns[:asked]], transcript=turns[asked:])
