"""Messages in the terms of the UI's form, for a flow run that a deployment has started."""

import re
import shlex

from prefect.runtime import flow_run

from ratchet.blocks.deployed import is_deployed

_PARAMETERS = {"--from": "start", "--name": "name", "--store": "store", "--set": "overrides"}
_RERUN = re.compile(r"ratchet rerun (\S+ --from .*)")
_OTHER_COMMAND = re.compile(r"(`ratchet (?!rerun`).*?`|ratchet [a-z]+ \S+ --.*)")
_PHRASES = {
    r"--set (?=takes|has a)": "an override ",
    r"--set ": "the override ",
    r"`ratchet rerun`": "the deployment `rerun`",
    r"[Rr]un the same command(?: again)?": "press Retry",
}


def as_started(message: str) -> str:
    """Whoever started a run from the command line has its flags."""
    if not is_deployed():
        return message
    return for_the_form(message, name="run" if flow_run.flow_name == "ratchet-advance" else "name")


def for_the_form(message: str, name: str = "name") -> str:
    """`name` is the parameter that names the run. Commands that no deployment stands for stay as they are."""
    return "\n".join(_line(line, name) for line in message.split("\n"))


def _line(line: str, name: str) -> str:
    if (rerun := _RERUN.search(line)) and (fields := _fields(rerun[1])):
        return f"{_line(line[: rerun.start()], name)}Start the deployment `rerun` with{fields}"
    if line.startswith(" "):  # a quotation, or a setting's value
        return line
    parts = _OTHER_COMMAND.split(line)
    parts[::2] = [_prose(part, name) for part in parts[::2]]
    return "".join(parts)


def _fields(arguments: str) -> str:
    try:
        run, *words = shlex.split(arguments)
        given = [(_PARAMETERS[flag], value) for flag, value in zip(words[::2], words[1::2], strict=True)]
    except (KeyError, ValueError):
        return ""
    return "".join(f"\n    {parameter}: {value}" for parameter, value in [("run", run), *given])


def _prose(text: str, name: str) -> str:
    flags = {rf"{flag}(?![\w-])": f"`{parameter}`" for flag, parameter in (_PARAMETERS | {"--name": name}).items()}
    for pattern, words in (_PHRASES | flags).items():
        text = re.sub(rf"(?:^|(?<=\. )){pattern}", words[0].upper() + words[1:], text)
        text = re.sub(rf"(?<= ){pattern}", words, text)
    return text
