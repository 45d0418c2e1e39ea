"""The command that tries this machine."""

import json
import sys
from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from ratchet.cli.options import AsJson, Overrides, Store

if TYPE_CHECKING:
    from ratchet.doctor.command import Finding

app = typer.Typer()


@app.command()
def doctor(
    only: Annotated[
        list[str] | None, typer.Option(metavar="WORD", help="Only the checks with this in their name. May be repeated.")
    ] = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", min=1, help="For each check.")] = 300,
    overrides: Overrides = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Try each engine, backend and weight sync on this machine, with random weights, and the sandbox and the store."""
    from ratchet.doctor.command import examine

    findings = []
    for finding in examine(overrides or [], store, only or [], timeout):
        findings.append(finding)
        print(_line(finding), file=sys.stderr if as_json else sys.stdout, flush=True)
    counts = Counter(finding.status for finding in findings)
    if as_json:
        print(json.dumps({"ok": not counts["failed"], "checks": list(map(asdict, findings))}, indent=2))
    else:
        _show_advice(findings)
        print(f"\n{counts['ok']} ok, {counts['failed']} failed, {counts['skipped']} skipped.")
    raise typer.Exit(1 if counts["failed"] else 0)


def _line(finding: "Finding") -> str:
    from ratchet.terminal import printable

    start = f"{finding.status.replace('failed', 'FAILED'):<9}{finding.name:<38} "
    return start + printable(finding.summary).replace("\n", "\n" + 9 * " ")


def _show_advice(findings: list["Finding"]) -> None:
    names: dict[str, list[str]] = {}
    for finding in findings:
        for advice in finding.advice:
            names.setdefault(advice, []).append(finding.name)
    if names:
        print("\nWhat to change:")
    for advice, where in names.items():
        print(f"  {advice} ({'; '.join(where)})")
