"""What a run takes of the store and of scratch."""

from dataclasses import dataclass
from math import ceil

from ratchet.estimate.trainer import TrainerMemory
from ratchet.estimate.work import Facts, Work
from ratchet.recipe import Recipe
from ratchet.recipe.weight_sync import direct_sync, sends_adapters
from ratchet.roles.teaching import distils
from ratchet.train.sizes import PART_BYTES

_TOKEN_BYTES = 8
"""Of a response in a table: its id, its text and its log-prob, compressed."""
_PROMPT_TOKEN_BYTES = 6
_RESPONSE_BYTES = 30
_SHARD_BYTES = 10_000
"""A Parquet file's description of its columns, and its entry in the journal."""
_FLOPS = {True: 3e14, False: 1e11}
"""Of training on a GPU and on a CPU. They only say whether an iteration lasts long enough for snapshots."""


@dataclass(frozen=True)
class Disk:
    scratch: float
    store: float
    store_peak: float


def disk_of(recipe: Recipe, facts: Facts, work: Work, trainer: TrainerMemory, hands_over: bool) -> Disk:
    """`hands_over` says that the sampler is a worker of its own, which gets each update."""
    adapter = 4 * trainer.trained if recipe.train.lora else 0
    model = trainer.value_bytes * facts.policy.parameters + facts.policy.other_bytes + adapter
    state, tables, checkpoints = 12 * trainer.trained, _tables(recipe, facts, work), work.checkpoints
    keep = checkpoints if recipe.keep_checkpoints is None else max(recipe.keep_checkpoints, 1)
    # Beside those that are kept there may be an older best, and the one that awaits its verdict.
    most_models, most_states = min(keep + 2, checkpoints), min(2, checkpoints) + _snapshots(recipe, work, trainer)
    # Two folders are remembered and a third is being written. A lagging sampler has more waiting for it.
    most_folders, are_whole = 3 + max(recipe.generate.lag - 1, 0), not (direct_sync(recipe) or sends_adapters(recipe))
    folders = min(most_folders, work.iterations if hands_over and are_whole else checkpoints)
    is_converted = trainer.ranks > 1 and trainer.value_bytes == 2 and not facts.policy.is_bfloat16
    return Disk(
        scratch=(folders + is_converted) * model + min(state, trainer.ranks * PART_BYTES),
        store=min(keep, checkpoints) * model + state + tables,
        store_peak=most_models * model + most_states * state + tables,
    )


def _snapshots(recipe: Recipe, work: Work, trainer: TrainerMemory) -> int:
    """The newest two are kept until the checkpoint is."""
    epochs = recipe.epochs_in_an_iteration
    flops = 6 * trainer.shape.parameters * work.examples * work.tokens * epochs
    minutes = flops / (_FLOPS[trainer.on_gpu] * (trainer.ranks if trainer.on_gpu else 1)) / 60
    steps, every = ceil(work.examples / recipe.train.batch_size) * epochs, recipe.train.snapshot_minutes
    return min(2, steps - 1, int(minutes / every) if every else steps)


def _tables(recipe: Recipe, facts: Facts, work: Work) -> float:
    generate, answers = recipe.generate, recipe.evaluate.answers
    is_sampled = generate.by != "data" or bool(recipe.score.rewards)
    response = _RESPONSE_BYTES + (_TOKEN_BYTES + 3 * distils(recipe)) * work.response_tokens

    def table(prompts: int, responses: int, each: int) -> float:
        shards = ceil(prompts / (max(generate.shard_size // each, 1) if is_sampled else 1024))
        return shards * _SHARD_BYTES + prompts * work.prompt_tokens * _PROMPT_TOKEN_BYTES + responses * response

    def held_out(prompts: int) -> float:
        return 2 * table(prompts, prompts * answers, answers)

    drawn = _SHARD_BYTES + work.prompts * work.prompt_tokens * _PROMPT_TOKEN_BYTES
    iteration = drawn + sum(table(work.prompts, rows, generate.n) for rows in (*[work.responses] * 2, work.kept))
    evaluations = (work.checkpoints + 1) * held_out(facts.data.gate) + 2 * held_out(facts.data.test)
    return work.iterations * iteration + evaluations
