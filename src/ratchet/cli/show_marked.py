"""One training example, with the tokens that get loss marked."""

from ratchet.cli.show import line
from ratchet.records import Marked

_ROWS_SHOWN, _LONGEST_PIECE = 3, 600


def show_marked(marked: Marked, model: str) -> None:
    line(
        f"{marked.prompt_id}, as {model} is trained on it. What is between ⟦ and ⟧ gets loss: "
        f"{marked.trained_tokens:,} of {marked.tokens:,} tokens."
    )
    if len(marked.rows) > 1:
        line(f"The chat template rewrites earlier turns, so it takes {len(marked.rows):,} rows.")
    for pieces in marked.rows[:_ROWS_SHOWN]:
        text = "".join(f"⟦{_short(each)}⟧" if place % 2 else _short(each) for place, each in enumerate(pieces))
        line("\n" + "\n".join(f"  | {each}" for each in text.split("\n")))


def _short(text: str) -> str:
    """The ends of a piece are what tell whether the mask is right."""
    half = _LONGEST_PIECE // 2
    return text if len(text) <= _LONGEST_PIECE else f"{text[:half]} […] {text[-half:]}"
