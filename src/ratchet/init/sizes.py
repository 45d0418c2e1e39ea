"""The method and its sizes, from the number of rows and of parameters. They are rules of thumb."""

import math

from ratchet.init.draft import Draft
from ratchet.init.task import Task
from ratchet.preflight.check import FEW_PROMPTS
from ratchet.recipe.rewards import RuleReward

_MOST_ITERATIONS, _FEW_ROWS = 20, 1000


def choose_hold_out(draft: Draft, task: Task, on_gpu: bool) -> None:
    if draft.recipe.evaluate.sources:
        return
    rows, at_most = len(task.pool.prompts), 500 if on_gpu else 100
    share = min(max(math.ceil(100 * FEW_PROMPTS / rows), 10), 25) / 100
    draft.choose(
        {"evaluate.hold_out": share, "evaluate.hold_out_at_most": at_most},
        "These prompts are never trained on. The gate compares checkpoints on them, and keeps the best. For a figure "
        "that no decision depends on, add a file as evaluate.test.",
    )


def choose_method(draft: Draft, task: Task, rows: int, on_gpu: bool) -> None:
    """`rows` are those that are not held out."""
    batch = min(32 if on_gpu else 8, max(rows // 4, 1))
    if not task.is_sampled:
        epochs = 3 if rows < _FEW_ROWS and task.kind == "responses" else 1
        why = f"{'Three passes' if epochs > 1 else 'One pass'} over {rows:,} rows, with a falling rate."
        draft.choose({"train.epochs": epochs, "train.schedule": "cosine", "train.batch_size": batch}, why)
        if epochs > 1:
            draft.choose({"checkpoint_every": epochs}, "About four checkpoints in all.")
        return
    prompts, n = min(256 if on_gpu else 32, rows), 8 if on_gpu else 4
    iterations = min(max(math.ceil(rows / prompts), 3), _MOST_ITERATIONS) if on_gpu else 3
    length = "A first run" if on_gpu else "A short first run, as there is no CUDA GPU"
    draft.choose(
        {"iterations": iterations},
        f"{length}: it draws {iterations * prompts:,} prompts from {rows:,}. Raise this and run again to go on.",
    )
    draft.choose(
        {"data.prompts_per_iteration": prompts}, f"With generate.n, {prompts * n:,} responses in an iteration."
    )
    draft.choose({"generate.n": n, "generate.temperature": 0.8 if on_gpu else 0.6}, "Several tries at each prompt.")
    if not draft.is_given("select.method"):
        _choose_selector(draft)
    draft.choose({"train.batch_size": batch}, "Responses in a step.")


def _choose_selector(draft: Draft) -> None:
    rewards = draft.recipe.score.rewards
    if all(isinstance(each, RuleReward) for each in rewards):
        right = sum(each.weight for each in rewards)
        why = "Rejection sampling: the model is trained on up to two of its right responses to each prompt."
        draft.choose({"select.method": "best_of_n", "select.min_reward": right, "select.top_k": 2}, why)
    else:
        draft.choose({"select.method": "best_of_n"}, "The model is trained on its best response to each prompt.")


def choose_rate(draft: Draft, task: Task, parameters: int | None) -> None:
    if parameters is None:
        return
    rate = 3e-5 if parameters < 5e8 else 1e-5 if parameters < 3e9 else 3e-6
    has_adapter, has_pairs = draft.recipe.train.lora is not None, task.kind == "pairs"
    size = f"{parameters / 1e9:.1f} billion" if parameters >= 1e9 else f"{parameters / 1e6:.3g} million"
    draft.choose(
        {"train.learning_rate": float(f"{rate * (10 if has_adapter else 1) / (5 if has_pairs else 1):.1g}")},
        f"A rule of thumb for {size} parameters{' with LoRA' * has_adapter}{' under DPO' * has_pairs}, and not tuned.",
    )
