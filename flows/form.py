"""Parameters as the UI's form sends them. Its fields take several lines, so a stray Enter is easy to miss."""

import logging
from collections.abc import Sequence

from ratchet.blocks.deployed import is_deployed
from ratchet.errors import InputError

log = logging.getLogger(__name__)


def line(field: str, given: str) -> str:
    if len(given.strip().splitlines()) > 1:
        raise InputError(f"The parameter {field} has a line break in it. Give one line.")
    return given.strip()


def recipe(given: str) -> str:
    """YAML text is known by its line break, and keeps its indentation."""
    stripped = given.strip()
    return given if "\n" in stripped or ": " in stripped or stripped.startswith("{") else stripped


def overrides(given: Sequence[str]) -> list[str]:
    """White space at the end of a text can be meant, so it is dropped only from a deployment's, and with a notice."""
    kept = []
    for override in filter(str.strip, given):
        key, _, value = override.partition("=")
        if is_deployed() and value.strip() and value != value.rstrip():
            log.warning(
                "The white space at the end of %s is dropped. To keep it, put the value in quotes.", key.strip()
            )
            override = override.rstrip()
        kept.append(override)
    return kept
