"""The flags of a generate task, as a recipe's settings."""

import logging
import re
from typing import Any

from ratchet.dropin.flags import Flags
from ratchet.errors import InputError
from ratchet.recipe import Recipe

log = logging.getLogger(__name__)


def sampling_settings(flags: Flags, max_total_tokens: int | None = None) -> dict[str, Any]:
    generate = {
        "n": flags.best_of_n,
        "temperature": 0 if flags.greedy_sampling else flags.temperature,
        "top_p": flags.top_p,
        "repetition_penalty": flags.repetition_penalty,
        "max_prompt_tokens": flags.prompt_max_len,
        "max_new_tokens": flags.max_new_tokens,
        # With a total, the end of the model's context cuts an answer off, and no room is kept free for it.
        "max_total_tokens": max_total_tokens or flags.prompt_max_len + flags.max_new_tokens,
        "truncate_prompts": True,
        "skip_special_tokens": True,
    }
    data = {"format": "chat"} if flags.apply_chat_template else {"format": "plain", "template": _template(flags)}
    return {"model": flags.pretrain, "data": data, "generate": generate}


def sampling_flags(flags: Flags) -> list[str]:
    """Those that `sampling_settings` and the slicing of rows give a meaning."""
    return [
        *("best_of_n", "greedy_sampling", "repetition_penalty", "prompt_max_len", "max_new_tokens"),
        *([] if flags.greedy_sampling else ["temperature", *["top_p"] * (flags.temperature > 0)]),
        *([] if flags.iter is None else ["iter", "rollout_batch_size"]),
        "apply_chat_template" if flags.apply_chat_template else "input_template",
    ]


def log_sampling(recipe: Recipe) -> None:
    """The scripts' defaults changed between versions, so a user should see which are in force."""
    names = ["engine", "n", "temperature", "top_p", "repetition_penalty"]
    names += ["max_prompt_tokens", "max_new_tokens", "max_total_tokens"]
    settings = ", ".join(f"{name} {getattr(recipe.generate, name)}" for name in names)
    own = f"template {recipe.data.template!r}" if recipe.data.template else "no template"
    template = "the model's chat template" if recipe.data.format == "chat" else own
    suffix = f", then {recipe.generate.prompt_suffix!r}" if recipe.generate.prompt_suffix else ""
    log.info("Settings in force: %s, seed %s, %s%s.", settings, recipe.seed, template, suffix)


def _template(flags: Flags) -> str | None:
    if not flags.input_template:
        return None
    flag = flags.flag("input_template")
    if re.search(r"\\n(?![a-z])", flags.input_template):
        log.warning("%s holds a backslash and an n, not a line break. In Bash, write it as $'...\\n...'.", flag)
    try:
        template = flags.input_template.format("{prompt}")
    except (LookupError, ValueError, AttributeError):
        template = ""
    if "{prompt}" not in template:
        raise InputError(f"{flag} should hold one {{}} where the prompt goes. Double every other brace.")
    return template
