"""An episode whose rows are too many for one forward pass, in parts that are not."""

from collections.abc import Callable
from dataclasses import dataclass

from ratchet.calls import from_calls, to_rows
from ratchet.records import Example

_ROWS_ALLOWED = 2
"""As a pair goes through the model together whatever the budget, so may two rows, which share their beginning."""


@dataclass(eq=False, kw_only=True)
class EpisodePart(Example):
    """Some neighbouring rows."""

    whole: Example
    start: int
    """How many of the episode's own tokens come before its own."""


def whole_of(example: Example) -> Example:
    return example.whole if isinstance(example, EpisodePart) else example


def start_of(example: Example) -> int:
    return example.start if isinstance(example, EpisodePart) else 0


def split_episode(example: Example, tokens: int, cost: Callable[[Example], int]) -> list[Example]:
    """The example itself, if it fits. Images are laid out for all rows at once, so one with images stays whole."""
    limit = max(tokens, _ROWS_ALLOWED * max(example.row_lengths))
    if len(example.row_lengths) <= _ROWS_ALLOWED or example.images or cost(example) <= limit:
        return [example]
    parts: list[Example] = []
    calls: list[tuple[list[int], list[int]]] = []
    for ids, spans in to_rows(example.prompt_token_ids, example.token_ids, example.calls):
        if not (own := [(ids[: span.start], ids[span.start : span.stop]) for span in spans if span]):
            continue
        start = start_of(parts[-1]) if parts else 0
        joined = EpisodePart(**from_calls(calls + own)._asdict(), whole=example, start=start)
        if parts and cost(joined) > limit:
            start += len(parts[-1].token_ids)
            parts.append(EpisodePart(**from_calls(calls := own)._asdict(), whole=example, start=start))
        else:
            parts[-1:], calls = [joined], calls + own
    return parts
