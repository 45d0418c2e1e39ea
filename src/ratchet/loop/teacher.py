"""Under `generate.by: teacher`: from draws to the teacher's responses, in the student's tokens."""

import logging
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import tee

from ratchet import progress
from ratchet.errors import DamagedError, Preempted
from ratchet.generate.teacher import Question, questions, to_samples, tokens_used
from ratchet.loop import preemption
from ratchet.loop.shards import Draft
from ratchet.loop.writer import RunWriter
from ratchet.records import Draw, Drop, Outcome
from ratchet.runtime.workers import Workers
from ratchet.store.entries import Opened, Phase
from ratchet.store.jobs import read_job
from ratchet.store.journal import Journal
from ratchet.store.objects import Store
from ratchet.store.reply_log import ReplyLog

log = logging.getLogger(__name__)


@contextmanager
def teachers_drafts(
    run: RunWriter, workers: Workers, iteration: int, shards: Sequence[Sequence[Draw]], ks: range, inputs: Sequence[int]
) -> Iterator[Iterator[Draft]]:
    """A draft for each shard. If the block fails, or SIGTERM comes, the replies under way are still awaited."""
    try:
        with closing(_drafts(run, workers, iteration, shards, ks, inputs)) as drafts:
            yield drafts
    except (Exception, Preempted):
        if not preemption.has_run_out():
            workers.teacher.drain()
        raise


def _drafts(
    run: RunWriter, workers: Workers, iteration: int, shards: Sequence[Sequence[Draw]], ks: range, inputs: Sequence[int]
) -> Generator[Draft, None, None]:
    recipe, opened = run.recipe, run.state.opened
    assert recipe.teacher
    assert opened

    def prepare(shard: Sequence[Draw]) -> tuple[list[Question], list[Drop]]:
        """Nothing is paid for a prompt that the student cannot take."""
        skipped = workers.pool.trainer.remote.skipped(shard)
        dropped = [
            Drop(each.prompt_id, each.draw, k, skipped[each.draw]) for each in shard if each.draw in skipped for k in ks
        ]
        progress.advance(len(dropped))
        usable = [each for each in shard if each.draw not in skipped]
        return questions(usable, ks, recipe, opened.fingerprints["teacher"].digest), dropped

    prepared, for_teacher = tee(map(prepare, shards))
    relatives = [*_ancestors(run.folder, opened), *_other_phases(run.folder, run.state.phase)]
    stored, reported = ReplyLog(run.folder, iteration, relatives), set[str]()
    answering = workers.teacher.answer((asked for asked, _ in for_teacher), stored, preemption.stop_if_noticed)
    with closing(answering):
        for shard, (asked, dropped), replies in zip(shards, prepared, answering, strict=True):
            for question, reply in zip(asked, replies, strict=True):
                reason, _, detail = (reply.failure or "").partition(": ")
                if reason and reason not in reported:
                    log.warning(
                        "The teacher gave no response to %s, and may not to others: %s", question.draw.prompt_id, detail
                    )
                    reported.add(reason)
            written = to_samples(shard, asked, replies, recipe.teacher.keep_reasoning)
            tokenized = workers.pool.trainer.remote.tokenize(written.kept)
            outcome = Outcome(tokenized.kept, [*dropped, *written.dropped, *tokenized.dropped])
            span = range(shard[0].draw, shard[-1].draw + 1)
            yield Draft(span, outcome, inputs, first_k=ks.start, counts=tokens_used(replies))


def _ancestors(folder: Store, opened: Opened) -> Iterator[Store]:
    """The runs that this one was branched from, as far as they can be read."""
    parent, seen = opened.parent, {folder.name}
    while parent and parent.run not in seen:
        seen.add(parent.run)
        yield (ancestor := folder.parent / parent.run)
        try:
            parent = next((each.parent for each in Journal(ancestor).entries if isinstance(each, Opened)), None)
        except DamagedError:
            return


def _other_phases(folder: Store, phase: Phase | None) -> list[Store]:
    """Of its job, and of the jobs that this descends from. A phase that is renamed or rerun whole has no parent."""
    if not phase:
        return []
    store = folder.parent
    record = read_job(store / phase.job)
    prefixes = tuple(f"{job}." for job in (phase.job, *(record.aliases if record else ())))
    return [store / name for name in store.names() if name.startswith(prefixes) and name != folder.name]
