"""Commands for looking inside a run."""

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from ratchet.cli.options import AsJson, RunName, Store
from ratchet.errors import InputError

if TYPE_CHECKING:
    import pyarrow as pa

    from ratchet.report.query import Query

app = typer.Typer()

A_SCREENFUL = 20
_JSON_COLUMNS = ("messages", "row", "rewards", "reasoning", "transcript")


@app.command()
def samples(
    name: RunName,
    split: Annotated[
        str, Option(metavar="NAME", help="train, eval or test responses, or the fixed examples.")
    ] = "train",
    iteration: Annotated[int | None, Option(metavar="N", help="Only this iteration's.")] = None,
    source: Annotated[str | None, Option(metavar="NAME", help="Only this source's.")] = None,
    prompt_id: Annotated[
        str | None, Option(metavar="ID", help="Only responses to this prompt, such as train:7.")
    ] = None,
    min_reward: Annotated[float | None, Option(metavar="R", help="Only those with at least this reward.")] = None,
    max_reward: Annotated[float | None, Option(metavar="R", help="Only those with at most this reward.")] = None,
    kept: Annotated[bool, Option("--kept", help="Only those kept for training.")] = False,
    dropped: Annotated[bool, Option("--dropped", help="Only those dropped.")] = False,
    reason: Annotated[str | None, Option(metavar="WHY", help="Only those dropped as cut_off, tied and so on.")] = None,
    limit: Annotated[
        int | None,
        Option(
            metavar="N",
            min=0,
            help=f"At most this many; 0 is all. Default: {A_SCREENFUL}, or all with --json or --follow.",
        ),
    ] = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Print responses as they come, until the run ends.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON Lines.")] = False,
    store: Store = None,
) -> None:
    """Show a run's responses, their rewards, and why each was kept or dropped."""
    from ratchet.cli import show_inside
    from ratchet.report.query import Query
    from ratchet.report.run import open_run

    if kept and dropped:
        raise InputError("No response is both kept and dropped. Give one of --kept and --dropped, or neither for all.")
    query = Query(
        split, iteration, source, prompt_id, min_reward, max_reward, kept if kept or dropped else None, reason
    )
    batches = _followed(name, store, query, as_json) if follow else open_run(name, store).samples(**asdict(query))
    rows = chain.from_iterable(batch.to_pylist() for batch in batches)
    limit = A_SCREENFUL if limit is None and not (as_json or follow) else limit
    shown = 0
    for row in islice(rows, limit or None):
        if as_json:
            print(json.dumps(row | {column: _parsed(row[column]) for column in _JSON_COLUMNS}))
        else:
            show_inside.sample(row)
        shown += 1
    sys.stdout.flush()  # now, while Typer is there to take a closed pipe quietly
    if not shown:
        print("No response matches.", file=sys.stderr)
    elif not (as_json or follow) and next(rows, None):
        print("More responses match. For all of them, add --limit 0.", file=sys.stderr)


@app.command()
def lineage(
    name: RunName,
    iteration: Annotated[int | None, Option(metavar="N", help="A checkpoint. Default: the best.")] = None,
    rows: Annotated[bool, Option("--rows", help="List the source rows behind it, as JSON Lines.")] = False,
    as_json: AsJson = False,
    store: Store = None,
) -> None:
    """Trace a checkpoint back to the starting model and the source rows."""
    from ratchet.cli import show_inside
    from ratchet.report.run import open_run

    run = open_run(name, store)
    if rows:
        for row in run.source_rows(iteration).to_pylist():
            print(json.dumps(row))
    elif as_json:
        print(json.dumps(run.lineage(iteration), indent=2))
    else:
        show_inside.lineage(run.lineage(iteration))
    sys.stdout.flush()


@app.command()
def report(
    names: Annotated[list[str], Argument(metavar="RUN...", help="A run's name, or several to compare.")],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE.html", help="The page to write.")],
    store: Store = None,
) -> None:
    """Write one self-contained HTML page about a run, or several side by side."""
    from ratchet.report.run import open_run
    from ratchet.report.text import one_line

    first, *others = (open_run(name, store) for name in names)
    first.report(output, *others)
    print(one_line(f"Wrote {output}"))


def _followed(name: str, store: str | None, query: "Query", as_json: bool) -> "Iterator[pa.Table]":
    """People want to see what is going on now, and programs want it all."""
    from ratchet.report.follow import follow
    from ratchet.report.live import live_run
    from ratchet.store.location import open_store
    from ratchet.store.tables import SPLITS

    run, first = live_run(open_store(store), name), 0
    if run.look() and not as_json and query.iteration is None and query.split in ("train", "eval", "fixed"):
        table = SPLITS[query.split][0]
        first = max((each for each in range(run.state.started + 1) if run.state.shards(each, table)), default=0)
        print(f"Following from iteration {first}. Ctrl-C stops only this command.", file=sys.stderr)
    for batch in follow(run, query, first):
        yield batch
        sys.stdout.flush()


def _parsed(text: str | None) -> object:
    return text and json.loads(text, parse_constant=lambda _: None)  # a user's row may hold NaN, and JSON has none
