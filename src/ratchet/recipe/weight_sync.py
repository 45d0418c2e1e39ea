"""How a recipe's weights travel to vLLM, where that is not as whole models in files."""

from ratchet.recipe.sections import Recipe


def direct_sync(recipe: Recipe) -> str | None:
    """The path on which whole weights go straight from the trainer to vLLM, if any."""
    if not _updates_vllm(recipe) or recipe.train.lora or (path := recipe.generate.vllm.weight_sync) == "files":
        return None
    lag = recipe.generate.ahead
    # Weights that wait for a lagging sampler must be in a folder, as a checkpoint's are.
    can_wait = not lag or (lag == 1 and path == "nccl" and recipe.checkpoint_every > 1)
    return path if can_wait else None


def sends_adapters(recipe: Recipe) -> bool:
    """Checkpoints are evaluated merged, so only the weights between them go to vLLM as an adapter."""
    return _updates_vllm(recipe) and bool(recipe.train.lora) and recipe.checkpoint_every > 1


def _updates_vllm(recipe: Recipe) -> bool:
    return recipe.generate.engine == "vllm" and recipe.generate.by == "model"
