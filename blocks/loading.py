"""Finding a block by its name."""

from typing import TypeVar

import httpx
from prefect.blocks.core import Block
from prefect.settings import get_current_settings

from ratchet.blocks.api import require_reachable
from ratchet.errors import InputError, first_line

AnyBlock = TypeVar("AnyBlock", bound=Block)


def load_block(kind: type[AnyBlock], name: str) -> AnyBlock:
    name = name.strip()
    advice = "Set PREFECT_API_URL to the server that holds it."
    if not get_current_settings().api.url:
        raise InputError(f"The block '{name}' is named, and no Prefect server is configured. {advice}")
    try:
        block = kind.load(name)
    except (ValueError, httpx.HTTPError) as error:
        if isinstance(error, httpx.HTTPStatusError):
            require_reachable()  # it names a wrong password
        raise InputError(f"Cannot load the block '{name}': {first_line(error)}. {advice}") from None
    assert isinstance(block, kind)
    return block
