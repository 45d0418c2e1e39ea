"""The built-in `python` tool."""

from collections.abc import Callable

from ratchet.recipe.sandbox import SandboxSettings
from ratchet.sandbox.sandbox import Sandbox


class ProgramFailed(Exception):
    """Its text is for the model."""


def python_tool(settings: SandboxSettings, timeout: float) -> Callable[[str], str]:
    """It raises `ProgramFailed` for what a program does wrong, and `SandboxFault` for anything else."""
    sandbox = Sandbox(settings)
    limits = {
        "time": f"ran for more than {timeout:g} s",
        "memory": f"used more than {settings.memory_mb} MB of memory",
        "processes": f"had more than {settings.processes} processes and threads",
        "output": f"printed more than {settings.output_mb} MB",
    }

    def python(code: str) -> str:
        """Run a Python program, and return what it prints. Nothing is kept from one call to the next.

        Args:
            code: The program.
        """
        if not isinstance(code, str):
            raise TypeError("code should be a string")
        ending = sandbox.run(code, timeout, echo=True)
        said = "\n".join(text.rstrip() for text in (ending.stdout, ending.stderr) if text.strip())
        if ending.limit or ending.exit_code:
            how = f"{limits[ending.limit]}, and was stopped" if ending.limit else f"exited with code {ending.exit_code}"
            raise ProgramFailed(f"the program {how}.\n{said}".rstrip())
        return said or "The program printed nothing."

    return python
