"""The flags and tasks of MindSpeed-LLM's `rejection_sampling`."""

import logging
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

from pydantic import Json

from ratchet.dropin import processors
from ratchet.dropin.flags import Flags
from ratchet.dropin.rows import blended, column, read_prompt, sliced
from ratchet.dropin.sampling import log_sampling, sampling_flags, sampling_settings
from ratchet.dropin.task import Task
from ratchet.errors import InputError, RatchetError, suggest
from ratchet.files import cells, columns
from ratchet.files.cells import Line
from ratchet.files.references import find_reference
from ratchet.files.spool import Spool
from ratchet.files.write import Output
from ratchet.offline.generate import sampled
from ratchet.offline.result import Result
from ratchet.offline.score import scored
from ratchet.recipe import Recipe
from ratchet.recipe.sources import Columns
from ratchet.records import Draw, Sample

log = logging.getLogger(__name__)

_MAPPED = ("prompt", "input", "response", "gt_answer")


class MindSpeedFlags(Flags):
    """Takes the flags of MindSpeed-LLM's rejection_sampling, and writes its files. If it is stopped, it resumes."""

    separator = "-"

    task: Literal["generate_vllm", "rejection_sampling"]
    """generate_vllm or rejection_sampling."""
    map_keys: Json[dict[str, str | None]] = {}  # noqa: RUF012
    """JSON that names the columns of "prompt" (or "input"), "response" and "gt_answer"."""
    use_ground_truth_answer: bool = False
    """Show the judge the reference answer."""
    use_rules: bool = False
    """With that, first drop the answers whose result is not the reference."""

    @property
    def prompt_key(self) -> str | None:
        return self.map_keys.get("input") or self.map_keys.get("prompt")


def translate(flags: MindSpeedFlags) -> Task[MindSpeedFlags]:
    for key in (key for key in flags.map_keys if key not in _MAPPED):
        log.warning("In --map-keys, '%s' has no effect. %s", key, suggest(key, _MAPPED))
    if flags.task == "generate_vllm":
        return Task(sampling_settings(flags), _generate, [*sampling_flags(flags), "map_keys"], prefers_vllm=True)
    judge: dict[str, Any] = {"kind": "judge", "model": flags.pretrain, "max_new_tokens": flags.max_new_tokens}
    rewards = [judge | {"reference": flags.use_ground_truth_answer}]
    uses = ["map_keys", "max_new_tokens", "greedy_sampling", "use_ground_truth_answer"]
    if flags.use_ground_truth_answer and flags.use_rules:
        # The rule only lets answers through. It adds nothing to the judge's score.
        rewards = [{"kind": "math", "weight": 0}, rewards[0] | {"only_if": "math"}]
        uses += ["use_rules"]
    return Task({"score": {"rewards": rewards, "max_unscored": 1}}, _reject, uses, prefers_vllm=True)


def _generate(flags: MindSpeedFlags, recipe: Recipe, output: Output) -> Result:
    draws = Spool[Draw]()
    for number, (line, source, index) in sliced(flags, blended(flags, recipe)):
        prompt = read_prompt(line, source, index, flags.prompt_key, "--map-keys")
        reference = _reference(flags, line, source.columns, prompt.question)
        prompt = replace(columns.with_system(prompt, recipe.data.system), row={"gt_answer": reference})
        draws.append(Draw(**vars(prompt), draw=number))
    log_sampling(recipe)
    with sampled(recipe, draws, output.path) as (samples, dropped):
        rows = ({"prompt": each.rendered, "output": each.response, **each.row} for each in samples)
        return Result(output.write(rows), dropped)


def _reference(flags: MindSpeedFlags, line: Line, named: Columns, question: str) -> Any:
    """A mapped column as it is, or else the answer that Ratchet recognises. One that is mapped to "" gives none."""
    if "gt_answer" in flags.map_keys or cells.has(line, "gt_answer"):
        name = flags.map_keys.get("gt_answer", "gt_answer")
        return column(line, [name], "--map-keys") if name else None
    try:
        return find_reference(line, named.model_copy(update={"answer": None, "no_answer": None})).given(question)
    except InputError as error:
        raise InputError(f'{line.place} has no one reference answer. Map "gt_answer" in --map-keys.') from error


def _reject(flags: MindSpeedFlags, recipe: Recipe, output: Output) -> Result:
    samples, dropped = Spool(_answers(flags, recipe)), Counter[str]()
    if flags.use_ground_truth_answer and all(sample.answer is None for sample in samples):
        raise InputError("--use-ground-truth-answer needs references, and all are empty. Name them in --map-keys.")
    shown = "sees" if flags.use_ground_truth_answer else "does not see"
    log.info(
        "Settings in force: the judge is greedy, has %s new tokens and %s the reference.", flags.max_new_tokens, shown
    )
    with scored(recipe, samples, output.path) as table:
        verdicts = {sample.rewards["judge"] for sample in table if "judge" in sample.rewards}
        if verdicts == {None}:
            raise RatchetError("The judge gave no answer a readable score. Raise --max-new-tokens, or choose another.")
        kept = processors.best(table, dropped, min_reward=math.ulp(0))
        written = output.write({"prompt": each.prompt, "output": each.response, "reward": each.reward} for each in kept)
    if zeros := dropped.pop("below_min_reward", 0):
        wrong = sum(sample.rewards.get("math") == 0 for sample in table)
        dropped += Counter(wrong_result=wrong, scored_0=zeros - wrong)
    return Result(written, dropped)


def _answers(flags: MindSpeedFlags, recipe: Recipe) -> Iterator[Sample]:
    # One mapping often serves both tasks, and the first writes `prompt` whichever column it read.
    names = {"prompt": [flags.prompt_key or "prompt", "prompt", "input"]}
    names["response"] = [flags.map_keys.get("response") or "output"]
    if flags.use_ground_truth_answer:
        names["answer"] = [flags.map_keys.get("gt_answer") or "gt_answer", "gt_answer"]
    for number, (line, source, index) in enumerate(blended(flags, recipe)):
        row = {role: column(line, candidates, "--map-keys") for role, candidates in names.items()}
        yield replace(columns.to_sample(Line(line.place, row), source, index), draw=number, row={})
