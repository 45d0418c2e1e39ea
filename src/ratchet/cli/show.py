"""Results on standard output, for people to read."""

import os
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from ratchet.records import batched
from ratchet.report import words
from ratchet.report.falls import falls
from ratchet.report.status import Status, figure, held_out, measure_in
from ratchet.report.text import ENDINGS, duration, one_line
from ratchet.store.entries import ENDED
from ratchet.terminal import printable

_MOST_ITERATIONS, _LATEST = 100, 20
_NAMES_IN_A_TABLE = 5
_MOST_DIFFERENCES = 3


def line(text: str = "") -> None:
    print(printable(text))


def program() -> str:
    """How to call this program again: by its path, if its environment is not activated."""
    if shutil.which("ratchet") or not sys.argv[0].endswith("ratchet"):
        return "ratchet"
    return shlex.quote(min(sys.argv[0], os.path.relpath(sys.argv[0]), key=len))


def runs(statuses: Sequence[Status], store: str) -> None:
    """A run that cannot be read has only a name, a state and a message. A job's figures are in its runs' rows."""
    if not statuses:
        line(f"There are no runs in {store}.")
        return
    readable = [status for status in statuses if "iterations" in status]
    rows = [[each["run"], each["state"], *(summary(each) if "iterations" in each else "----")] for each in statuses]
    for row, status in zip(rows, statuses, strict=True):
        if "phases" in status:
            ended = sum(each["state"] in ENDED for each in status["phases"])
            row[2:4] = f"{ended}/{len(status['phases'])} phases", status["best"]["run"] if status["best"] else "-"
    measures = {each["measure"] for each in readable} or {"reward"}
    name = measures.pop() if len(measures) == 1 else "figure"
    for row, status in zip(rows, statuses, strict=True):
        if name == "figure" and "iterations" in status:
            row[4:] = [f"{status['measure']} {cell}" for cell in row[4:]]
    headers = ["run", "state", "iterations", "best", f"{name} at start", f"best {name}"]
    if any(each.get("differs") for each in statuses):
        headers.append("differs in")
        rows = [[*row, _differences(each["differs"])] for row, each in zip(rows, statuses, strict=True)]
    print_table(headers, rows)
    if any({0, status["best"]} & set(status["outdated"]) for status in readable):
        line(words.OUTDATED)
    if len(readable) > 1:
        line(f"Runs can differ in how they are evaluated. To compare them: {program()} report A B -o all.html")
    for status in statuses:
        if "iterations" not in status and "phases" not in status:
            line(f"{status['run']}: {status['message']}")


def _differences(settings: Mapping[str, str | None]) -> str:
    shown = [
        f"no {key}" if value is None else one_line(f"{key}={value if len(value) <= 40 else value[:39] + '…'}")
        for key, value in list(settings.items())[:_MOST_DIFFERENCES]
    ]
    return ", ".join([*shown, *[f"{len(settings) - len(shown)} more"] * (len(settings) > len(shown))])


def run(status: Status, store: str | None = None, stages: bool = False) -> None:
    line(f"Run {status['run']}: {status['state']}" + (f". {status['message']}" if status["message"] else ""))
    if status["parent"]:
        line("Branched from {run} at {iteration}:{stage}.".format(**status["parent"]))
    names = _names(status["measure"], status["baseline"])
    rows = [["0", *_cells(status["baseline"], names, words.mark(status, 0)), "", "starting model"]]
    shown = iterations = status["iterations"]
    if len(iterations) > _MOST_ITERATIONS:
        notable = status["best"], status["leader"]
        shown = [each for each in iterations[:-_LATEST] if each["index"] in notable] + iterations[-_LATEST:]
        line(f"Of {len(iterations):,} iterations, here are the best and the last {_LATEST}. status --json has all.")
    for each in shown:
        kept = f"{each['stages']['select']['rows']:,}/{each['stages']['generate']['rows']:,}"
        cells = _cells(each["eval"], names, words.mark(status, each["index"]))
        rows.append([str(each["index"]), *cells, kept, words.verdict(each)])
    print_table(["iteration", *names, "kept", "gate"], rows)
    if notes := "\n".join(filter(None, [words.meaning(status), words.NOT_UNDONE * (status["by"] == "data")])):
        line(notes + "\n")
    if used := words.teachers_tokens([each["stages"]["generate"] for each in iterations]):
        line(f"For these responses the teacher {used}.\n")
    if status["outdated"]:
        line(words.OUTDATED + "\n")
    if any(each["eval"] and each["eval"]["partial"] for each in shown):
        line(words.PARTIAL + "\n")
    if clipping := words.clipping(status):
        line(clipping + "\n")
    measured = [(0, status["baseline"]), *((each["index"], each["eval"]) for each in shown)]
    _episodes({str(each["index"]): each["stages"]["generate"] for each in shown})
    _by_name("sampled in iteration", {str(each["index"]): each["stages"]["score"]["rewards"] for each in shown})
    _by_name(
        "held out at iteration", {f"{at}{words.mark(status, at)}": each["rewards"] for at, each in measured if each}
    )
    best = held_out(status, status["best"])
    if best and len(best["sources"]) > 1:
        _by_source(best, "best by source" + words.mark(status, status["best"]))
    if stages and shown:
        rows = [
            [str(each["index"]), name, stage["state"], f"{stage['seconds']:.1f}", _result(status, each, name)]
            for each in shown
            for name, stage in each["stages"].items()
            if stage["state"] != "pending"
        ]
        print_table(["iteration", "stage", "state", "seconds", "result"], rows)
    if stages and status["busy"]:
        _busy(status)
    _conclusion(status, store)


def _busy(status: Status) -> None:
    rows = [
        [role, f"{status['busy'][role]:.0%}", *map(duration, seconds.values())]
        for role, seconds in status["time"]["roles"].items()
    ]
    print_table(["role", "busy", "model work", "other work", "waiting"], rows)


def _conclusion(status: Status, store: str | None) -> None:
    line(f"Best: {words.model(status['best'])}. {words.certainty(status)}".rstrip())
    for label, figures in {"starting": status["test"]["baseline"], "best": status["test"]["best"]}.items():
        if figures:
            line(f"Test, {label + ' model:':15} {words.figures_line(figures)}")
    if gain := words.gain_line(status):
        line(gain)
    for fall in falls(status, status["best"]):
        line(f"Warning: {fall}")
    if not status["best"] and status["iterations"]:
        line("No checkpoint has replaced the starting model, so an export gives that model unchanged.")
    elif words.is_unconfirmed(status):
        line("The test data does not confirm a gain, so do not count on this model being better.")
    leader(status, store)


def leader(status: Status, store: str | None) -> None:
    if lead := words.lead(status):
        line(f"\n{lead}")
    if export := words.leader_export(status):
        line(f"To export it: {command(store, *export)}")


def next_step(status: Status, store: str | None) -> None:
    export = command(store, "export", status["run"], "--to", f"{status['run']}-best")
    if words.is_unconfirmed(status):
        line(f"\nTo export best all the same: {export}")
    elif status["best"]:
        line(f"\nNext: {export}")
    else:
        line(f"\nTo see why: {command(store, 'report', status['run'], '-o', status['run'] + '.html')}")


def evaluation(figures: Status) -> None:
    _by_source(figures, "source")
    _by_name("source", {name: each["rewards"] for name, each in _sources(figures)})


def command(store: str | None, *arguments: str) -> str:
    return f"{program()} {shlex.join([*arguments, *(['--store', store] if store else [])])}"


def summary(status: Status) -> list[str]:
    done = sum(each["stages"]["evaluate"]["state"] in ("complete", "skipped") for each in status["iterations"])
    start, best = (
        words.number(figure(held_out(status, each))) + words.mark(status, each) for each in (0, status["best"])
    )
    gate, leads = words.gate_of(status, status["best"]), words.unproven_leader(status)
    doubt = f" (last gain {words.proof(gate)})" if gate and words.is_doubtful(gate) else ""
    doubt += f" (iteration {leads} leads, not proven)" if leads else ""
    return [f"{done}/{status['planned_iterations']}", str(status["best"]), start, best + doubt]


def _result(status: Status, iteration: Status, stage: str) -> str:
    return words.stage_line(iteration, stage) + "*" * (stage == "evaluate" and iteration["index"] in status["outdated"])


def _extras(figures: Status | None) -> dict[str, float]:
    if figures is None:
        return {}
    majority = {} if figures["majority"] is None else {"majority": figures["majority"]}
    return {f"pass@{k}": value for k, value in figures["pass_at"].items()} | majority


def _names(measure: str, figures: Status | None) -> list[str]:
    return [measure, "95% interval", *(["finished", "tokens", *_extras(figures)] if measure == "reward" else [])]


def _cells(figures: Status | None, names: list[str], mark: str = "") -> list[str]:
    if figures is None:
        return ["-"] * len(names)
    unscored = f" ({figures['unscored']:,} unscored)" if figures["unscored"] else ""
    cells = {
        names[0]: words.number(figure(figures)) + mark + unscored,
        "95% interval": words.interval(figures),
        "finished": f"{figures['finished']:.0%}",
        "tokens": words.number(figures["length"], ".1f"),
    }
    return [cells.get(name) or words.number(_extras(figures).get(name)) for name in names]


def _episodes(sampled: Mapping[str, Status]) -> None:
    rows = [
        [
            index,
            f"{each['episodes']:,}",
            *(f"{each[name] / each['episodes']:.2f}" for name in ("turns", "tool_calls", "tool_errors")),
            ", ".join(f"{count:,} {ENDINGS[name]}" for name, count in each["endings"].items() if name in ENDINGS)
            or "-",
        ]
        for index, each in sampled.items()
        if "episodes" in each
    ]
    if rows:
        print_table(["iteration", "episodes", "mean turns", "tool calls", "tool errors", "unfinished"], rows)


def _by_name(title: str, means: Mapping[str, Mapping[str, float] | None]) -> None:
    """A column for each named score, in as many tables as that takes."""
    names = words.worth_showing({name: mean for each in means.values() for name, mean in (each or {}).items()})
    for some in batched(names, _NAMES_IN_A_TABLE):
        rows = [[label, *(words.number(each.get(name)) for name in some)] for label, each in means.items() if each]
        print_table([title, *map(one_line, some)], rows)


def _sources(figures: Status) -> list[tuple[str, Status]]:
    return [*figures["sources"].items(), *([("all", figures)] if len(figures["sources"]) > 1 else [])]


def _by_source(figures: Status, title: str) -> None:
    names = _names(measure_in(figures), figures)
    rows = [[name, f"{each['prompts']:,}", *_cells(each, names)] for name, each in _sources(figures)]
    print_table([title, "prompts", *names], rows)


def print_table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    console = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 200)
    console.print("", table, "", sep="\n")
