"""Looks at the rows, the model and the machine in turn, checks the recipe that results, and writes it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ratchet.errors import InputError
from ratchet.estimate.shortages import Capacity
from ratchet.estimate.total import Estimate
from ratchet.estimate.work import Facts
from ratchet.history.measure import roles_of
from ratchet.history.state import State
from ratchet.init import asking, hardware, sizes
from ratchet.init.draft import Draft
from ratchet.init.task import Task, choose_task
from ratchet.preflight.check import check
from ratchet.preflight.fit import require_fit, with_user_code
from ratchet.preflight.inputs import Inputs, locate_models
from ratchet.preflight.preview import previewed
from ratchet.preflight.sizes import data_of, gather_facts, size_up
from ratchet.recipe.generate import Sampling
from ratchet.recipe.references import namings
from ratchet.records import Prompt, Row
from ratchet.roles import build
from ratchet.runtime.gpus import visible_gpus
from ratchet.runtime.workers import Workers, start_workers
from ratchet.store.location import store_url
from ratchet.workers.worker import Worker

_SMALL, _WITH_IMAGES = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
_FOR_A_GPU = "Qwen/Qwen2.5-1.5B-Instruct"


@dataclass(frozen=True)
class Written:
    text: str
    warnings: list[str]
    estimate: Estimate | None


def write_recipe(
    data: str, output: Path, model: str | None, rewards: Sequence[Row], overrides: Sequence[str], store: str | None
) -> Written:
    _require_free(output)
    draft = Draft(data, overrides)
    if rewards:
        draft.choose({"score.rewards": list(rewards)}, "As --reward says.")
    if model:
        draft.choose({"model": model}, "The model to start from.")
    if len(draft.recipe.data.sources) != 1 or draft.recipe.phases or any(namings(draft.recipe)):
        raise InputError("init writes a recipe for one source, without phases or run:NAME. Add those to it afterwards.")
    try:
        written = _complete(draft, output.absolute().parent, store)
    except InputError as error:
        hint = " Here that is --set data.sources.0.columns.KEY=VALUE." * ("source's columns." in str(error))
        raise InputError(f"{error}{hint}") from None
    _create(output, written.text)
    return written


def _complete(draft: Draft, folder: Path, store: str | None) -> Written:
    task = choose_task(draft)
    _choose_model(draft, task)
    models = locate_models(draft.recipe.model, draft.recipe.score.rewards, {}, weights=False)
    asking.choose_format(draft, task, template := asking.template_of(models[draft.recipe.model]))
    with start_workers(draft.recipe, models, roles_of(draft.recipe)) as workers:
        hardware.choose_precision(draft, device := workers.pool.trainer.remote.device())
        shape = workers.pool.trainer.remote.shape(models[draft.recipe.model], True)
        on_gpu = device.kind == "cuda"
        asking.choose_instruction(draft, task, on_gpu)
        sizes.choose_hold_out(draft, task, on_gpu)
        inputs = Inputs(draft.recipe, State(), weights=False)
        sizes.choose_method(draft, task, inputs.rows, on_gpu)
        if task.is_sampled:
            room = _room(inputs, workers, shape.context) if shape else 2**20
            asking.choose_length(draft, task, on_gpu, template, partial(_count_tokens, workers), room)
        require_fit(recipe := with_user_code(draft.recipe))
        found = check(recipe, inputs, workers, weights=False)
        facts = gather_facts(recipe, inputs.models, workers, data_of(inputs, found.previews))
    if facts:
        facts = _suit_the_machine(draft, task, facts, store)
    sizes.choose_rate(draft, task, facts.policy.parameters if facts else None)
    sized = size_up(with_user_code(draft.recipe), facts, store)
    held_out = sum(len(pool.prompts) for pool in inputs.held_out["eval"])
    read = [each for each in inputs.training[0].read_as.split("; ") if task.is_sampled or not each.startswith("answer")]
    heading = f"Written by `ratchet init`, with {inputs.rows:,} rows to train on and {held_out:,} for the gate."
    text = draft.text(folder, [heading, f"It reads the {' and the '.join(read)}."])
    return Written(text, [*found.warnings, *sized.warnings], sized.estimate)


def _choose_model(draft: Draft, task: Task) -> None:
    if draft.recipe.model:
        return
    if any(each.images for each in task.prompts):
        draft.choose({"model": _WITH_IMAGES}, "A small model that reads images. --model names another.")
    elif visible_gpus() and draft.recipe.device in ("auto", "cuda"):
        draft.choose({"model": _FOR_A_GPU}, "A model for one GPU. --model names another.")
    else:
        draft.choose({"model": _SMALL}, "Small enough to train without a GPU. --model names another.")


def _suit_the_machine(draft: Draft, task: Task, facts: Facts, store: str | None) -> Facts:
    capacity = Capacity.here(store_url(store))
    if draft.recipe.precision == "bfloat16":  # chosen after the worker had started
        facts = replace(facts, device=replace(facts.device, value_bytes=2))
    has_vllm = facts.device.kind == "cuda" and task.is_sampled and _has_vllm(draft)
    hardware.choose_engine(draft, task, facts, len(capacity.gpus), has_vllm)
    hardware.make_it_fit(draft, facts, capacity)
    return facts


def _has_vllm(draft: Draft) -> bool:
    probe = Worker("probe", partial(build.probe, draft.recipe))
    try:
        return probe.remote.machine().vllm is not None
    finally:
        probe.stop()


def _room(inputs: Inputs, workers: Workers, context: int) -> int:
    """For a response. A few very long prompts are skipped sooner than all responses are cut short."""
    first = (previewed(pool.prompts) for _, pool in inputs.pools())
    longest = max(workers.pool.sampler.remote.preview(each, Sampling(max_new_tokens=1)).most_tokens for each in first)
    return max(context - longest, context // 8)


def _count_tokens(workers: Workers, text: str) -> int:
    sampling = Sampling(max_new_tokens=1, truncate_prompts=True)
    prompts = (Prompt(prompt_id="", source="", prompt=each) for each in (text, "."))
    whole, template = (workers.pool.sampler.remote.preview([each], sampling).most_tokens for each in prompts)
    return whole - template + 1


def _require_free(output: Path) -> None:
    if output.exists() or output.is_symlink():
        raise InputError(f"{output} exists, and init never overwrites a file. Give another name with -o.")
    if not output.absolute().parent.is_dir():
        raise InputError(f"The folder {output.parent} does not exist. Make it, or give another name with -o.")


def _create(output: Path, text: str) -> None:
    try:
        with output.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise InputError(f"Cannot write {output}: {error.strerror}. Give another name with -o.") from None
