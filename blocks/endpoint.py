"""The inference-endpoint block."""

import httpx
from prefect.blocks.core import Block
from prefect.settings import get_current_settings
from pydantic import Field, SecretStr

from ratchet.errors import InputError, first_line
from ratchet.recipe import Recipe
from ratchet.recipe.hardware import Endpoint


class InferenceEndpoint(Block):
    """A running vLLM server or a judge's endpoint. A Ratchet recipe names it in a `block` setting."""

    _block_type_name = "Ratchet Inference Endpoint"
    _block_type_slug = "ratchet-inference-endpoint"

    url: str = Field(title="URL", description="The server's address, such as http://gpu-1:8000.")
    api_key: SecretStr | None = Field(None, title="API key", description="Its key, if it was started with one.")


def attach_endpoint(recipe: Recipe) -> Recipe:
    """Fill in the address and key from each block that the recipe names."""
    for _, section, setting, _ in recipe.walk():
        in_use = section is not recipe.generate.vllm or recipe.generate.engine == "vllm"
        if isinstance(section, Endpoint) and setting == "block" and section.block and in_use:
            block = _load(section.block)
            section.attach(block.url, block.api_key.get_secret_value() if block.api_key else None)
    return recipe


def _load(name: str) -> InferenceEndpoint:
    advice = "Set PREFECT_API_URL to the server that holds it."
    if not get_current_settings().api.url:
        raise InputError(f"The recipe names the block '{name}', and no Prefect server is configured. {advice}")
    try:
        block = InferenceEndpoint.load(name)
    except (ValueError, httpx.HTTPError) as error:
        raise InputError(f"Cannot load the block '{name}': {first_line(error)}. {advice}") from None
    assert isinstance(block, InferenceEndpoint)
    return block
