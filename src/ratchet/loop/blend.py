"""The blend stage: draws an iteration's prompts from the sources."""

import logging
from collections.abc import Mapping, Sequence

from ratchet.blend.mix import Growth, Mix, draw
from ratchet.blend.pool import Pool
from ratchet.loop.images import stored
from ratchet.loop.shards import Draft, JournalTable, StoredRun
from ratchet.loop.writer import RunWriter
from ratchet.records import Outcome
from ratchet.runtime.shards import missing
from ratchet.store.entries import Joined

log = logging.getLogger(__name__)


def blend(run: RunWriter, pools: Sequence[Pool], iteration: int, wave: range) -> None:
    if not run.state.covered(iteration, "prompts"):
        _join_new_files(run, pools, iteration)
    table, mix = JournalTable(run, iteration, "prompts"), prompt_mix(run, pools, run.state.cursors.get("prompts"))
    for span in missing(table, wave, size=len(wave)):
        draws = stored(run, iteration, list(draw(mix, iteration, span)))
        table.commit(Draft(span, Outcome(draws), cursor=dict(mix.cursor)))


def prompt_mix(run: StoredRun, pools: Sequence[Pool], cursor: Mapping[str, int] | None) -> Mix:
    growth = {pool.source.name: _growth(run, pool) for pool in pools if pool.source.growing}
    return Mix(pools, run.recipe.seed, cursor, growth)


def _join_new_files(run: RunWriter, pools: Sequence[Pool], iteration: int) -> None:
    for pool in (pool for pool in pools if pool.source.growing):
        pool.grow()
        name = pool.source.name
        if files := pool.parts[len(run.state.parts(name)) :]:
            position = run.state.cursors.get("prompts", {}).get(name, 0)
            run.commit(Joined(iteration=iteration, source=name, files=files, position=position))
            log.info("'%s' grows by %d prompts, in %d new files.", name, sum(each.rows for each in files), len(files))


def _growth(run: StoredRun, pool: Pool) -> Growth:
    rows = {part.file: part.rows for part in pool.parts}  # a rerun may hold out other prompts than its parent did
    joined = run.state.joined[pool.source.name]
    return [(entry.position, sum(rows[part.file] for part in entry.files)) for entry in joined]
