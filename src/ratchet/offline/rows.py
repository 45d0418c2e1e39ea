"""The rows that a single stage reads."""

import logging
from collections import Counter
from collections.abc import Iterator

from ratchet.blend.filter import wanted_rows
from ratchet.errors import InputError
from ratchet.files.cells import Line, has
from ratchet.files.columns import NAMED_ROLES
from ratchet.files.run_rows import was_never_sampled
from ratchet.recipe.sources import Source

log = logging.getLogger(__name__)


def stage_rows(source: Source, dropped: Counter[str]) -> Iterator[tuple[int, Line]]:
    """Each with its number among all of the source's rows."""
    unseen = {role: name for role in NAMED_ROLES if (name := getattr(source.columns, role))}
    is_empty = True
    for index, line in wanted_rows(source, dropped):
        unseen = unseen and {role: name for role, name in unseen.items() if not has(line, name)}
        if was_never_sampled(line.row):
            dropped["never_sampled"] += 1
        else:
            is_empty = False
            yield index, line
    if is_empty:
        raise InputError(f"{source.path} holds only rows that their run skipped before it sampled a response.")
    for role, name in unseen.items():
        log.warning("data.sources.0.columns.%s is ignored because no row has the column '%s'.", role, name)
