"""Errors whose message is all that a user needs. Any other exception is a bug, and keeps its traceback."""

import errno
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class RatchetError(Exception):
    """The work could not be done."""

    exit_code = 1


class InputError(RatchetError):
    """A mistake in a recipe, a file or an argument. Trying again will not help."""

    exit_code = 2


class TransientError(RatchetError):
    """A fault that may pass, such as a lost connection or a killed worker."""


class WeightsLost(RatchetError):
    """A lagging sampler lacks weights that the trainer has left behind. Only a replay brings them back."""


class DamagedError(RatchetError):
    """A stored file of a run is missing, or is not what the journal says."""

    @property
    def fault(self) -> str:
        return self.args[0]

    @property
    def run(self) -> str:
        """Its name is the second argument, where it is known."""
        return self.args[1] if self.args[1:] else "RUN"

    def __str__(self) -> str:
        return f"{self.fault} Run `ratchet repair {self.run}` on this store, or restore the file from a copy."


class Preempted(BaseException):
    """SIGTERM has come. Like Ctrl-C it is no failure, and nothing is tried again."""

    SAVED = "Finished work is saved."

    def __str__(self) -> str:
        return f"Stopped by SIGTERM. {self.args[0] if self.args else self.SAVED} Run the same command to go on."


@contextmanager
def full_disk_explained() -> Iterator[None]:
    """It goes by the text, because safetensors raises no OSError and a worker's exceptions arrive as text."""
    try:
        yield
    except RatchetError:
        raise
    except Exception as error:
        for reason in map(os.strerror, (errno.ENOSPC, errno.EDQUOT)):
            if reason in str(error):
                raise RatchetError(
                    f"The scratch disk is full ({reason}). Make room in {tempfile.gettempdir()}, or set TMPDIR to a "
                    "folder on a larger disk, and run the same command again."
                ) from error
        raise


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to a mistyped word, or else all of them."""
    known = list(choices)
    if nearest := get_close_matches(word.lower(), known, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(known)}."


def first_line(error: BaseException) -> str:
    """The gist of another library's exception, to quote in a message of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
