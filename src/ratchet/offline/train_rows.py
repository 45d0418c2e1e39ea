"""What `ratchet train` reads: the examples to train on, and those to validate with."""

import logging
from collections import Counter, defaultdict
from dataclasses import replace

from ratchet.errors import InputError
from ratchet.files import columns, examples
from ratchet.offline.rows import stage_rows
from ratchet.progress import tally
from ratchet.recipe import Recipe
from ratchet.recipe.sources import Source
from ratchet.records import Sample
from ratchet.train.losses import needs_of

log = logging.getLogger(__name__)


def read_samples(recipe: Recipe, source: Source, dropped: Counter[str], left_out: Counter[str] | None) -> list[Sample]:
    """`left_out` counts the assistant turns that get no loss."""
    needs = needs_of(recipe.train)
    trains_on, turns = needs.trains_on, recipe.train.turns or ("all" if needs.trains_reward_model else "last")
    samples, rows, recognised = [], stage_rows(source, dropped), defaultdict[str, set[str]](set)
    for sample in examples.read_examples(rows, source, trains_on, dropped, recognised, turns, left_out):
        if sample.finished or trains_on != "responses" or recipe.select.keep_cut_off:
            samples.append(columns.with_system(sample, recipe.data.system))
        else:
            dropped["cut_off"] += 1
    for warning in columns.doubts(source, recognised, recipe.data.format):
        log.warning("%s", warning)
    if not samples:
        advice = " To train on cut-off responses all the same, set select.keep_cut_off." if dropped["cut_off"] else ""
        raise InputError(f"No row of {source.path} can be trained on: {tally(dropped)}.{advice}")
    return samples


def read_validation(recipe: Recipe) -> list[Sample]:
    """Those of `evaluate.sources`, each of whose groups has a draw of its own."""
    if recipe.evaluate.sources and needs_of(recipe.train).trains_on == "advantages":
        raise InputError(f"The loss {recipe.train.loss} has no held-out figure. Use `ratchet evaluate` afterwards.")
    samples: list[Sample] = []
    for source in recipe.evaluate.sources:
        first = samples[-1].draw + 1 if samples else 0
        read = read_samples(recipe, source, dropped := Counter[str](), None)
        samples += [replace(sample, draw=first + sample.draw) for sample in read]
        if dropped:
            log.info("Of the validation rows in %s, these are left out: %s.", source.path, tally(dropped))
    return samples
