"""What `ratchet repair` has done, or would do, for people to read."""

import shlex

from ratchet.history.rerun_advice import store_option
from ratchet.repair.command import Repair
from ratchet.report.text import counted, one_line, spans


def show(result: Repair, store: str, dry_run: bool) -> None:
    def say(done: str, planned: str, rest: str) -> None:
        print(one_line(f"{planned if dry_run else done} {rest}"))

    def short(location: str) -> str:
        return location.removeprefix(f"{store}/")

    if result.broken:
        entries = f"{'entries' if result.broken[1:] else 'entry'} {spans(result.broken)}"
        say("Set aside", "Would set aside", f"the journal's last {entries}. The next resume does that work again.")
    for location in result.restored:
        say("Restored", "Would restore", f"{short(location)}.")
    for location, how in result.remade.items():
        differs = " Its bytes differ from the lost file's." * (location in result.differing)
        say("Made", "Would make", f"{short(location)} again, {how}.{differs}")
    for location in result.redone:
        say("Set aside", "Would set aside", f"{short(location)}. The next resume does its work again.")
    for location in result.unneeded:
        say("Gave up", "Would give up", f"{short(location)}, which the run no longer needs.")
    for location, why in result.lost.items():
        need = " The run needs it to go on." * (location in result.needed)
        print(one_line(f"{short(location)} is lost. {why}{need}"))
    for name in result.reruns:
        print(
            f"The rerun {name} inherits damaged files: {shlex.join(['ratchet', 'repair', name, *store_option(store)])}"
        )
    if result.model:
        print(one_line(f"The best checkpoint that is still whole is the Hugging Face folder {result.model}"))
    print(_conclusion(result, dry_run))


def _conclusion(result: Repair, dry_run: bool) -> str:
    if result.needed:
        instead = f"this rerun gives up least:\n  {result.rerun}" if result.rerun else "start a new run."
        files = counted(len(result.needed), "file")
        return f"Run {result.run} cannot go on. Restore {files} from a copy, or else {instead}"
    is_changed = result.broken or result.restored or result.remade or result.redone or result.unneeded
    unchanged = " Nothing was changed." if dry_run and is_changed else ""
    if result.lost:
        return (
            f"Run {result.run} does not need {counted(len(result.lost), 'lost file')}, and can go on without. "
            f"The report has gaps, and a command that reads such a file stops, until you restore it.{unchanged}"
        )
    if not is_changed:
        return f"Run {result.run} has nothing to repair."
    return f"Run {result.run} {'could then go on' if dry_run else 'is repaired, and can go on'}.{unchanged}"
