"""Errors whose message is all that a user needs. Any other exception is a bug, and keeps its traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class RatchetError(Exception):
    """The work could not be done."""

    exit_code = 1


class InputError(RatchetError):
    """A mistake in a recipe, a file or an argument. Trying again will not help."""

    exit_code = 2


class TransientError(RatchetError):
    """A fault that may pass, such as a lost connection or a killed worker."""


class DamagedError(RatchetError):
    """A stored file is missing, or is not what the journal says."""

    @property
    def fault(self) -> str:
        return self.args[0]

    def __str__(self) -> str:
        return f"{self.fault} Restore it from a copy, or start a new run."


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to a mistyped word, or else all of them."""
    known = list(choices)
    if nearest := get_close_matches(word.lower(), known, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(known)}."


def first_line(error: BaseException) -> str:
    """The gist of another library's exception, to quote in a message of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
