"""The inference-endpoint block."""

from prefect.blocks.core import Block
from pydantic import Field, SecretStr

from ratchet.blocks.loading import load_block
from ratchet.recipe import Recipe


class InferenceEndpoint(Block):
    """A running vLLM server. A Ratchet recipe names it in `generate.vllm.block`."""

    _block_type_name = "Ratchet Inference Endpoint"
    _block_type_slug = "ratchet-inference-endpoint"

    url: str = Field(title="URL", description="The server's address, such as http://gpu-1:8000.")
    api_key: SecretStr | None = Field(None, title="API key", description="Its key, if it was started with one.")


def attach_endpoint(recipe: Recipe) -> Recipe:
    """Fill in the address and key from the block that the recipe names, if it names one."""
    name = recipe.generate.vllm.block
    if name is None or recipe.generate.engine != "vllm":
        return recipe
    block = load_block(InferenceEndpoint, name)
    recipe.generate.vllm.attach(block.url, block.api_key.get_secret_value() if block.api_key else None)
    return recipe
