"""The inference-endpoint block."""

import logging

from prefect.blocks.core import Block
from pydantic import Field, SecretStr

from ratchet.blocks.loading import load_block
from ratchet.blocks.plain import PlainFields
from ratchet.recipe import Recipe
from ratchet.recipe.base import is_code
from ratchet.recipe.hardware import Endpoint
from ratchet.roles.teaching import teacher_of

log = logging.getLogger(__name__)


class InferenceEndpoint(PlainFields, Block):
    """A running vLLM server, or a judge's or teacher's endpoint. A Ratchet recipe names it in a `block` setting."""

    _block_type_name = "Ratchet Inference Endpoint"
    _block_type_slug = "ratchet-inference-endpoint"

    url: str = Field(title="URL", description="The server's address, such as http://gpu-1:8000.")
    api_key: SecretStr | None = Field(None, title="API key", description="Its key, if it was started with one.")


def attach_endpoint(recipe: Recipe) -> Recipe:
    """Fill in the address and key from each block that the recipe names."""
    for key, section, setting, _ in recipe.walk():
        in_use = section is not recipe.generate.vllm or recipe.generate.engine == "vllm"
        if section is recipe.teacher:  # a user's loss has yet to say whether it needs one
            in_use = is_code(recipe.train.loss) or teacher_of(recipe) is not None
        if isinstance(section, Endpoint) and setting == "block" and section.block and in_use:
            block = load_block(InferenceEndpoint, section.block)
            if section.url not in (None, block.url):
                place = key.removesuffix("block")
                log.warning("%surl is ignored: the block '%s' gives the address.", place, section.block)
            section.attach(block.url, block.api_key.get_secret_value() if block.api_key else None)
    return recipe
