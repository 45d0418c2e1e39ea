"""The tasks of OpenRLHF's `batch_inference`."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from typing import Any

from ratchet.dropin import processors
from ratchet.dropin.openrlhf_flags import OpenRlhfFlags
from ratchet.dropin.rows import blended, column, read_prompt, sliced
from ratchet.dropin.sampling import log_sampling, sampling_flags, sampling_settings
from ratchet.dropin.task import Task
from ratchet.errors import InputError
from ratchet.files import cells, columns
from ratchet.files.cells import Line
from ratchet.files.spool import Spool
from ratchet.files.write import Output
from ratchet.models.locate import locate_model
from ratchet.offline.generate import sampled
from ratchet.offline.result import Result
from ratchet.offline.score import scored
from ratchet.preflight.unused import TEMPLATES
from ratchet.recipe import Recipe
from ratchet.recipe.rewards import ModelReward
from ratchet.records import Draw, Row, Sample
from ratchet.roles import build
from ratchet.select.normalize import Normalizer, mean_and_deviation
from ratchet.workers.worker import Worker


def translate(flags: OpenRlhfFlags) -> Task[OpenRlhfFlags]:
    return _scoring(flags) if flags.eval_task == "rm" else _sampling(flags)


def _sampling(flags: OpenRlhfFlags) -> Task[OpenRlhfFlags]:
    on_vllm = flags.eval_task == "generate_vllm"
    settings = sampling_settings(flags, None if on_vllm else flags.max_len)
    uses = [*sampling_flags(flags), "input_key", "enable_csft"]
    if not on_vllm:
        settings["generate"] |= {"batch_size": flags.micro_batch_size, "shard_size": max(flags.micro_batch_size, 64)}
        uses += ["max_len", "micro_batch_size"]
    if flags.enable_csft:
        settings["generate"]["prompt_suffix"] = f"{flags.csft_prompt.strip()} "
        uses += ["csft_prompt"]
    return Task(settings, _generate, uses, prefers_vllm=on_vllm)


def _generate(flags: OpenRlhfFlags, recipe: Recipe, output: Output) -> Result:
    draws = Spool[Draw]()
    for number, (line, source, index) in sliced(flags, blended(flags, recipe)):
        prompt = read_prompt(line, source, index, flags.input_key, "--input_key")
        draws.append(Draw(**vars(columns.with_system(prompt, recipe.data.system)), draw=number))
    log_sampling(recipe)
    with sampled(recipe, draws, output.path) as (samples, dropped):
        return Result(output.write({"input": each.rendered, "output": each.response} for each in samples), dropped)


def _scoring(flags: OpenRlhfFlags) -> Task[OpenRlhfFlags]:
    if flags.is_conditional and not ("{input}" in flags.reward_template and "{reward}" in flags.reward_template):
        raise InputError("--reward_template should hold {input} and {reward}.")
    reward = {"kind": "model", "model": flags.pretrain, "reads": "rendered", "truncate_to": flags.max_len}
    settings = {"score": {"rewards": [reward | {"value_head_prefix": flags.value_head_prefix}]}}
    uses = ["input_key", "output_key", "max_len", "value_head_prefix", "post_processor", "apply_chat_template"]
    uses += ["reward_template", "normalize_reward"] * flags.is_conditional
    return Task(settings, _score, uses, reads=f"data.chat_template {TEMPLATES}" * flags.apply_chat_template)


def _score(flags: OpenRlhfFlags, recipe: Recipe, output: Output) -> Result:
    dropped = Counter[str]()
    with scored(recipe, Spool(_answers(flags, recipe)), output.path) as table:
        written = output.write(_processed(flags, table, dropped))
    mean, deviation = mean_and_deviation([each.reward for each in table if each.reward is not None] or [math.nan])
    return Result(written, dropped, f"Reward mean: {mean:.6g}, std: {deviation:.6g}.")


def _answers(flags: OpenRlhfFlags, recipe: Recipe) -> Iterator[Sample]:
    """A text is taken as rendered. A conversation, as in a preference set, gets the reward model's template."""
    with ExitStack() as stack:

        @cache
        def chat_format() -> Any:
            [reward] = [each for each in recipe.score.rewards if isinstance(each, ModelReward)]
            model = locate_model(reward.model, weights=False)
            worker = Worker("chat template", partial(build.chat_format, model, recipe))
            stack.callback(worker.stop)
            return worker.remote

        for number, (line, source, index) in enumerate(blended(flags, recipe)):
            row = {"prompt": column(line, [flags.input_key or "input"], "--input_key")}
            if isinstance(row["prompt"], str) or flags.output_key or cells.has(line, "output"):
                row["response"] = column(line, [flags.output_key or "output"], "--output_key")
            sample = replace(columns.to_sample(Line(line.place, row), source, index), draw=number, row={})
            if not (isinstance(sample.prompt, str) or flags.apply_chat_template):
                raise InputError(f"{line.place} holds a conversation, not a rendered text. Add --apply_chat_template.")
            yield (
                sample if isinstance(sample.prompt, str) else replace(sample, prompt=chat_format().render(sample).text)
            )


def _processed(flags: OpenRlhfFlags, table: Spool[Sample], dropped: Counter[str]) -> Iterator[Row]:
    if flags.post_processor == "iter_dpo":
        return processors.pair_rows(table, dropped)
    kept = processors.best(table, dropped) if flags.post_processor == "rs" else processors.scored_only(table, dropped)
    if flags.is_conditional:
        normalized = map(Normalizer(table), kept) if flags.normalize_reward else kept
        kept = processors.conditioned(normalized, flags.reward_template)
    return ({"input": each.prompt, "output": each.response, "reward": each.reward} for each in kept)
