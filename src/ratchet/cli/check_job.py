"""`ratchet check` on a recipe with phases."""

from collections.abc import Iterator

import yaml

from ratchet.cli import show_check
from ratchet.cli.show import line
from ratchet.files.write import Output
from ratchet.loop.job import JobDriver
from ratchet.preflight.overlap import overlap_rows
from ratchet.records import Row


def check_job(job: JobDriver, output: Output | None) -> None:
    may_fail, pairs = [], list[Row]()
    for checked in job.check():
        phase = checked.phase
        line(f"Phase '{phase.name}', the run {phase.run}:\n")
        settings = phase.recipe.model_dump(mode="json", exclude_defaults=True, exclude={"name"})
        line("".join(_indented(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, default_flow_style=None))))
        for key, why in phase.dropped.items():
            line(f"It does not inherit {key}, which is of no use {why}.")
        if checked.inputs and checked.findings:
            show_check.findings(phase.recipe, checked.inputs, checked.findings)
            may_fail += [phase.name] * checked.findings.may_fail
            pairs += [{"phase": phase.name} | row for row in overlap_rows(checked.findings.overlap)] if output else []
        else:
            line("An earlier phase has yet to make its data, so only its settings and models can be checked now.")
        line()
    if output:
        line(f"Pairs of overlapping prompts written to {output.path}: {output.write(pairs):,}")
    for notice in job.notices:
        line(f"Warning: {notice}")
    show_check.conclusion(f"the last warning of the phase '{may_fail[0]}'" if may_fail else None)


def _indented(text: str) -> Iterator[str]:
    return (f"  {each}" for each in text.splitlines(keepends=True))
