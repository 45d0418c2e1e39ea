"""The settings that have no effect: those that a command does not read, and those that others make idle."""

import logging
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Literal

from ratchet.errors import InputError
from ratchet.files.hub import is_hub_dataset
from ratchet.files.read import quietly, read_rows
from ratchet.history.measure import measure_of
from ratchet.recipe import Recipe
from ratchet.recipe.base import Section, is_code
from ratchet.recipe.generate import Sampling
from ratchet.recipe.rewards import JudgeReward, ModelReward, NeuralReward, PythonReward
from ratchet.recipe.select import Select
from ratchet.recipe.sources import Columns, Source
from ratchet.recipe.text import key_steps
from ratchet.recipe.weight_sync import direct_sync
from ratchet.roles.teaching import distils, teacher_of
from ratchet.runtime.gpus import visible_gpus
from ratchet.select.distilled import adds_rewards
from ratchet.select.selector import Selector
from ratchet.select.stage import SELECTORS, traits_of
from ratchet.train.losses import LOSSES, needs_of
from ratchet.train.losses.base import Loss

log = logging.getLogger(__name__)

Command = Literal[
    "run", "blend", "generate", "score", "select", "train", "evaluate", "drop-in generate", "drop-in score"
]
Rule = tuple[object, str, str]
"""If the first is true, the keys in the second are ignored, for the reason in the third."""

TEMPLATES = "data.format data.template data.chat_template_args generate.prompt_suffix"
_MODEL = f"model image_processor device precision trust_remote_code stuck_after_minutes data.chat_template {TEMPLATES}"
_SAMPLING = f"{_MODEL} seed data.system generate gpus.sampler select.method select.reward_template select.target_reward"
_SAMPLING += " sandbox data.instruction"
_SCORING = "data.instruction sandbox score.rewards score.max_unscored generate.shard_size stuck_after_minutes"
_OF_SOME_LOSSES = "generate.temperature generate.max_new_tokens select.keep_cut_off"
_ASKED = "data.system data.instruction"
_OF_TOOLS = "generate.tools generate.environment"
_READS: dict[Command, str] = {
    "run": " ".join(Recipe.model_fields),
    "blend": "seed data.system data.instruction data.deduplicate data.prompts_per_iteration",
    "generate": f"{_SAMPLING} data.deduplicate",
    "score": f"{_SCORING} score.normalize data.system",
    "select": "seed data.instruction select score.normalize stuck_after_minutes",
    "train": f"{_MODEL} seed {_ASKED} train gpus.trainer evaluate.sources {_OF_SOME_LOSSES} {_OF_TOOLS}",
    "evaluate": f"{_SAMPLING} {_SCORING} data.deduplicate evaluate",
    "drop-in generate": _SAMPLING,
    "drop-in score": f"{_SCORING} seed",
}
"""Besides `data.sources`. A key stands for all that is under it, and a key that is not here gets a notice."""
_OF_THE_LOOP = """
    generate.adaptive select.accumulate select.fixed select.fixed_per_iteration select.refill train.reference
    train.restart evaluate.hold_out evaluate.hold_out_at_most evaluate.test evaluate.gate evaluate.guards
    evaluate.patience generate.by generate.ahead generate.vllm.weight_sync
"""
_OF_EPISODES = "generate.max_turns generate.max_tool_output generate.tool_timeout generate.concurrency"
_OF_SAMPLING = f"""
    {_OF_EPISODES}
    generate.engine generate.vllm generate.batch_size generate.shard_size gpus.sampler ray.samplers score.max_unscored
    evaluate.n evaluate.temperature evaluate.max_new_tokens evaluate.pass_at evaluate.majority evaluate.pass_reward
"""
_OF_ANY_STARTED_SERVER = ("command", "start_timeout", "gpu_memory_utilization")
_OF_A_STARTED_SERVER = (
    "command",
    "tensor_parallel_size",
    "replicas",
    "gpu_memory_utilization",
    "prefix_caching",
    "args",
)
_OF_AN_ATTACHED_SERVER = ("api_key_variable", "served_model", "weights_folder")
_WITHIN_A_SOURCE = ("config", "split", "revision", "data_dir")


def warn_of_unused(recipe: Recipe, command: Command, typed: Collection[str], *more: Rule, reads: str = "") -> None:
    for notice in unused_settings(recipe, command, typed, *more, reads=reads):
        log.warning("%s", notice)


def unused_settings(
    recipe: Recipe, command: Command = "run", typed: Collection[str] | None = None, *more: Rule, reads: str = ""
) -> list[str]:
    """A sentence for each setting that the user chose, and that has no effect.

    With `typed` overrides, the user chose what those set. Without them, whatever is not at its default, since a stored
    recipe spells out every key. `more` and `reads` add what only the caller knows.
    """
    return [f"{key} is ignored {why}." for key, why in unused_keys(recipe, command, typed, *more, reads=reads).items()]


def unused_keys(
    recipe: Recipe, command: Command = "run", typed: Collection[str] | None = None, *more: Rule, reads: str = ""
) -> dict[str, str]:
    """The keys of `unused_settings`, each with the reason."""
    chosen = list(_chosen(recipe, typed))
    read = f"data.sources {_READS[command]} {_read_by_rewards(recipe, command)} {reads}".split()
    rules = [*_by_command(recipe, command), *_of_data(recipe, command), *_of_teacher(recipe, command)]
    rules += [*_idle(recipe, command), *_of_sources(recipe, command, chosen), *more]
    idle = [(key, why) for applies, keys, why in rules if applies for key in keys.split()]
    notices: dict[str, str] = {}
    for key in chosen:
        if not any(_covers(each, key) or _covers(key, each) for each in read):
            idle.insert(0, (key, "by this command"))
        if not any(_covers(each, key) for each in notices):
            notices |= next(({each: why} for each, why in idle if _covers(each, key)), {})
    return notices


def _covers(outer: str, key: str) -> bool:
    return f"{key}.".startswith(f"{outer}.")


def _chosen(recipe: Recipe, typed: Collection[str] | None) -> Iterator[str]:
    keys = [".".join(key_steps(override)) for override in typed or ()]
    for key, section, name, declared in recipe.walk():
        if isinstance(declared.default, Section):
            continue
        if typed is None:
            is_chosen = getattr(section, name) != declared.default
        else:
            is_chosen = name in section.model_fields_set and any(_covers(key, k) or _covers(k, key) for k in keys)
        if is_chosen:
            yield key


def _neural_rewards(recipe: Recipe, command: Command) -> list[NeuralReward]:
    rewards = [] if command == "evaluate" else [*recipe.score.rewards]
    rewards += recipe.evaluation_rewards if command in ("run", "evaluate") else ()
    is_scoring = command in ("run", "score", "evaluate", "drop-in score")
    return [reward for reward in rewards if isinstance(reward, NeuralReward) and is_scoring]


def _has_judge(recipe: Recipe, command: Command) -> bool:
    return any(isinstance(reward, JudgeReward) for reward in _neural_rewards(recipe, command))


def _starts_another_server(recipe: Recipe, command: Command) -> bool:
    if command == "run" and (teacher := teacher_of(recipe)) and teacher.engine == "vllm" and not teacher.is_remote:
        return True
    return any(reward.needs_gpu and reward.engine == "vllm" for reward in _neural_rewards(recipe, command))


def _read_by_rewards(recipe: Recipe, command: Command) -> str:
    keys = [f"generate.vllm.{name}" for name in _OF_ANY_STARTED_SERVER if _starts_another_server(recipe, command)]
    for reward in _neural_rewards(recipe, command):
        keys += ["trust_remote_code"] * bool(reward.local_model) + ["device precision gpus.scorer"] * reward.needs_gpu
        keys += ["seed", *["image_processor"] * reward.needs_gpu] if isinstance(reward, JudgeReward) else ()
    return " ".join(keys)


def _by_command(recipe: Recipe, command: Command) -> Iterator[Rule]:
    """The exceptions to `_READS`."""
    select, evaluate = recipe.select, recipe.evaluate
    yield command != "run", _OF_THE_LOOP, "by this command"
    yield command not in ("run", "train"), "train.snapshot_minutes evaluate.sources", "by this command"
    if command == "blend":
        mixes = "prompts_per_iteration" in recipe.data.model_fields_set or any(s.weight for s in recipe.data.sources)
        yield not mixes, "seed", "without weights or data.prompts_per_iteration, since the rows keep their order"
    if command == "select":
        yield True, "select.target_reward", "by this command"
        yield not is_code(select.method), "stuck_after_minutes", "by this command"
        is_random = is_code(select.method) or (select.method, select.pairing) == ("pairs", "random")
        yield not is_random, "seed", "unless pairs are made at random"
    if command == "train":
        needs, why = needs_of(recipe.train), f"with the loss {recipe.train.loss}"
        reads_length = is_code(recipe.train.loss) or "generate.max_new_tokens" in needs.reads
        yield needs.trains_on != "advantages", "generate.temperature", why
        yield needs.trains_on != "responses", "select.keep_cut_off", why
        yield not reads_length, "generate.max_new_tokens", why
    if command in ("generate", "evaluate", "drop-in generate"):
        yield select.method != "conditional", "select.method", "by this command, unless it is conditional"
        yield True, "generate.vllm.weights_folder", "by this command"
        is_attached = recipe.generate.engine == "vllm" and (recipe.generate.vllm.url or recipe.generate.vllm.block)
        has_model = any(reward.needs_gpu for reward in _neural_rewards(recipe, command))
        yield is_attached and not has_model, "device precision", "with an attached server"
    if command == "evaluate":
        is_own = evaluate.temperature is not None or evaluate.answers == 1
        yield True, "generate.n", "by this command, which takes evaluate.n"
        yield is_own, "generate.temperature", "here, where evaluate.temperature decides"
        yield evaluate.max_new_tokens, "generate.max_new_tokens", "with evaluate.max_new_tokens"
        yield evaluate.rewards, "score.rewards", "with evaluate.rewards"
        yield not (evaluate.pass_at or evaluate.majority), "evaluate.pass_reward", "without pass_at or majority"


def _of_data(recipe: Recipe, command: Command) -> Iterator[Rule]:
    """Of a run on the rows' own responses."""
    if not (command == "run" and recipe.generate.by == "data"):
        yield True, "data.rows_per_iteration", "without generate.by: data"
        yield recipe.generate.by == "data" and command != "train", "generate.by", "by this command"
        yield command == "run" and not recipe.select.fixed, "train.turns", "without generate.by: data or select.fixed"
        return
    why, measure = "under generate.by: data", measure_of(recipe)
    of_selectors = (f"select.{name}" for name in Select.model_fields if name not in ("min_reward", "min_margin"))
    of_sampling = (f"generate.{name}" for name in Sampling.model_fields)
    yield True, "iterations", f"{why}, where train.epochs says how long to train"
    yield True, "data.prompts_per_iteration", f"{why}, which takes data.rows_per_iteration"
    yield (
        True,
        f"generate.n generate.adaptive train.restart {' '.join(of_selectors)}",
        f"{why}, where nothing is sampled to choose from",
    )
    yield recipe.evaluate.gate == "improve", "evaluate.gate", f"{why}, where the gate undoes no training"
    yield not recipe.score.rewards, "select.min_reward select.min_margin score.normalize", "without score.rewards"
    yield needs_of(recipe.train).trains_on != "pairs", "select.min_margin", f"with the loss {recipe.train.loss}"
    yield recipe.evaluate.temperature is not None or recipe.evaluate.answers == 1, "generate.temperature", why
    yield measure != "reward", f"{' '.join(of_sampling)} {_OF_SAMPLING}", f"where the gate compares the {measure}"


def _of_teacher(recipe: Recipe, command: Command) -> Iterator[Rule]:
    if not (teacher := teacher_of(recipe) if command == "run" else None):
        yield command == "run", "teacher gpus.teacher", "without generate.by: teacher or train.loss: distill"
        return
    in_worker = not teacher.is_remote and teacher.engine == "transformers"
    if distils(recipe):
        why, writing = f"with the loss {recipe.train.loss}", "system examples temperature max_new_tokens keep_reasoning"
        yield True, " ".join(f"teacher.{name}" for name in f"{writing} chat_template_args extra_body".split()), why
        yield True, "select.min_reward select.top_k select.keep_duplicates select.keep_cut_off select.max_cut_off", why
        yield True, "generate.adaptive select.refill select.accumulate select.fixed", why  # refused, unless inherited
        yield not adds_rewards(recipe.select), "score.normalize", f"{why} and no select.method"
        yield (
            not recipe.evaluation_rewards,
            "evaluate.pass_at evaluate.majority evaluate.pass_reward",
            "without rewards",
        )
        yield in_worker, "teacher.concurrency", "with this engine, which takes train.micro_batch_tokens"
    else:
        is_unread = teacher.temperature is not None and (
            recipe.evaluate.temperature is not None or recipe.evaluate.answers == 1
        )
        yield is_unread, "generate.temperature", "with teacher.temperature"
    yield teacher.is_remote, "teacher.engine teacher.chat_template_args gpus.teacher", "with a url or a block"
    yield not teacher.is_remote, "teacher.api_key_variable teacher.extra_body", "without a url or a block"
    yield in_worker, "teacher.request_timeout", "with this engine"


def _idle(recipe: Recipe, command: Command) -> Iterator[Rule]:
    select, train = recipe.select, recipe.train
    selects, why = command in ("run", "select"), f"with the method {select.method}"
    selector = traits_of(select) if selects else SELECTORS.get(select.method, Selector)
    from_data = command == "run" and recipe.generate.by == "data"
    yield not from_data, _unread("select", SELECTORS.values(), selector.reads), why
    yield not is_code(select.method), "select.method_args", why
    yield recipe.generate.by != "model", "generate.ahead", f"under generate.by: {recipe.generate.by}"
    yield not select.fixed, "select.fixed_per_iteration", "without select.fixed"
    yield select.keep_cut_off, "select.max_cut_off", "with select.keep_cut_off"
    yield recipe.evaluate.sources, "evaluate.hold_out evaluate.hold_out_at_most", "with evaluate.sources"
    if command in ("run", "train"):
        needs, why = needs_of(train), f"with the loss {train.loss}"
        yield True, _unread("train", LOSSES.values(), needs.reads), why
        yield not is_code(train.loss), "train.loss_args", why
        yield not needs.needs_reference or train.restart, "train.reference", "with these settings of train"
        yield needs.trains_reward_model, TEMPLATES, "for a reward model, which reads what a model reward will show it"
    yield train.schedule == "constant", "train.total_steps", "with a constant train.schedule"
    yield train.backend != "deepspeed", "train.zero_stage", "with this backend"
    yield train.backend == "single", "train.offload", "with this backend"

    temperatures = [] if command == "evaluate" else [recipe.generate.temperature]
    temperatures += [recipe.evaluation_sampling.temperature] * (command in ("run", "evaluate"))
    yield not any(temperatures), "generate.top_p generate.top_k", "at temperature 0"
    is_random = any(temperatures) or _has_judge(recipe, command) or recipe.generate.plays_episodes
    yield command in ("generate", "evaluate") and not is_random, "seed", "at temperature 0"
    yield not recipe.generate.plays_episodes, _OF_EPISODES, "without tools or an environment"
    yield recipe.generate.agent, "generate.max_tool_output", "with an agent, which runs its own tools"
    yield recipe.generate.plays_episodes, "generate.truncate_prompts", "in episodes"
    yield from _of_hardware(recipe, command)
    yield from _of_rewards(recipe)
    yield from _of_the_sandbox(recipe, command)


def _unread(section: str, classes: Iterable[type[Loss] | type[Selector]], reads: Collection[str]) -> str:
    """The section's keys that some built-in class reads, and the chosen one does not."""
    optional = sorted({key for each in classes for key in each.reads if _covers(section, key)})
    return " ".join(key for key in optional if not any(_covers(key, each) or _covers(each, key) for each in reads))


def _of_hardware(recipe: Recipe, command: Command) -> Iterator[Rule]:
    vllm, ray, on_vllm = recipe.generate.vllm, recipe.ray, recipe.generate.engine == "vllm"
    is_attached = on_vllm and bool(vllm.url or vllm.block)
    shared = _OF_ANY_STARTED_SERVER if _starts_another_server(recipe, command) else ()

    def of_vllm(names: Collection[str]) -> str:
        return " ".join(f"generate.vllm.{name}" for name in names if name not in shared)

    yield not on_vllm, of_vllm(type(vllm).model_fields), "with this engine"
    if on_vllm and vllm.weight_sync != "files" and not direct_sync(recipe):
        why = (
            "train.lora" if recipe.train.lora else "generate.by" if recipe.generate.by != "model" else "generate.ahead"
        )
        yield True, "generate.vllm.weight_sync", f"with this {why}"
    yield on_vllm, "generate.batch_size ray.samplers", "with this engine"
    yield is_attached, f"{of_vllm(_OF_A_STARTED_SERVER)} gpus.sampler", "with an attached server"
    yield not is_attached, of_vllm(_OF_AN_ATTACHED_SERVER), "with a server that Ratchet starts"
    yield not any(each.needs_gpu for each in _neural_rewards(recipe, command)), "gpus.scorer", "without a local model"
    on_gpus = recipe.device in ("auto", "cuda") and ((ray.address and command == "run") or visible_gpus())
    yield (
        not on_gpus,
        "gpus.trainer gpus.sampler gpus.scorer gpus.teacher generate.vllm.gpu_memory_utilization",
        "without GPUs",
    )
    of_ray = " ".join(f"ray.{name}" for name in type(ray).model_fields if name != "address")
    yield not ray.address, of_ray, "without ray.address"
    has_function = any(isinstance(each, PythonReward) for each in (*recipe.score.rewards, *recipe.evaluation_rewards))
    has_class = is_code(recipe.train.loss) or is_code(recipe.select.method)
    has_class |= recipe.generate.plays_episodes
    yield not (has_function or has_class), "ray.reward_files", "without a python reward or a class of your own"


def _of_rewards(recipe: Recipe) -> Iterator[Rule]:
    for key, reward, name, _ in recipe.walk():
        if name == "kind" and isinstance(reward, NeuralReward):
            its, is_classifier = key.removesuffix("kind"), isinstance(reward, ModelReward)
            in_worker = not reward.is_remote and reward.engine == "transformers"
            yield reward.is_remote, f"{its}engine", "with a url or a block"
            yield not reward.is_remote, f"{its}api_key_variable {its}served_model", "without a url or a block"
            yield in_worker, f"{its}request_timeout", "with this engine"
            yield in_worker and is_classifier, f"{its}concurrency", "with this engine"
            yield not in_worker, f"{its}batch_tokens", "with a server"


def _of_the_sandbox(recipe: Recipe, command: Command) -> Iterator[Rule]:
    has_reward = any(each.kind == "code" for each in (*recipe.score.rewards, *recipe.evaluation_rewards))
    has_tool = any(tool.function == "python" for tool in recipe.generate.tools) and "score" not in command
    yield not (has_reward or has_tool), "sandbox", "without a code reward or the python tool"
    yield recipe.sandbox.wrapper != "bubblewrap", "sandbox.packages", "without bubblewrap"
    yield isinstance(recipe.sandbox.wrapper, str), "sandbox.python", "without a wrapper command"


def _of_sources(recipe: Recipe, command: Command, chosen: Collection[str]) -> Iterator[Rule]:
    for key, source, name, _ in recipe.walk():
        if name != "path" or not isinstance(source, Source):
            continue
        its = key.removesuffix("path")
        is_example = its.startswith("select.") or command in ("score", "select", "train")
        is_trained_on = (its.startswith("select.") and command == "run") or command == "train"
        if (
            command == "run"
            and recipe.generate.by == "data"
            and (its.startswith("data.") or measure_of(recipe) != "reward")
        ):
            is_example = is_trained_on = True
        has_pairs = is_trained_on and needs_of(recipe.train).trains_on == "pairs"
        yield its.startswith("evaluate."), f"{its}weight", "here, where every evaluation prompt counts once"
        yield command not in ("run", "blend"), f"{its}weight", "by this command"
        yield command != "run", f"{its}growing", "by this command"
        yield command == "drop-in generate", f"{its}columns.answer {its}columns.no_answer", "by this command"
        every_column = " ".join(f"{its}columns.{role}" for role in Columns.model_fields if role != "no_answer")
        yield command == "drop-in score", every_column, "by this command, whose flags name the columns"
        yield (
            command == "drop-in score" and not _has_judge(recipe, command),
            f"{its}columns.no_answer",
            "by this command",
        )
        yield not is_example or has_pairs, f"{its}columns.response", "here, where no response is read"
        if command == "run" or its.startswith("data."):
            for part in (part for part in _WITHIN_A_SOURCE if its + part in chosen):
                yield not _depends_on(source, part), its + part, f"because {source.path} has none to choose from"


def _depends_on(source: Source, setting: str) -> bool:
    """The readers know best. A source that can still be read with a value that it does not have has no use for any."""
    if source.growing:
        return False
    if is_hub_dataset(source.path):
        return not (setting == "revision" and Path(source.path).is_absolute())
    try:
        with quietly():
            next(read_rows(source.model_copy(update={setting: "no-such-part", "limit": 1})))
    except InputError:
        return True
    return False
