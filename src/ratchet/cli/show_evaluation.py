"""What `ratchet evaluate` has measured, for people to read."""

from ratchet.cli import show
from ratchet.records import Row
from ratchet.report.text import counted
from ratchet.report.words import with_interval


def evaluation(figures: Row) -> None:
    if "comparison" not in figures:
        show.evaluation(figures)
        return
    for each in (figures, figures["against"]):
        show.line(f"{each['model']}:")
        show.evaluation(each)
    found = figures["comparison"]
    gain = with_interval({"mean": found["gain"], "interval": found["interval"]})
    pair = f"{figures['model']} over {figures['against']['model']}"
    show.line(f"The gain of {pair} is {gain} on {counted(found['prompts'], 'prompt')}.")
    show.line(f"{figures['model']} is {_verdict(found)}")
    if found["clip"]:
        show.line(f"The rewards have no known bounds, so the test clips each prompt's difference at {found['clip']:g}.")


def _verdict(found: Row) -> str:
    risk = f"at a risk of {found['risk']:g}."
    if found["more_unscored"]:
        return "shown worse, because it leaves more responses unscored."
    if found["verdict"] != "undecided":
        return f"{'proven better' if found['verdict'] == 'better' else 'shown worse'}, {risk}"
    if more := found["more_prompts"]:
        outlook = f"If the gain holds, about {counted(more, 'more prompt')} would settle it."
    else:
        outlook = "At this gain, no feasible number of prompts would settle it."
    return f"neither proven better nor shown worse, {risk} {outlook}"
