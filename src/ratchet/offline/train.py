"""`ratchet train`."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from ratchet import progress
from ratchet.errors import InputError
from ratchet.files import columns, examples
from ratchet.files.write import new_folder, require_free_folder
from ratchet.offline.rendered import adopt_rendered_layout
from ratchet.offline.result import Result
from ratchet.offline.rows import stage_rows
from ratchet.preflight.inputs import locate_models
from ratchet.preflight.preview import previewed
from ratchet.preflight.unused import TEMPLATES, warn_of_unused
from ratchet.recipe import Recipe
from ratchet.runtime.weights import Weights
from ratchet.runtime.workers import start_workers
from ratchet.seeds import derive_seed
from ratchet.train.losses import needs_of

log = logging.getLogger(__name__)


def train_file(recipe: Recipe, folder: Path, overrides: Sequence[str] = ()) -> Result:
    """`overrides` are those that the recipe was loaded with, for notices."""
    require_free_folder(folder)
    [source], settings, dropped = recipe.data.sources, recipe.train, Counter[str]()
    adopt_rendered_layout(recipe)
    if "loss" not in settings.model_fields_set and (loss := examples.loss_for(source)) != settings.loss:
        log.info("The file's columns are those of the %s loss, so that is used.", loss)
        settings.loss = loss
    if needs_of(settings).needs_teacher:
        raise InputError(f"train.loss {settings.loss} asks a teacher about fresh samples, so it works only in a run.")
    trains_on = needs_of(settings).trains_on
    asked = recipe.generate.temperature if "temperature" in recipe.generate.model_fields_set else None
    stated = examples.sampling_temperature(source) if trains_on == "advantages" else None
    recipe.generate.temperature = stated or recipe.generate.temperature
    samples, rows, recognised = [], stage_rows(source, dropped), defaultdict[str, set[str]](set)
    for sample in examples.read_examples(rows, source, trains_on, dropped, recognised):
        if sample.finished or trains_on != "responses" or recipe.select.keep_cut_off:
            samples.append(columns.with_system(sample, recipe.data.system))
        else:
            dropped["cut_off"] += 1
    for warning in columns.doubts(source, recognised, recipe.data.format):
        log.warning("%s", warning)
    if not samples:
        advice = " To train on cut-off responses all the same, set select.keep_cut_off." if dropped["cut_off"] else ""
        raise InputError(f"No row of {source.path} can be trained on: {progress.tally(dropped)}.{advice}")
    recipe._has_tools = any(sample.has_tools and sample.transcript for sample in samples)
    if trains_on == "advantages" and not (stated or asked):
        log.info(
            "The responses are assumed to be sampled at temperature 1. If they were not, set generate.temperature."
        )
        samples = [replace(sample, logprobs=None) for sample in samples]  # they hold for one temperature only
    warn_of_unused(
        recipe,
        "train",
        overrides,
        (all(sample.prompt_token_ids for sample in samples), TEMPLATES, "because the rows bring their token ids"),
        (stated not in (None, asked), "generate.temperature", f"because the file has {examples.TEMPERATURE}"),
        (
            not any(sample.logprobs for sample in samples),
            "train.grpo.importance_cap",
            "without the sampler's log-probs",
        ),
    )
    with (
        new_folder(folder) as draft,
        start_workers(recipe, locate_models(recipe.model, [], {}), ["trainer"]) as workers,
    ):
        trainer = workers.weights.load_trainer(Weights())
        for warning in trainer.notices(previewed(samples)):
            log.warning("%s", warning)
        work = trainer.begin(samples, derive_seed(recipe.seed, "train", 0), steps_before=0)
        with progress.track("log-probs", work.to_measure):
            for span in work.spans_to_measure():
                trainer.recall(span.start, trainer.measure(span, at_start=True))
        with progress.track("train", work.examples * settings.epochs):
            steps = [trainer.step(index) for index in range(work.steps)]
        trainer.save_model(draft)
    remark = f"Steps: {len(steps):,}, with a mean loss of {fmean(step.loss for step in steps):.4f}."
    return Result(work.examples, dropped + work.dropped, remark)
