"""The inference-endpoint block."""

import logging

from prefect.blocks.core import Block
from pydantic import Field, SecretStr

from ratchet.blocks.loading import load_block
from ratchet.blocks.plain import PlainFields
from ratchet.recipe import Recipe
from ratchet.recipe.hardware import Endpoint

log = logging.getLogger(__name__)


class InferenceEndpoint(PlainFields, Block):
    """A running vLLM server or a judge's endpoint. A Ratchet recipe names it in a `block` setting."""

    _block_type_name = "Ratchet Inference Endpoint"
    _block_type_slug = "ratchet-inference-endpoint"

    url: str = Field(title="URL", description="The server's address, such as http://gpu-1:8000.")
    api_key: SecretStr | None = Field(None, title="API key", description="Its key, if it was started with one.")


def attach_endpoint(recipe: Recipe) -> Recipe:
    """Fill in the address and key from each block that the recipe names."""
    for key, section, setting, _ in recipe.walk():
        in_use = section is not recipe.generate.vllm or recipe.generate.engine == "vllm"
        if isinstance(section, Endpoint) and setting == "block" and section.block and in_use:
            block = load_block(InferenceEndpoint, section.block)
            if section.url not in (None, block.url):
                place = key.removesuffix("block")
                log.warning("%surl is ignored: the block '%s' gives the address.", place, section.block)
            section.attach(block.url, block.api_key.get_secret_value() if block.api_key else None)
    return recipe
