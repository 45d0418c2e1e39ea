"""`ratchet sweep`, and what it prints."""

import json
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ratchet.cli.blocks import with_endpoint
from ratchet.cli.options import AsJson, Overrides, RecipeName, StoreAsGiven
from ratchet.errors import DamagedError, InputError

if TYPE_CHECKING:
    from ratchet.flows.sweep import Trial
    from ratchet.report.winner import Ranking

app = typer.Typer()


@app.command()
def sweep(
    recipe: RecipeName,
    over: Annotated[
        list[str],
        typer.Option(metavar="KEY=A,B,C", help="A recipe key and its values. Repeat it to try every combination."),
    ],
    name: Annotated[
        str | None, typer.Option(metavar="PREFIX", help="What the runs' names begin with. Default: the recipe's.")
    ] = None,
    store: StoreAsGiven = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Make a run for each value of a setting, or resume them, and say which won."""
    from ratchet.flows import sweep as flow
    from ratchet.flows.stores import store_from
    from ratchet.store.location import open_store

    root = open_store(store_from(store))
    try:
        trials = flow.sweep(recipe, over, name, root, overrides or (), with_endpoint)
    except KeyboardInterrupt:
        print("Interrupted. Finished work is saved: run the same command to go on.", file=sys.stderr)
        raise
    rows, ranking = _results(trials, root.url)
    if as_json:
        winner = next((row["run"] for row in rows if row["label"] == ranking.winner), None)
        whole = {key: getattr(ranking, key) for key in ("verdict", "measure", "prompts", "risk", "checkpoints")}
        print(json.dumps({"winner": winner, **whole, "runs": rows}, indent=2))
    else:
        _show(rows, ranking, store, are_jobs=any(trial.recipe.phases for trial in trials))
    raise typer.Exit(1 if any(row["error"] for row in rows) else 0)


def _results(trials: "list[Trial]", store: str) -> "tuple[list[dict[str, Any]], Ranking]":
    """A row for each trial, in the order given. Only those that have ended are ranked."""
    from ratchet.report.run import open_run, rank_runs
    from ratchet.store.entries import ENDED

    rows, ended = [], {}
    for trial in trials:
        row: dict[str, Any] = {"label": trial.point.label, "values": trial.point.values, "run": trial.name}
        try:
            status = (run := open_run(trial.name, store)).status()
        except (InputError, DamagedError) as error:
            status = {"state": "damaged" if isinstance(error, DamagedError) else "failed", "message": str(error)}
        if has_ended := status["state"] in ENDED and not trial.error:
            ended[trial.point.label] = run
        why = None if has_ended else trial.error or status["message"] or "It has not ended."
        rows.append(row | {"state": status["state"], "error": why, "best": None})
    ranking = rank_runs(ended)
    entrants = {each.label: each for each in ranking.entrants}
    for row in rows:
        row["error"] = row["error"] or ranking.left_out.get(row["label"])
        if entrant := entrants.get(row["label"]):
            row["best"] = {key: value for key, value in asdict(entrant).items() if key != "label"}
    return rows, ranking


def _show(rows: list[dict[str, Any]], ranking: "Ranking", store: str | None, are_jobs: bool) -> None:
    from ratchet.cli.show import command, line, print_table
    from ratchet.report.words import number

    def cells(best: dict[str, Any] | None) -> list[str]:
        if not best:
            return ["-"] * 3
        behind = "leads" if ranking.prompts else "-"
        if best["behind"] is not None:
            proof = "proven" if best["proven"] else "not proven"
            interval = " to ".join(number(end, "z.2f") for end in best["interval"])
            behind = f"{number(best['behind'], 'z.3f')} ({interval}), {proof}"
        return [str(best["iteration"]), number(best["figure"]), behind]

    headers = [*rows[0]["values"], "state", "best", f"held-out {ranking.measure}", "behind the leader (95% interval)"]
    print_table(headers, [[*row["values"].values(), row["state"], *cells(row["best"])] for row in rows])
    line(ranking.verdict)
    if ranking.method:
        line(ranking.method)
    for row in rows:
        if row["error"]:
            line(f"\nLeft out: {row['label']}, the run {row['run']}. {row['error']}")
    names = {row["label"]: row["run"] for row in rows}
    if ranking.winner:
        line(f"\nNext: {command(store, 'export', names[ranking.winner], '--to', 'sweep-best')}")
    if runs := [each.run for each in ranking.entrants[:8]]:
        what = "their last phases" if are_jobs else "them"
        line("\n" * (not ranking.winner) + f"To compare {what}: {command(store, 'report', *runs, '-o', 'sweep.html')}")
