"""Commands that look after a stored run."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from ratchet.cli.options import AsJson, RunName, Store

if TYPE_CHECKING:
    from ratchet.history.pruning import Pruning
    from ratchet.report.verify import Verification
    from ratchet.store.objects import Store as ObjectStore

app = typer.Typer()


@app.command()
def verify(name: RunName, store: Store = None, as_json: AsJson = False) -> None:
    """Check every journal entry and every file of a run, and name what depends on any that is damaged or missing."""
    from ratchet.report.verify import verify
    from ratchet.store.location import open_store

    result = verify(root := open_store(store), name)
    if as_json:
        print(json.dumps({"ok": not result.faults, **asdict(result)}, indent=2))
    else:
        _show_verification(result, root)
    raise typer.Exit(1 if result.faults else 0)


@app.command()
def repair(
    name: RunName,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be done.")] = False,
    store: Store = None,
) -> None:
    """Let a damaged run go on, giving up as little as it can. Nothing is deleted."""
    from ratchet.cli import show_repair
    from ratchet.cli.blocks import with_endpoint
    from ratchet.repair.command import repair
    from ratchet.store.location import open_store

    root = open_store(store)
    result = repair(root, name, dry_run, with_endpoint)
    show_repair.show(result, root.url, dry_run)
    raise typer.Exit(1 if result.needed else 0)


@app.command()
def prune(
    name: RunName,
    keep: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=0, help="Also keep the latest N checkpoints. Default: the run's keep_checkpoints, else 0."
        ),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be removed.")] = False,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Remove a run's uncommitted files, and the checkpoints that best, head and other runs do not need."""
    from ratchet.history.pruning import prune
    from ratchet.store.location import open_store

    pruning = prune(open_store(store), name, keep, dry_run)
    if as_json:
        print(json.dumps({"run": name, "dry_run": dry_run, "bytes": pruning.bytes, **asdict(pruning)}, indent=2))
    else:
        _show_pruning(pruning, dry_run)


def _show_verification(result: "Verification", store: "ObjectStore") -> None:
    from rich.filesize import decimal

    from ratchet.history.pins import described
    from ratchet.report.text import counted, one_line

    for fault in result.faults:
        uses = [*fault.needed_by, *(described(store, name) for name in fault.reruns)]
        print(f"{one_line(fault.problem)}\n  It holds:  {fault.holds}\n  Needed by: {'; '.join(uses)}\n")
    checked = f"{result.entries:,} journal entries and {counted(result.files, 'file')} ({decimal(result.bytes)})"
    if result.faults:
        print(f"Run {result.run}: {counted(len(result.faults), 'fault')} in {checked}.")
        homes = dict.fromkeys(fault.named_run or result.run for fault in result.faults)
        repairs = " and ".join(f"`ratchet repair {run}`" for run in homes)
        print(f"Run {repairs} on this store, or restore the files from a copy.")
    else:
        print(f"Run {result.run}: {checked} are intact.")
    if result.entries_without_checksum:
        print(f"{result.entries_without_checksum:,} entries are in format 1, which has no checksum to check them by.")


def _show_pruning(pruning: "Pruning", dry_run: bool) -> None:
    from rich.filesize import decimal

    from ratchet.report.text import one_line

    verb = "Would remove" if dry_run else "Removed"
    for iteration, size in pruning.checkpoints.items():
        if size:
            print(f"{verb} the checkpoint of iteration {iteration} ({decimal(size)})")
        else:
            give_up = "Would give up" if dry_run else "Gave up"
            print(f"{give_up} the inherited checkpoint of iteration {iteration}; pruning its own run frees it")
    for key, size in pruning.leftovers.items():
        print(one_line(f"{verb} the leftover {key} ({decimal(size)})"))
    for iteration, reasons in pruning.kept.items():
        print(f"Keeping the checkpoint of iteration {iteration}: {', '.join(reasons)}")
    if pruning.beside_a_writer:
        print("The run is being written, so uncommitted files stay: they may be its uploads.")
    if pruning.checkpoints or pruning.leftovers:
        print(f"{'Would free' if dry_run else 'Freed'} {decimal(pruning.bytes)}.")
    else:
        print("There is nothing to remove.")
