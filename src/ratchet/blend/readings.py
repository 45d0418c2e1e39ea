"""Whether two versions of the reading rules make the same of a source."""

import logging
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from ratchet.errors import InputError
from ratchet.files.columns import to_prompt
from ratchet.files.read import quietly, read_rows
from ratchet.recipe.sources import RULES, Source

log = logging.getLogger(__name__)


@quietly()
def first_difference(source: Source) -> str | None:
    """The first place at which today's rules read a source otherwise than its own."""
    for then, now in zip_longest(_reading(source), _reading(source.read_by(RULES))):
        if then is None or now is None or then[1:] != now[1:]:
            return str((now or then)[0])
    return None


def point_out(source: Source, place: str) -> None:
    log.warning(
        "This run keeps the rows and references of '%s' that it began with. A new run would read the file differently, "
        "starting at %s. `ratchet check` shows how.",
        source.name,
        place,
    )


def _reading(source: Source) -> Iterator[tuple[Any, ...]]:
    """For each row its place, and all that a run takes from it."""
    try:
        for index, line in enumerate(read_rows(source)):
            try:
                made = vars(to_prompt(line, source, index)) | {"row": None}
            except InputError:  # a filter may leave it out
                made = None
            yield line.place, repr(line.row), made
    except InputError:
        yield source.path, None, None
