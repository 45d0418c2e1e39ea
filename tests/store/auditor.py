"""Watches every write and deletion that reaches a store, and holds each against the promises.

It reads entries as plain JSON, and shares no code with the product's own idea of what a run needs.
"""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field

BOOKKEEPING = ("opened", "closed", "pruned", "repaired")


@dataclass
class Ledger:
    """One run, as its committed entries have it."""

    writer: str = ""
    entries: int = 0
    has_worked: bool = False
    """Until then a rerun may still lose the race with a prune, and be refused."""
    work: set = field(default_factory=set)
    made: dict = field(default_factory=dict)
    """That work, by the number of its entry."""
    needs: dict = field(default_factory=dict)
    """By path within the store, what each file is part of."""
    best: int = 0
    head: int = 0
    finished: int = 0
    checkpoints: set = field(default_factory=set)
    pruned: set = field(default_factory=set)
    rewards: dict = field(default_factory=dict)

    @property
    def essential(self):
        return {self.best, self.head, self.finished + 1} & self.checkpoints

    def drop(self, parts):
        self.needs = {path: part for path, part in self.needs.items() if part not in parts}


class Auditor:
    def __init__(self, exists):
        self._exists = exists
        self.runs = defaultdict(Ledger)
        self.seen = Counter()
        self.journals = defaultdict(list)
        self.harmed = set()
        """The paths of the files that the history itself has damaged."""

    def lose_last_entry(self, name):
        """What it had committed may now be done again."""
        self.journals[name][-1] = {"kind": "broken"}
        run = self.runs[name] = Ledger()
        for entry in self.journals[name]:
            self._enter(name, run, entry)

    def changed(self, path, replaced, content):
        if content is None:
            return self._deleted(path)
        run, folder, *_ = path.split("/")
        if folder in ("journal", "iterations"):
            assert replaced in (None, content), f"{path} was changed"
        if folder == "journal" and replaced is None:
            self._committed(run, self.runs[run], json.loads(content))
        return None

    def _deleted(self, path):
        assert "/iterations/" in path, f"{path} was deleted"
        for name, run in self.runs.items():
            is_starting = not run.has_worked and not path.startswith(f"{name}/")
            if part := run.needs.get(path):
                assert is_starting, f"{path} was deleted, and {name} needs it"
                assert part[0] == "model", f"{path} was deleted, and {name} inherits it"

    def worked(self, run, writer, step, record):
        """A writer that has lost the run cannot know what is committed. Its owner must."""
        ledger = self.runs[run]
        if writer != ledger.writer:
            return
        if step == "train":
            assert ledger.finished + 1 not in ledger.checkpoints, f"{run} trained a checkpoint again"
            return
        table = {"valid": "eval_", "test": "test_"}.get(record.source, "") + step
        assert (table, record.iteration, record.draw, record.k) not in ledger.work, f"{run} made {table} again"

    def _committed(self, name, run, entry):
        assert entry["number"] == run.entries + 1
        self.seen[entry["kind"]] += 1
        assert entry["kind"] == "opened" or entry["writer_id"] in (run.writer, "prune", "repair"), (
            f"two writers have committed to {name}"
        )
        assert not (set(entry.get("pruned", ())) & run.essential and run.has_worked), f"{name} pruned what it needs"
        had_worked = run.has_worked
        self.journals[name].append(entry)
        self._enter(name, run, entry)
        if run.has_worked:
            new = [f"{name}/{file['key']}" for _, file in _files(entry)] if had_worked else run.needs
            assert all(self._exists(path) or path in self.harmed for path in new), (
                f"{name} names a file that is not there"
            )
        assert all(self._exists(f"{name}/{file['key']}") for file in entry.get("remade", {}).values())

    def _enter(self, name, run, entry):
        run.entries += 1
        if entry["kind"] in ("opened", "repaired"):
            run.writer = entry["writer_id"]
        for each in [*entry.get("inherited", ()), entry]:
            self._apply(name, run, each)
        run.pruned |= set(entry.get("pruned", ()))
        run.drop({("model", each) for each in entry.get("pruned", ())})
        run.has_worked |= entry["kind"] not in (*BOOKKEEPING, "broken")
        if entry["kind"] == "repaired":
            self._repair(name, run, entry)

    def _repair(self, name, run, entry):
        for key, file in entry["remade"].items():
            [old] = [path for path in run.needs if path.endswith(f"/{key}")]
            assert old in self.harmed, f"{old} was sound"
            run.needs[f"{name}/{file['key']}"] = run.needs.pop(old)
        for number in entry["set_aside"]:
            assert any(part[1] == number and path in self.harmed for path, part in run.needs.items())
            run.drop({(role, number) for role in ("file", "dropped_file")})
            run.work -= run.made[number]
        run.drop({("resume_state", number) for number in entry["released"]})

    def _apply(self, name, run, entry):
        kind, iteration = entry["kind"], entry.get("iteration")
        for role, file in _files(entry):
            part = (role, iteration if role == "model" else entry.get("entry", entry["number"]))
            run.needs[f"{file.get('run', name)}/{file['key']}"] = part
        if kind == "released":
            run.drop({("resume_state", entry["entry"])})
        work = _work(entry)
        assert not work & run.work, f"{name} committed {work} twice"
        run.work |= work
        run.made[entry.get("number")] = work
        if kind == "trained":
            run.checkpoints.add(iteration)
        if kind in ("updated", "skipped"):
            run.finished = iteration
        if kind == "evaluated" and entry["split"] == "eval":
            self._judge(run, entry)

    def _judge(self, run, entry):
        iteration, verdict = entry["iteration"], entry["verdict"]
        figures = entry["evaluation"]
        run.rewards[iteration] = figures["reward"] if figures.get("loss") is None else -figures["loss"]
        run.finished = max(run.finished, iteration)
        if not verdict:
            return
        self.seen["rejected"] += not verdict["accepted"]
        if entry["again"]:
            run.best = run.best if verdict["best"] else 0
            return
        run.head = iteration if verdict["accepted"] else run.head
        if verdict["best"]:
            assert run.rewards[iteration] > run.rewards[run.best], "best got worse"
            run.best = iteration


def _files(entry):
    for role in ("file", "dropped_file", "steps_file", "model", "resume_state"):
        found = entry.get(role) or []
        yield from ((role, file) for file in (found if isinstance(found, list) else [found]))


def _work(entry):
    """What may be committed only once."""
    kind, iteration = entry["kind"], entry.get("iteration")
    if kind == "shard":
        return {(entry["table"], iteration, draw, entry["first_k"]) for draw in range(entry["start"], entry["stop"])}
    if kind in ("trained", "updated", "skipped"):
        return {("train", iteration)}
    if kind in ("evaluated", "batched", "measured"):
        return {(kind, iteration, entry.get("split"), entry.get("again"), entry.get("start"))}
    return set()
