"""`ratchet select`."""

import hashlib
import json
import logging
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress, pairwise
from pathlib import Path

import numpy as np

from ratchet import progress
from ratchet.errors import InputError, RatchetError
from ratchet.files import cells, columns, examples, run_rows
from ratchet.files.spool import Spool
from ratchet.files.write import Output
from ratchet.offline.result import Result
from ratchet.offline.rows import stage_rows
from ratchet.recipe import Recipe
from ratchet.records import Row, Sample
from ratchet.runtime.workers import start_selector
from ratchet.select.normalize import Normalizer
from ratchet.select.stage import nothing_kept, too_many_cut_off, traits_of

log = logging.getLogger(__name__)


def select_file(recipe: Recipe, path: Path) -> Result:
    gives = traits_of(recipe.select).gives
    output = Output(path, recipe.data.sources)
    [source] = recipe.data.sources
    samples, keys, cut_off = Spool[Sample](), bytearray(), 0
    dropped = Counter[str]()
    for index, line in stage_rows(source, dropped):
        fields = columns.sample_fields(line, source, index)
        reward = cells.number(line, "reward", "Run `ratchet score` on the file first.")
        samples.append(sample := Sample(**fields, reward=reward))
        if cells.cell(line, "prompt_id") is None:
            keys += columns.identity(sample)
        else:
            keys += group_key(run_rows.draw_of(line.row) if run_rows.is_from_run(line.row) else sample.prompt_id)
        cut_off += sample.finish_reason not in ("stop", "max_turns")
    normalize = Normalizer(samples) if recipe.score.normalize else lambda sample: sample

    def rows(kept: Mapping[int, Sample], sample: Sample) -> list[Row]:
        if gives == "pairs":
            return [examples.pair_row(sample, kept[k]) | run_rows.reselected(sample.row) for k in sample.beats]
        written: Row = dict.fromkeys(cells.spellings(sample.row, ["advantage"])) | run_rows.reselected(sample.row)
        written |= {"reward": sample.reward} if recipe.score.normalize else {}
        written |= {} if sample.advantage is None else {"advantage": sample.advantage}
        if recipe.select.method == "conditional":
            written |= dict.fromkeys(cells.spellings(sample.row, ["prompt_token_ids"]))
            written |= {**columns.asked_columns(sample), "response": sample.response}
        return [output.merge(sample.row, written)]

    # Groups may be interleaved, so their rows wait on disk under the number of the row that they came from.
    selected, places = Spool[list[Row]](), array("i", [-1]) * len(samples)
    with start_selector(recipe) as select, progress.track("select", len(samples)):
        for group in groups(keys):
            members = [replace(normalize(samples[index]), draw=group[0], k=index) for index in group]
            if gives != "responses" and len(set(map(columns.identity, members))) > 1:
                raise InputError(
                    f"In {source.path}, different prompts have the prompt_id '{members[0].prompt_id}', and their "
                    "responses cannot be compared. Correct that column, or remove it to group by the prompt."
                )
            outcome = select(members)
            progress.advance(len(members))
            dropped += outcome.drop_counts
            kept = {sample.k: sample for sample in outcome.kept}
            for index, sample in kept.items():
                places[index] = len(selected)
                selected.append(rows(kept, sample))
    reason = too_many_cut_off(len(samples), cut_off, recipe.select)
    if not selected:
        raise RatchetError(reason or nothing_kept(dropped))
    if reason:
        log.warning("%s", reason)
    written = output.write(row for place in places if place >= 0 for row in selected[place])
    remark = f"Each is a pair, and they hold {len(selected):,} responses." if gives == "pairs" else ""
    return Result(written, dropped, remark)


def group_key(identity: object) -> bytes:
    return hashlib.blake2b(json.dumps(identity, sort_keys=True).encode(), digest_size=16).digest()


def groups(keys: bytes | bytearray) -> Iterator[Sequence[int]]:
    """The indices that share each `group_key`, in the order in which the keys first come."""
    each = np.frombuffer(keys, dtype="S16")
    following, is_first = array("I", [0]) * len(each), bytearray([True]) * len(each)  # five bytes a row
    for index, after in pairwise(np.argsort(each, kind="stable")):
        if each[index] == each[after]:
            following[index], is_first[after] = after, False
    for first in compress(range(len(each)), is_first):
        group = [first]
        while following[group[-1]]:
            group.append(following[group[-1]])
        yield group
