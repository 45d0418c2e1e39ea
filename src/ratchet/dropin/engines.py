"""vLLM for the tasks that had it, if this machine does."""

import logging
import os
import shutil
import sys
from pathlib import Path

from ratchet.dropin.flags import Flags
from ratchet.recipe import Recipe
from ratchet.recipe.rewards import JudgeReward
from ratchet.runtime.gpus import visible_gpus

log = logging.getLogger(__name__)


def choose_engine(flags: Flags, recipe: Recipe) -> list[str]:
    """Set the engine of the recipe's judge, or else of its sampler. Returns the flags that reach that engine."""
    vllm = recipe.generate.vllm
    judge = next((reward for reward in recipe.score.rewards if isinstance(reward, JudgeReward)), None)
    user = judge or recipe.generate
    if judge and judge.is_remote:
        return []
    if "engine" not in user.model_fields_set:
        if vllm.url or vllm.command or _is_installed():
            user.engine = "vllm"
        else:
            log.warning("There is no vLLM, so the transformers engine is used. Set RATCHET_VLLM to a `vllm` program.")
    if user.engine != "vllm" or (vllm.url and not judge):
        return []
    gpus = len(visible_gpus()) if recipe.device in ("auto", "cuda") else 0
    size, arguments = (flags.tp_size or gpus) if gpus else 1, [f"--max-num-seqs={flags.max_num_seqs}"]
    if judge:
        caching = f"--{'' if flags.enable_prefix_caching else 'no-'}enable-prefix-caching"
        judge.vllm_args, judge.concurrency = [*arguments, caching, *judge.vllm_args], flags.max_num_seqs
        recipe.gpus.scorer = recipe.gpus.scorer or (list(range(size)) if gpus else None)
    else:
        asked = {"tensor_parallel_size": size, "prefix_caching": flags.enable_prefix_caching}
        asked["concurrency"] = max(flags.max_num_seqs, vllm.concurrency)
        unset = {name: value for name, value in asked.items() if name not in vllm.model_fields_set}
        recipe.generate.vllm = vllm.model_copy(update=unset | {"args": arguments + vllm.args})
    return ["max_num_seqs", "enable_prefix_caching", *(["tp_size"] if gpus else [])]


def _is_installed() -> bool:
    beside_python = Path(sys.executable).with_name("vllm")
    return bool(os.environ.get("RATCHET_VLLM") or shutil.which("vllm") or shutil.which(beside_python))
