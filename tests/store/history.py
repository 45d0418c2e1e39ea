"""One random history of a store: runs, reruns, prunes and repairs that overlap, crash and take over from each other."""

import random
from dataclasses import dataclass
from functools import cache, partial

from greenlet import getcurrent

from ratchet.errors import DamagedError, InputError, Preempted, TransientError
from ratchet.flows.loop import loop
from ratchet.flows.preemption import saved_on_notice
from ratchet.history.pruning import prune
from ratchet.history.reruns import plan_rerun
from ratchet.history.state import State
from ratchet.loop.driver import Busy, Stalled, drive
from ratchet.recipe import load_recipe
from ratchet.repair.command import repair
from ratchet.report.verify import verify
from ratchet.store.journal import Journal, TakenOver, entry_key
from tests.store.world import Killed, World
from tests.support.stand_in import FROM_DATA

SMALL = ["iterations=3", "data.prompts_per_iteration=2", "generate={n: 3, shard_size: 16}", "train.batch_size=2"]
GRPO = "train={loss: grpo, grpo: {kl_weight: 0.01}, batch_size: 3, snapshot_minutes: 0}"
RECIPES = [
    ("generate.shard_size=3", "evaluate.gate=improve", "train.batch_size=1", "train.snapshot_minutes=0"),
    ("evaluate.gate='off'", "iterations=4", "evaluate.test=[{path: test.jsonl}]"),
    ("select={method: pairs, accumulate: true}", "train={loss: dpo, reference: previous}", "evaluate.patience=2"),
    ("train.restart=true", "checkpoint_every=2", "evaluate.gate=improve"),
    (
        "select={method: groups, refill: {groups: 1}}",
        GRPO,
        "iterations=4",
        "checkpoint_every=2",
        "evaluate.gate=improve",
    ),
    ("select={method: groups}", GRPO, "iterations=5", "checkpoint_every=3", "stall_after=2"),
    ("evaluate.gate=proven", "evaluate.n=2", "evaluate.patience=3", "generate.shard_size=2", "iterations=4"),
    ("evaluate.gate=proven", "evaluate.guards=[{source: valid, max_drop: 0.1}]", "checkpoint_every=2", "iterations=4"),
    ("generate={n: 2, shard_size: 1, adaptive: {step: 1}}", "iterations=2"),
    (*FROM_DATA, "train.epochs=2", "checkpoint_every=2", "train.snapshot_minutes=0", "evaluate.test=[test.jsonl]"),
]
AHEAD = [
    ("generate.ahead=1", "generate.shard_size=3", "evaluate.gate=improve", "iterations=4"),
    ("generate.ahead=1", "select={method: groups}", GRPO, "iterations=6", "checkpoint_every=3", "stall_after=2"),
    ("generate.ahead=2", "iterations=7", "checkpoint_every=2", "evaluate.gate=improve", "evaluate.patience=2"),
    ("generate.ahead=1", *RECIPES[4], "iterations=6"),
    ("generate={ahead: 2, n: 2, shard_size: 1, adaptive: {step: 1}}", "iterations=4", "checkpoint_every=4"),
    ("generate.ahead=1", *RECIPES[3], "select.accumulate=true", "iterations=5"),
]
CHANGES = ["train.learning_rate=0.5", "evaluate.max_new_tokens=5"]
FAULTS = {
    "before": ["kill", "error", "late", "retry", "duplicate"],
    "after": ["kill", "error"],
    "read": ["kill", "error"],
}


@dataclass(frozen=True)
class Job:
    """What decides a run's result. `keep` must not."""

    overrides: tuple[str, ...]
    parent: "Job | None" = None
    start: str = ""


class Lab:
    """A folder with a recipe and its data, and the results of unbroken runs."""

    def __init__(self, recipe, folder):
        self.folder = folder
        self.recipe = cache(lambda overrides: load_recipe(recipe, [*SMALL, *overrides]))
        self.unbroken = cache(self._unbroken)

    def write(self, world, name, job, parent, keep=None):
        """What the flows `post_train`, `rerun` and `advance` do."""
        overrides = (*job.overrides, f"keep_checkpoints={'null' if keep is None else keep}")
        rerun = plan_rerun(parent, job.start, name, world.root, overrides) if job.parent else None
        recipe, branch = rerun or (self.recipe(overrides), None)
        with drive(recipe, name, world.root, branch) as driver, saved_on_notice(driver, getcurrent().notice):
            loop(driver)

    def _unbroken(self, job):
        world, line = World(self.folder / "unbroken"), [job]
        while line[0].parent:
            line.insert(0, line[0].parent)
        for index, each in enumerate(line):
            finish(world.start("unbroken", partial(self.write, world, f"run{index}", each, f"run{index - 1}")))
        found = result(world, f"run{index}")
        world.clear()
        return found


def finish(process):
    while not process.dead:
        process.switch(None)
    return process.error


def result(world, name):
    state = State().apply(Journal(world.store / name).entries)
    # A run that ends early need not finish what it has sampled ahead.
    shards = [each for each in state.counting if each.kind == "shard" and each.iteration <= state.finished]
    return {
        "tables": sorted((each.iteration, each.table, each.start, each.file.sha256) for each in shards),
        "weights": {iteration: (each.weights, each.steps) for iteration, each in state.trained.items()},
        "figures": {key: (each.evaluation, each.verdict) for key, each in state.evaluated.items()},
        "ending": (state.closed.state, state.best, state.head),
    }


class History:
    def __init__(self, lab, seed, recipes=RECIPES):
        self._lab, self._chance = lab, random.Random(seed)
        self._world = World(lab.folder / "history", seed)
        self._store, self._runs = self._world.store, self._world.auditor.runs
        self._jobs = {"run0": (Job((*self._chance.choice(recipes), f"seed={self._chance.randrange(2)}")), None)}
        self._seen = self._world.auditor.seen
        self._is_harmed = False

    def play(self):
        """Returns counts of what happened."""
        moves = {self._step: 10, self._fault: 4, self._write: 3, self._prune: 2, self._rerun: 1.5, self._race: 0.5}
        moves |= {self._silence: 1, self._deliver: 1, self._preempt: 1, self._harm: 0.6, self._repair: 0.5}
        moves[self._kill_worker] = 2
        self._write()
        for move in self._chance.choices(list(moves), list(moves.values()), k=self._chance.randrange(10, 50)):
            move()
        while self._alive or self._world.in_flight:
            self._chance.choice([self._step, self._step, self._deliver])()
        self._check_errors()
        self._check_the_end()
        self._world.clear()
        return self._seen

    @property
    def _alive(self):
        return [each for each in self._world.processes if not each.dead]

    def _step(self):
        if self._alive:
            process = self._chance.choice(self._alive)
            self._advance(process, self._chance.choice([1, 2, 3, 5, 8, 13, 30, 60, 120]))

    def _advance(self, process, requests, until=None):
        """Stops short of opening or pruning a run half of the time, since that is where the races are."""
        for _ in range(requests):
            if process.dead:
                return
            process.switch(None)
            moment, _, content = process.at
            commits = moment == "before" and any(kind in content for kind in (b'"kind": "opened"', b'"kind": "pruned"'))
            if commits and (until or self._chance.random() < 0.5):
                return

    def _fault(self):
        if not self._alive:
            self._write()
            return
        process = self._chance.choice(self._alive)
        self._advance(process, self._chance.randrange(1, 20))
        if not process.dead:
            fault = self._chance.choice(FAULTS[process.at[0]])
            self._seen[f"{fault} {process.at[0]}"] += 1
            process.switch(fault)
            if fault == "late" and self._chance.random() < 0.7:  # it arrives while the stage is being tried again
                self._advance(process, self._chance.randrange(4))
                self._world.deliver(-1)

    def _write(self, name=None):
        name = name or self._chance.choice(list(self._jobs))
        keep = self._chance.choice([None, None, 0, 1])
        return self._world.start(name, partial(self._lab.write, self._world, name, *self._jobs[name], keep))

    def _prune(self, name=None):
        name = name or self._chance.choice(list(self._jobs))
        if not self._runs[name].entries:
            return None
        keep = self._chance.choice([None, 0, 0, 1])
        return self._world.start("prune", partial(prune, self._store, name, keep, dry_run=False))

    def _rerun(self):
        """From a finished iteration, or the start of the next, so that the parent's pace cannot shape the result."""
        parent = self._chance.choice(list(self._jobs))
        job, run = self._jobs[parent][0], self._runs[parent]
        starts = [f"{each}:{self._chance.choice(['blend', 'score', 'train', 'evaluate'])}" for each in run.checkpoints]
        starts += [f"{each + 1}:blend" for each in run.checkpoints]
        starts = [each for each in starts if int(each[0]) <= run.finished + each.endswith("blend")]
        if len(self._jobs) == 3 or not starts or (job.parent and not run.has_worked):
            return None
        start, name = self._chance.choice(sorted(starts)), f"run{len(self._jobs)}"
        change = self._chance.choice(CHANGES[start.endswith("evaluate") :])
        self._jobs[name] = Job((change,), job, start), parent
        return self._write(name)

    def _race(self):
        """A rerun and a prune of its parent, each about to commit."""
        if rerun := self._rerun():
            both = [rerun, self._prune(self._jobs[rerun.label][1])]
            for process in both:
                self._advance(process, 1000, until=True)
            for _ in range(6):
                self._advance(self._chance.choice(both), self._chance.randrange(1, 20))

    def _silence(self):
        """A writer's heartbeat stops, though it lives. Others soon notice."""
        if writers := [each for each in self._alive if each.writer == self._runs[each.label].writer]:
            writer = self._chance.choice(writers)
            writer.is_silent = True
            self._advance(self._chance.choice([self._write, self._prune])(writer.label), 30)

    def _preempt(self):
        if writers := [each for each in self._alive if each.writer]:
            self._chance.choice(writers).notice.is_given = True

    def _kill_worker(self):
        if workers := [worker for each in self._alive for worker in each.workers if worker.alive]:
            self._chance.choice(workers).is_doomed = True
            self._seen["worker killed"] += 1

    def _harm(self):
        """Between two attempts, the last entry breaks, or a table does. Others may meet that before a repair does."""
        name, auditor = self._chance.choice(list(self._jobs)), self._world.auditor
        for process in self._alive:
            while not process.dead:
                process.switch("kill")
        while self._world.in_flight:
            self._deliver()
        if not (entries := auditor.journals[name]):
            return
        # One table of an iteration, so that it can be made again from the others.
        spared = {path.split("/")[2] for path in auditor.harmed}
        tables = [path for path, (role, _) in self._runs[name].needs.items() if role == "file"]
        tables = [path for path in tables if path.split("/")[2] not in spared and "/train/" not in path]
        if tables and self._chance.random() < 0.6:
            auditor.harmed.add(path := self._chance.choice(tables))
            self._store.remove([path]) if self._chance.random() < 0.5 else self._store.write(path, b"")
            self._seen["table harmed"] += 1
        elif entries[-1]["kind"] != "repaired":
            self._store.write(f"{name}/{entry_key(len(entries))}", b"")
            auditor.lose_last_entry(name)
            self._seen["entry harmed"] += 1
        self._is_harmed = True
        if self._chance.random() < 0.8:
            self._advance(self._repair(name), self._chance.choice([3, 10, 1000, 1000]))

    def _repair(self, name=None):
        name = name or self._chance.choice(list(self._jobs))
        return self._world.start("repair", partial(_repair_fully, self._store, name))

    def _deliver(self):
        if self._world.in_flight:
            self._world.deliver(self._chance.randrange(len(self._world.in_flight)))

    def _check_errors(self):
        for process in self._world.processes:
            error, rivals = process.error, [each for each in self._world.processes if each.label == process.label]
            self._seen[type(error).__name__] += 1
            if isinstance(error, TakenOver):
                assert process.is_silent or len(rivals) > 1 or self._is_harmed, "a prune stopped a live writer"
            elif isinstance(error, DamagedError) or "has finished" in str(error):
                assert self._is_harmed, repr(error)
            elif not isinstance(error, Killed | Preempted | TransientError | Busy | Stalled | None):
                assert _is_refused_rerun(error), repr(error)

    def _check_the_end(self):
        world, ended = self._world, []
        for name in [name for name in self._jobs if self._runs[name].entries and self._is_harmed]:
            assert not (error := finish(self._repair(name))), repr(error)
        for name, (job, _) in self._jobs.items():
            error = finish(self._write(name))
            if _is_refused_rerun(error):
                assert not self._runs[name].has_worked, error
                self._seen["rerun refused after its first entry" if self._runs[name].entries else "rerun refused"] += 1
                continue
            assert isinstance(error, Stalled | None), repr(error)
            assert result(world, name) == self._lab.unbroken(job), f"{name} ends otherwise than unbroken"
            self._seen[f"ended at depth {_depth(job)}"] += 1
            ended.append(name)
        written = [
            name for name in self._jobs if any(each["kind"] == "opened" for each in world.auditor.journals[name])
        ]
        for name in reversed(written):
            assert not finish(world.start("prune", partial(prune, self._store, name, 0, dry_run=False)))
        for name in written:
            assert not verify(self._store, name).faults
        for name in ended:
            run = self._runs[name]
            assert not run.essential & run.pruned
        stored = {f"{name}/{key}" for name in written for key in (self._store / name).sizes("iterations")}
        needed = {path for run in self._runs.values() for path in run.needs if world.content(path) is not None}
        assert stored == needed, "pruning left files that nothing needs"


def _repair_fully(store, name):
    result = repair(store, name, dry_run=False)
    assert not (result.lost or result.differing), result


def _is_refused_rerun(error):
    reasons = ("has been pruned", "The recipe ends before", "Rerun 'run", "that have no checkpoint", "There is no run")
    return isinstance(error, InputError) and any(reason in str(error) for reason in reasons)


def _depth(job):
    return 1 + _depth(job.parent) if job.parent else 0
