"""Commands for the reader of a page to copy."""

import os
import shlex
from pathlib import Path

from ratchet.urls import is_url


def command(store: str, *arguments: str) -> str:
    """The page may be shared, so a folder is given from the current one, or from home, where it is within those."""
    words = f"ratchet {shlex.join(arguments)}"
    if not is_url(store) and (path := Path(store)).is_absolute():
        if path == Path.cwd() / "runs" and not os.environ.get("RATCHET_STORE"):
            return words
        if path.is_relative_to(Path.cwd()):
            store = str(path.relative_to(Path.cwd()))
        elif path.is_relative_to(Path.home()):
            return f"{words} --store ~/{shlex.quote(str(path.relative_to(Path.home())))}"
    return f"{words} --store {shlex.quote(store)}"
