"""The model card of an export."""

import re
from collections.abc import Sequence
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from ratchet.history.state import State
from ratchet.report import origin, text, words
from ratchet.report.chain import Link, first_model, method
from ratchet.report.falls import falls
from ratchet.report.lineage import Lineage
from ratchet.report.prompts import Overlap
from ratchet.report.status import Status
from ratchet.terminal import printable
from ratchet.urls import RUN

MOST_ROWS = 40


class _Markdown(str):
    """Text that is ready for the card. Every other value is escaped."""


def model_card(
    status: Status,
    state: State,
    iteration: int,
    overlap: Overlap | None = None,
    earlier: Sequence[Link] = (),
    job: Status | None = None,
    is_adapter: bool = False,
) -> str:
    """Without an `overlap`, it does not say whether the gate saw the test prompts.

    `earlier` are the runs behind this one, and `job` is the status of the job whose model this is.
    """
    assert state.opened
    environment = Environment(
        loader=PackageLoader("ratchet.report"),
        finalize=_escaped,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals |= {"words": words, "origin": origin, "first_model": first_model, "method": method}
    environment.filters |= {"number": words.number, "counted": text.counted, "spans": text.spans, "fenced": _fenced}
    recipe = origin.recipe_of(state)
    is_reward_model = bool(iteration) and state.opened.trains_reward_model
    task = "text-classification" if is_reward_model else "image-text-to-text" if state.images else "text-generation"
    results = [
        (split, each, state.evaluated.get((split, each))) for split in ("eval", "test") for each in {0, iteration}
    ]
    return environment.get_template("card.md.jinja").render(
        metadata=_metadata(recipe.model if is_adapter else first_model(state), iteration, task, is_adapter),
        is_adapter=is_adapter,
        instructions=list(dict.fromkeys(source.wrapper for source in recipe.data.sources if source.wrapper)),
        is_reward_model=is_reward_model,
        status=status,
        state=state,
        recipe=recipe,
        iteration=iteration,
        results=sorted((split, each, entry.evaluation) for split, each, entry in results if entry),
        lineage=Lineage(state, iteration).summary(),
        falls=falls(status, iteration),
        overlap=overlap,
        earlier=earlier,
        job=job,
        most_rows=MOST_ROWS,
    )


def _metadata(model: str, iteration: int, task: str, is_adapter: bool) -> _Markdown:
    """What the Hugging Face hub reads. It refuses a `base_model` that is not on it."""
    fields: dict[str, Any] = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": task,
        "tags": ["ratchet"],
    }
    if iteration and origin.shareable(model) == model and not model.startswith(RUN):
        fields["base_model"] = model
    return _Markdown(yaml.safe_dump(fields).rstrip())


def _escaped(value: object) -> object:
    if isinstance(value, _Markdown) or not isinstance(value, str):
        return value
    # An underscore within a word is no emphasis, and names are full of them.
    return re.sub(r"[\\`*\[\]<>|~&$#!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)", r"\\\g<0>", text.one_line(value))


def _fenced(content: str, language: str = "text") -> _Markdown:
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", content))])
    return _Markdown(f"{fence}{language}\n{printable(content).removesuffix(chr(10))}\n{fence}")
