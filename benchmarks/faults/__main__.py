"""From the repository's root, on Linux: python -m benchmarks.faults FOLDER

Each run's result is kept in FOLDER, so the same command goes on after an interruption.
"""

import argparse
import json
import time
from collections import Counter
from contextlib import ExitStack
from fnmatch import fnmatch
from pathlib import Path

from benchmarks.faults.scenarios import SCENARIOS, Scenario
from benchmarks.faults.site import Site
from benchmarks.faults.subject import Subject
from benchmarks.faults.trial import Result, Trial
from ratchet.progress import tally
from ratchet.workers.lifetime import scratch_folder


def result(site: Site, scenario: Scenario, unbroken: Result | None, seed: int) -> Result:
    path = site.folder / f"{scenario.name}.json"
    if not path.exists():
        started = time.monotonic()
        with scratch_folder() as scratch:
            found = Trial(Subject(site, scenario, scratch), unbroken, seed).run()
        draft = path.with_suffix(".part")
        draft.write_text(json.dumps(found | {"seconds": round(time.monotonic() - started)}))
        draft.replace(path)
    return json.loads(path.read_text())


def describe(name: str, found: Result) -> str:
    pause = max((fault["pause"] for fault in found["faults"]), default=0)
    return (
        f"{name:20} {'FAILED' if found['problems'] else 'ok':6} {len(found['faults']):2} faults, "
        f"{len(found['errors'])} errors, {len(found['pieces'])} pieces; at most "
        f"{max(found['scored_again'], default=0)} answers scored again, "
        f"{found['most_updates_replayed']} updates replayed, longest pause {pause:.0f} s [{found['seconds']} s]"
    ) + "".join(f"\n    {problem}" for problem in found["problems"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", default=["*"], help="Names of scenarios, or patterns such as 'kills-*'.")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    chosen = {each.name: each for name in options.only for each in SCENARIOS if fnmatch(each.name, name)}
    results = []
    with ExitStack() as stack:
        site = Site(options.folder.resolve(), stack)
        for scenario in chosen.values():
            unbroken = result(site, Scenario(f"unbroken-{scenario.recipe}", scenario.recipe), None, options.seed)
            results.append(unbroken if unbroken["problems"] else result(site, scenario, unbroken, options.seed))
            print(describe(scenario.name, results[-1]), flush=True)
    faults = [fault for each in results for fault in each["faults"]]
    kills = [fault for fault in faults if fault["fault"].startswith("kill")]
    print(f"Faults: {tally(Counter(fault['fault'] for fault in faults))}")
    print(f"The {len(kills)} kills fell into: {tally(Counter(fault['stage'] for fault in kills))}")
    raise SystemExit(any(each["problems"] for each in results))


if __name__ == "__main__":
    main()
