"""The `sandbox` section."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from ratchet.recipe.base import HOW_TO_RUN, Section, Texts


def _names_a_wrapper(given: object) -> object:
    is_command = isinstance(given, list) and given and all(isinstance(word, str) for word in given)
    if is_command or given in ("bubblewrap", "none"):
        return given
    raise ValueError(f"write bubblewrap, none, or a command as a list of words, not {given!r}")


class SandboxSettings(Section):
    """Where the `code` reward and the `python` tool run a model's programs. The limits are for each program."""

    wrapper: Annotated[Literal["bubblewrap", "none"] | list[str], BeforeValidator(_names_a_wrapper), HOW_TO_RUN] = (
        "bubblewrap"
    )
    """Or a command of yours, as a list, to which Python and its arguments are added. With `none`, programs can reach
    all the files and hosts that Ratchet can."""
    python: Annotated[str | None, HOW_TO_RUN] = None
    """The interpreter within a wrapper command of yours. Defaults to Ratchet's own."""
    packages: Annotated[Texts, HOW_TO_RUN] = ["numpy", "sympy"]
    """Under bubblewrap, the installed packages that programs and tests may import, with their dependencies."""
    memory_mb: Annotated[int, Field(ge=64), HOW_TO_RUN] = 1024
    """Of each process's address space, and of the memory that all of a program's processes use together."""
    processes: Annotated[PositiveInt, HOW_TO_RUN] = 16
    """Processes and threads at one time."""
    disk_mb: Annotated[PositiveInt, HOW_TO_RUN] = 64
    """Of all the files that a program writes. Under another wrapper than bubblewrap, of each."""
    output_mb: Annotated[PositiveInt, HOW_TO_RUN] = 16
    """Of what a program prints, or returns from one call."""
