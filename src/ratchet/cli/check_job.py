"""`ratchet check` on a recipe with phases."""

import json
from collections.abc import Iterator
from dataclasses import asdict

import yaml

from ratchet.cli import show_check, show_rehearsal
from ratchet.cli.blocks import with_endpoint
from ratchet.cli.show import line
from ratchet.estimate.total import Estimate, of_job
from ratchet.files.write import Output
from ratchet.loop.job import Checked, JobDriver
from ratchet.preflight.fit import with_user_code
from ratchet.preflight.overlap import overlap_rows
from ratchet.preflight.sizes import Sized, size_up
from ratchet.records import Row


def check_job(job: JobDriver, output: Output | None, as_json: bool = False, tries: int | None = None) -> None:
    first = with_endpoint(with_user_code(job.phases[0].recipe)) if tries else job.phases[0].recipe
    phases, estimates, pairs = list[Row](), list[Estimate](), list[Row]()
    for checked in job.check():
        phase, stored = checked.phase, sum(each.store_bytes for each in estimates)
        sized = size_up(checked.recipe, checked.facts, job.store.url, stored)
        estimates += [sized.estimate] if sized.estimate else []
        phases.append({"name": phase.name, "run": phase.run} | show_check.as_json(checked.findings, sized))
        if output and checked.findings:
            pairs += [{"phase": phase.name} | row for row in overlap_rows(checked.findings.overlap)]
        if not as_json:
            _show_phase(checked, sized)
    total = of_job(estimates) if len(estimates) == len(phases) else None
    may_fail, written = [each["name"] for each in phases if each["may_fail"]], output.write(pairs) if output else 0
    if as_json:
        warnings = [f"In the phase '{each['name']}': {text}" for each in phases for text in each["warnings"]]
        warnings += job.notices
        whole = {"may_fail": bool(may_fail), "warnings": warnings, "estimate": total and asdict(total)}
        print(json.dumps(show_rehearsal.added_to(whole | {"phases": phases}, first, tries, job.store.url), indent=2))
        return
    if total:
        line(show_check.needs(total, "the whole job"))
    if output:
        line(f"Pairs of overlapping prompts written to {output.path}: {written:,}")
    for notice in job.notices:
        line(f"Warning: {notice}")
    if tries:
        line(f"Only the phase '{job.phases[0].name}' is tried, since the others build on what it makes.")
    threat = show_rehearsal.show(first, tries, job.store.url)
    show_check.conclusion(f"the last warning of the phase '{may_fail[0]}'" if may_fail else threat)


def _show_phase(checked: Checked, sized: Sized) -> None:
    phase = checked.phase
    line(f"Phase '{phase.name}', the run {phase.run}:\n")
    settings = phase.recipe.model_dump(mode="json", exclude_defaults=True, exclude={"name"})
    line("".join(_indented(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, default_flow_style=None))))
    for key, why in phase.dropped.items():
        line(f"It does not inherit {key}, which is of no use {why}.")
    if checked.inputs and checked.findings:
        show_check.findings(phase.recipe, checked.inputs, checked.findings, sized)
    else:
        line("An earlier phase has yet to make its data, so only its settings and models can be checked now.")
        show_check.estimate(sized)
    line()


def _indented(text: str) -> Iterator[str]:
    return (f"  {each}" for each in text.splitlines(keepends=True))
