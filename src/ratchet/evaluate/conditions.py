"""The settings under which held-out prompts are answered. Figures compare only if these are equal."""

from typing import Any

from ratchet.recipe import Recipe

_TEMPLATES = ("system", "instruction", "format", "template", "chat_template", "chat_template_args")
_LENGTHS = ("max_prompt_tokens", "truncate_prompts", "max_total_tokens")
_DECODING = ("stop", "repetition_penalty", "prompt_suffix", "skip_special_tokens")


def sampling_conditions(recipe: Recipe) -> dict[str, Any]:
    """By key, each with the value that takes effect."""
    sampling = recipe.evaluation_sampling
    only_if_random = ("top_p", "top_k") if sampling.temperature else ()
    of_episodes = ("max_turns", "max_tool_output") if recipe.generate.plays_episodes else ()
    return {
        **{f"generate.{name}": getattr(recipe.generate, name) for name in of_episodes},
        **{f"evaluate.{name}": getattr(sampling, name) for name in ("n", "temperature", "max_new_tokens")},
        **{f"generate.{name}": getattr(sampling, name) for name in (*only_if_random, *_LENGTHS, *_DECODING)},
        **{f"data.{name}": getattr(recipe.data, name) for name in _TEMPLATES},
        "image_processor": recipe.image_processor,
    }
