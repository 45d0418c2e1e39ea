"""A run's current result as one Markdown page: the outcome, the last verdict, the curve and some responses."""

import shlex
from collections.abc import Sequence

from ratchet.records import Sample
from ratchet.report import charts, outcome, page, words
from ratchet.report.overview import Results
from ratchet.report.status import Status
from ratchet.report.text import one_line
from ratchet.transcripts import Turn, turns_of


def markdown(run: Results, store: str, iteration: int, samples: Sequence[Sample]) -> str:
    """`samples` are that iteration's."""
    status = run.status
    best = ["export", status["run"], "--to", f"{status['run']}-best"] if run.state.best else []
    paragraphs = [
        f"## {outcome.headline(status)}",
        f"{words.gain_line(status)} {words.certainty(status)}",
        *outcome.doubts(status),
        _to_export(store, best),
        words.lead(status),
        _to_export(store, words.leader_export(status)),
        words.meaning(status),
        *(_last_verdict(run, run.checkpoints[-1]) if run.checkpoints else ()),
        f"### Held-out responses of {words.model(iteration)}" * bool(samples),
        *(_response(each, run.state.measure) for each in samples),
    ]
    return "\n\n".join(each.strip() for each in paragraphs if each.strip())


def _to_export(store: str, arguments: Sequence[str]) -> str:
    """Indented, it is a block of code whatever the store's name holds."""
    return (
        f"To export it:\n\n    {one_line(shlex.join(['ratchet', *arguments, '--store', store]))}" if arguments else ""
    )


def _last_verdict(run: Results, iteration: Status) -> list[str]:
    gate, measure = iteration["gate"], run.state.measure
    curve = charts.reward([run], [range(run.state.started + 1)], "iteration", measure, width=charts.MEDIUM)
    gain = words.with_interval({"mean": gate["gain"], "interval": gate["interval"]})
    return [
        f"![Held-out {measure} by checkpoint]({curve})",
        f"Marks: {', '.join(f'{mark} {meaning}' for mark, meaning in charts.marks([run]).items())}.",
        f"### Iteration {iteration['index']}: {words.verdict(iteration, name_sources=False)}",
        f"Held-out {words.figures_line(iteration['eval'])}. Against {words.model(gate['against'])}, the best before "
        f"it, the gain is {gain}{' on some of the prompts' * gate['partial']}. {words.clipping(run.status)}",
        "The table of results names the source that broke its guard." * bool(gate["broken_guards"]),
        f"Training goes on from {words.model(run.state.head)}." * (run.state.head != iteration["index"]),
    ]


def _response(sample: Sample, measure: str) -> str:
    """Escaped HTML on one line, within which Markdown means nothing. Unlike a fence or a table artifact, it wraps."""
    said = turns_of(sample.transcript, sample.response) or [Turn("response", sample.response)]
    expected = [Turn("reference", sample.answer)] if sample.answer and measure == "reward" else []
    html: str = page.template("response.html.jinja").render(
        turns=[Turn("prompt", sample.question), *said, *expected],
        measure=measure,
        figure=getattr(sample, measure),
        finish_reason=sample.finish_reason,
    )
    return html.replace("\n", "")
