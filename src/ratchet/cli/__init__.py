"""The `ratchet` command. Commands import what they need when they run, so that `--help` answers at once."""

import signal
import sys
from typing import Annotated

import typer

from ratchet.cli import chat, doctor, dropin, export, init, inside, runs, service, stages, sweep, upkeep
from ratchet.errors import Preempted, RatchetError

app = typer.Typer(
    help="Improve a language model in a loop that never loses finished work, and evaluates every checkpoint.",
    epilog="Start with: ratchet run quickstart",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
app.add_typer(init.app)
app.add_typer(runs.app)
app.add_typer(sweep.app)
app.add_typer(inside.app)
app.add_typer(chat.app)
app.add_typer(export.app)
app.add_typer(upkeep.app)
app.add_typer(doctor.app)
app.add_typer(service.app)
app.add_typer(stages.app)
app.add_typer(dropin.app)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"ratchet {version('ratchet-llm')}")
        raise typer.Exit


@app.callback()
def _start(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
    # DeepSpeed's launcher puts this before the name of a drop-in command.
    local_rank: Annotated[int, typer.Option("--local_rank", hidden=True)] = -1,
) -> None:
    from ratchet.terminal import show_log

    show_log()


def main() -> None:
    before = signal.signal(signal.SIGTERM, _unwind)
    try:
        app(prog_name="ratchet")
    except RatchetError as error:
        from ratchet.terminal import printable

        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(error.exit_code)
    except Preempted:
        print("Ended by SIGTERM.", file=sys.stderr, flush=True)
        signal.signal(signal.SIGTERM, before)
        signal.raise_signal(signal.SIGTERM)  # so that whoever sent it sees that it ended the command
        raise
    finally:
        signal.signal(signal.SIGTERM, before)


def _unwind(*_: object) -> None:
    """As on Ctrl-C, so that no half-written output is left."""
    raise Preempted
