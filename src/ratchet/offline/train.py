"""`ratchet train`."""

import json
import logging
import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from ratchet import progress
from ratchet.errors import InputError, Preempted
from ratchet.files import examples
from ratchet.files.write import new_folder, require_free_folder
from ratchet.offline.rendered import adopt_rendered_layout
from ratchet.offline.result import Result
from ratchet.offline.shard_cache import job_key
from ratchet.offline.snapshots import Snapshots, sigterm_noted
from ratchet.offline.train_rows import read_samples, read_validation
from ratchet.preflight.inputs import locate_models
from ratchet.preflight.preview import previewed
from ratchet.preflight.unused import TEMPLATES, warn_of_unused
from ratchet.recipe import Recipe
from ratchet.recipe.base import file_of, is_code
from ratchet.recipe.evaluate import Evaluate
from ratchet.recipe.train import Train
from ratchet.records import Row, Sample, Workload
from ratchet.runtime.weights import Weights
from ratchet.runtime.workers import start_workers
from ratchet.seeds import derive_seed
from ratchet.store.objects import digest
from ratchet.train.losses import needs_of

if TYPE_CHECKING:
    from ratchet.roles.trainer import Trainer

log = logging.getLogger(__name__)

STEPS = "steps.jsonl"
"""In the output folder: a row for each step."""


@dataclass(frozen=True)
class Validation:
    """How the command's flags ask for `evaluate.sources` to be used."""

    is_required: bool = False
    """Otherwise sources that hold no examples get a notice, since settings may be shared with other commands."""
    every: int | None = None
    """Steps. By default, an epoch's."""


def train_file(
    recipe: Recipe, folder: Path, overrides: Sequence[str] = (), validation: Validation | None = None
) -> Result:
    """`overrides` are those that the recipe was loaded with, for notices."""
    require_free_folder(folder)
    validation = validation or Validation()
    samples, held_out = _read(recipe, overrides, validation, dropped := Counter[str]())
    recipe.generate.ahead = 0  # a file's responses have no lag
    models = locate_models(recipe.model, [], {})
    code = [digest(Path(file_of(recipe.train.loss)))] if is_code(recipe.train.loss) else []
    snapshots = Snapshots(folder, job_key(recipe.model_copy(update={"evaluate": Evaluate()}), models, samples, code))
    recipe._clock = snapshots.clock
    with start_workers(recipe, models, ["trainer"]) as workers:
        trainer = workers.weights.load_trainer(Weights())
        for warning in trainer.notices(previewed(samples)):
            log.warning("%s", warning)
        work = trainer.begin(samples, derive_seed(recipe.seed, "train", 0), steps_before=0)
        with progress.track("log-probs", work.to_measure):
            snapshots.measure(trainer, work.spans_to_measure())
        steps = _take_steps(trainer, work, recipe.train, snapshots, held_out, validation.every)
        with sigterm_noted(), new_folder(folder) as draft:  # the command is about to end, with nothing lost
            trainer.save_model(draft)
            (draft / STEPS).write_text("".join(json.dumps(step) + "\n" for step in steps))
    snapshots.remove()
    figures = {name: steps[-1].get(f"validation_{name}") for name in ("loss", "accuracy")}
    validated = "".join(f"Validation {name}: {value:.4f}. " for name, value in figures.items() if value is not None)
    remark = f"{validated}Steps: {len(steps):,}, with a mean loss of {fmean(step['loss'] for step in steps):.4f}."
    return Result(work.examples, dropped + work.dropped, remark)


def _read(
    recipe: Recipe, overrides: Sequence[str], validation: Validation, dropped: Counter[str]
) -> tuple[list[Sample], list[Sample]]:
    """The samples to train on, and to validate with. What the file settles is written into the recipe."""
    [source], settings = recipe.data.sources, recipe.train
    given_format = recipe.data.format
    adopt_rendered_layout(recipe)
    if needs_of(settings).trains_reward_model and recipe.data.format != given_format:
        raise InputError(
            "A reward model reads conversations under its own template, which these prompts would then have twice. "
            "Give the prompts without one, and set data.format=chat."
        )
    if "loss" not in settings.model_fields_set and (loss := examples.loss_for(source)) != settings.loss:
        log.info("The file's columns are those of the %s loss, so that is used.", loss)
        settings.loss = loss
    if needs_of(settings).needs_teacher:
        raise InputError(f"train.loss {settings.loss} asks a teacher about fresh samples, so it works only in a run.")
    trains_on = needs_of(settings).trains_on
    asked = recipe.generate.temperature if "temperature" in recipe.generate.model_fields_set else None
    stated = examples.sampling_temperature(source) if trains_on == "advantages" else None
    recipe.generate.temperature = stated or recipe.generate.temperature
    samples = read_samples(recipe, source, dropped, left_out := Counter[str]())
    recipe._has_tools = any(sample.has_tools and sample.transcript for sample in samples)
    if left_out["turns"] and not settings.turns:
        log.warning(
            "Only the last assistant turn of each conversation gets loss, which leaves out %s more. Set train.turns "
            "to all to train on them too, or to last if this is meant.",
            f"{left_out['turns']:,}",
        )
    if trains_on == "advantages" and not (stated or asked):
        log.info(
            "The responses are assumed to be sampled at temperature 1. If they were not, set generate.temperature."
        )
        samples = [replace(sample, logprobs=None) for sample in samples]  # they hold for one temperature only
    try:
        held_out, unread = read_validation(recipe), ""
    except InputError as error:
        if validation.is_required:
            raise
        held_out, unread = [], str(error).removesuffix(".")
    if validation.every and not held_out:
        raise InputError("--validate-every needs rows to validate with. Name their file in --validation.")
    has_turns = any(sample.transcript or len(sample.messages) > 2 for sample in samples)
    warn_of_unused(
        recipe,
        "train",
        overrides,
        (unread, "evaluate.sources", f"since it gives nothing to validate with. {unread}"),
        (not has_turns, "train.turns", "because no row has several turns"),
        (all(sample.prompt_token_ids for sample in samples), TEMPLATES, "because the rows bring their token ids"),
        (stated not in (None, asked), "generate.temperature", f"because the file has {examples.TEMPERATURE}"),
        (
            not any(sample.logprobs for sample in samples),
            "train.grpo.importance_cap",
            "without the sampler's log-probs",
        ),
    )
    return samples, held_out


def _take_steps(
    trainer: "Trainer", work: Workload, settings: Train, snapshots: Snapshots, held_out: list[Sample], every: int | None
) -> list[Row]:
    if not (steps := snapshots.restore(trainer)) and held_out:
        _log(0, work.steps, _validate(trainer, held_out, at_start=True))
    every = every or math.ceil(work.examples / settings.batch_size)
    done, last_saved = sum(step["examples"] for step in steps), time.monotonic()
    with progress.track("train", work.examples * settings.epochs, done), sigterm_noted() as is_ending:
        while len(steps) < work.steps:
            steps.append(step := trainer.step(len(steps)).row)
            is_last = len(steps) == work.steps
            if held_out and (is_last or len(steps) % every == 0):
                step |= _validate(trainer, held_out)
            _log(len(steps), work.steps, step)
            if is_ending.is_set() or (not is_last and time.monotonic() - last_saved >= 60 * settings.snapshot_minutes):
                snapshots.save(trainer, steps)
                last_saved = time.monotonic()
                if is_ending.is_set():
                    log.warning("Step %d is saved. Repeat the command to go on from there.", len(steps))
                    raise Preempted
    return steps


def _validate(trainer: "Trainer", held_out: list[Sample], at_start: bool = False) -> Row:
    """A run's figures: the mean of the responses' losses, or the share of pairs ranked rightly, with ties as half."""
    if not (found := trainer.assess(held_out, at_start)):
        raise InputError("Every validation row is too long for the model, or does not fit its chat template.")
    if found[0].against is None:
        return {"validation_loss": fmean(each.value for each in found)}
    return {"validation_accuracy": fmean(0.5 if each.value == 0 else each.value > 0 for each in found)}


def _log(number: int, total: int, step: Row) -> None:
    names = ("loss", "accuracy", "grad_norm", "learning_rate", "validation_loss", "validation_accuracy")
    log.info("step %d/%d  %s", number, total, "  ".join(f"{name} {step[name]:.4g}" for name in names if name in step))
