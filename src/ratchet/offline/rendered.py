"""Recognises the files of the drop-in commands, whose prompts must not get a template a second time."""

import logging
import re

from ratchet.files.read import read_rows
from ratchet.recipe import Recipe

log = logging.getLogger(__name__)

_LAYOUTS = [
    {"input", "output", "reward"},
    {"prompt", "output", "reward"},
    {"prompt", "output", "gt_answer"},
    {"prompt", "chosen", "chosen_reward", "rejected", "rejected_reward"},
]
# Ordinary data has these two columns as well, so there the text must show its template.
_COMMON_LAYOUT = {"input", "output"}
_TEMPLATE = re.compile(r"<\|\w+\|>|\[/INST\]|<start_of_turn>|\AHuman: (?s:.*)\nAssistant: ")


def adopt_rendered_layout(recipe: Recipe) -> None:
    """If the one source is such a file, fill in the settings that the user has left open."""
    [source], data = recipe.data.sources, recipe.data
    row = next(read_rows(source)).row
    name = "input" if "input" in row else "prompt"
    if source.columns.prompt not in (None, name) or not isinstance(row.get(name), str):
        return
    if set(row) in _LAYOUTS or (set(row) == _COMMON_LAYOUT and _TEMPLATE.search(row[name])):
        response = source.columns.response or ("output" if "output" in row else None)
        source.columns = source.columns.model_copy(update={"prompt": name, "response": response})
        if data.format == "auto" and not (data.system or data.template or data.chat_template):
            data.format = "plain"
            log.info(
                "These are the columns of OpenRLHF's or MindSpeed-LLM's files, so '%s' is taken as already under its "
                "template. If it is not, set data.format=chat.",
                name,
            )
