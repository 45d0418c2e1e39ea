"""`ratchet chat`, and what it prints."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from ratchet.cli.options import Overrides, RunName, Store
from ratchet.errors import InputError

if TYPE_CHECKING:
    from ratchet.history.state import State
    from ratchet.records import Sample
    from ratchet.store.objects import Store as ObjectStore

app = typer.Typer()
log = logging.getLogger(__name__)

CLEAR = "/clear"


@app.command()
def chat(
    name: RunName,
    iteration: Annotated[int | None, Option(metavar="N", min=0, help="Default: the best. 0 is the start.")] = None,
    compare: Annotated[bool, Option("--compare", help="Show the starting model's answer too.")] = False,
    separate: Annotated[bool, Option("--separate", help="Begin a new conversation with every message.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON Lines.")] = False,
    store: Store = None,
    overrides: Overrides = None,
) -> None:
    """Talk to a run's best model, with its system message and tools. Each line of the input is a message."""
    from ratchet.offline.chat import chat_recipe, speakers
    from ratchet.report.words import model
    from ratchet.store.location import open_store

    state, own, start = _models(root := open_store(store), name, iteration)
    recipe = chat_recipe(state, overrides or ())
    models = {"best" if iteration is None else f"iteration {iteration}": own}
    if compare and own == start:
        log.warning("That is the starting model, so there is nothing to compare it with.")
    elif compare:
        models["start"] = start
    log.info("Loading %s of '%s'%s.", model(own[1]), own[0], ", and the starting model" * (len(models) > 1))
    with speakers(recipe, root, list(models.values())) as loaded:
        for message in _messages():
            for each in loaded if separate or message == CLEAR else ():
                each.history = []
            if message == CLEAR:
                continue
            try:
                replies = {label: each.reply(message) for label, each in zip(models, loaded, strict=True)}
            except InputError as error:
                if not sys.stdin.isatty():
                    raise
                log.warning("%s", error)
                continue
            _show(message, replies, as_json)


def _models(store: "ObjectStore", name: str, iteration: int | None) -> "tuple[State, tuple[str, int], tuple[str, int]]":
    """The run whose settings apply, and then the run and iteration of the model and of the start."""
    from ratchet.history.references import state_of
    from ratchet.report.job import begun_phases, result_of, setbacks
    from ratchet.store.jobs import read_job
    from ratchet.store.journal import run_folder

    if not (record := read_job(run_folder(store, name))):
        state = state_of(store, name)
        return state, (name, state.best if iteration is None else iteration), (name, 0)
    begun = begun_phases(record, store)
    if not (maker := result_of(record, begun)):
        raise InputError(f"No phase of the job '{name}' that trains the policy has begun.")
    for setback in setbacks(record, begun, store) if iteration is None else ():
        log.warning("%s", setback)
    alike = [each for each in record.phases if each.name in begun and each.trains_policy == record.final.trains_policy]
    own = record.runs[maker], begun[maker][1].best if iteration is None else iteration
    return begun[alike[-1].name][1], own, (alike[0].run, 0)


def _messages() -> Iterator[str]:
    """A line that ends in a backslash goes on in the next."""
    is_typed, lines = sys.stdin.isatty(), list[str]()
    if is_typed:
        with suppress(ImportError):
            import readline  # noqa: F401  # gives `input` its editing keys
        print(f"Type a message, or {CLEAR} for a new conversation. Ctrl-D ends the chat.", file=sys.stderr)
    while True:
        prompt = ("... " if lines else "\n>>> ") * is_typed
        if not sys.stdout.isatty():  # `input` would write it there
            print(prompt, end="", file=sys.stderr, flush=True)
        try:
            line = input(prompt if sys.stdout.isatty() else "").removesuffix("\r").removeprefix("\ufeff")
            line.encode()
        except UnicodeError:
            raise InputError("The input is not UTF-8 text.") from None
        except EOFError:
            print("\n" * is_typed, end="", file=sys.stderr)
            yield from filter(None, ["\n".join(lines).strip()])
            return
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield from filter(None, ["\n".join(lines).strip()])
            lines = []


def _show(message: str, replies: "dict[str, Sample]", as_json: bool) -> None:
    """A lone reply stands bare. Otherwise every line is indented, so that no text can pass for another's label."""
    from ratchet.cli.show_inside import labelled
    from ratchet.report.text import ENDINGS
    from ratchet.terminal import printable
    from ratchet.transcripts import Turn, turns_of

    for label, each in replies.items():
        turns = turns_of(each.transcript, each.response) or [Turn("assistant", each.response)]
        if as_json:
            fields = {key: getattr(each, key) for key in ("response", "finish_reason", "transcript")}
            print(json.dumps({"model": label, "message": message} | fields))
        elif len(replies) == len(turns) == 1:
            print(printable(turns[0].text))
        else:
            texts = [(label if speaker == "assistant" else speaker, text) for speaker, text in turns]
            labelled(texts, width=max(map(len, [*replies, "tool"])))
        sys.stdout.flush()
        if each.fault:
            log.warning("A tool has failed: %s", each.fault)
        elif not (each.finished or as_json):
            key = "max_turns" if each.finish_reason == "max_turns" else "max_new_tokens"
            advice = f" To allow more, add --set generate.{key}=N." * (each.finish_reason != "context")
            log.info("That reply is %s.%s", ENDINGS[each.finish_reason], advice)
    if len(replies) > 1 and not (as_json or sys.stdin.isatty()):
        print(flush=True)
