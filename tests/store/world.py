"""Processes that share a store, run one request at a time, so that a test decides their order and their faults.

The store, driver, stages, plan, loop, worker pool and weight sync are the real ones.
Each process is a greenlet that pauses at every request, and so is each of its threads.
"""

import os
import pickle
import random
import uuid
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cache, partial, wraps
from types import SimpleNamespace

from greenlet import getcurrent, greenlet

from ratchet import progress
from ratchet.errors import Preempted, RatchetError, TransientError
from ratchet.flows import loop
from ratchet.history import damage, gate, reruns
from ratchet.loop import driver, opening, replay, rollouts, writer
from ratchet.loop.preemption import Notice
from ratchet.store import heartbeat, location, objects, packs, tables
from tests.store import threads
from tests.store.auditor import Auditor
from tests.store.threads import Thread
from tests.support import stand_in

_READ_BY_INPUTS = {"model": True, "data": True, "generate": {"by"}, "score": True, "evaluate": True}


class Killed(BaseException):
    pass


class Process(greenlet):
    def __init__(self, world, label, function):
        super().__init__()
        self.world, self.label, self._function = world, label, function
        self.at = ("start", "", b"")
        """Where it is paused: `before` or `after` a change or at a `read`, the path, and what is written."""
        self.writer = self.error = None
        self.workers, self.threads = [], []
        self.notice = Notice(seconds=3600)
        self.is_killed = self.is_silent = False

    def run(self, fault):
        try:
            self._function()
        except (RatchetError, Killed, Preempted) as error:
            self.error = error

    def pause(self, *at):
        """Returns the fault to suffer here, if it is not one that is raised. Its threads may get their turn first."""
        while self.threads and self.world.chance.random() < 0.5:
            threads.run_one(self)
        return self.request(*at)

    def request(self, *at):
        if self.is_killed:
            raise Killed
        self.at = at
        fault = self.parent.switch()
        self.is_killed = fault == "kill"
        if self.is_killed:
            raise Killed
        if fault == "error":
            raise TransientError("The store did not answer.")
        return fault


class World:
    def __init__(self, root, seed=0):
        self.root = str(root)
        self.store = location.open_store(root)
        self.auditor = Auditor(lambda path: self.content(path) is not None)
        self.processes = []
        self.chance = random.Random(seed)
        self.in_flight = []
        """Requests that were given up on, or sent twice, and have yet to arrive."""

    def start(self, label, function):
        self.processes.append(Process(self, label, function))
        return self.processes[-1]

    def content(self, path):
        [content] = self.store._read([self.store.locate(path)])
        return content if isinstance(content, bytes) else None

    def deliver(self, index):
        with suppress(FileExistsError, FileNotFoundError):
            self.in_flight.pop(index)()

    def clear(self):
        for name in self.store.names():
            self.store.remove(list(self.store.sizes(name)))


class Pausing:
    """A store at whose every request a `Process` pauses. For others it is as ever."""

    is_remote = True

    def read(self, keys):
        return self._after_a_pause().read(keys)

    def sizes(self, prefix, after=""):
        return self._after_a_pause().sizes(prefix, after)

    def names(self, prefix=""):
        return self._after_a_pause().names(prefix)

    def _after_a_pause(self):
        if isinstance(process := getcurrent(), Process | Thread):
            process.pause("read", self.url, b"")
        return super()

    def _write(self, key, content, exclusive):
        self._change(key, content, partial(super()._write, key, content, exclusive))

    def _remove(self, key):
        self._change(key, None, partial(super()._remove, key))

    def _change(self, key, content, make):
        if not isinstance(process := getcurrent(), Process | Thread):
            return make()
        world = process.world
        path = self.locate(key).removeprefix(f"{world.root}/")

        def request():
            before = world.content(path)
            make()
            world.auditor.changed(path, before, content)

        fault = process.pause("before", path, content or b"")
        if fault in ("late", "duplicate"):
            world.in_flight.append(request)
        if fault == "late":
            raise TransientError("The request timed out.")
        if fault == "retry":
            request()
        request()
        return process.pause("after", path, content or b"")


def install(monkeypatch, medium):
    """From now on a folder is a store of the class `medium`, made to pause."""
    monkeypatch.setattr(location, "LocalStore", type("PausingStore", (Pausing, medium), {}))
    monkeypatch.setattr(uuid, "uuid4", partial(_seeded_id, uuid.uuid4))
    monkeypatch.setattr(objects, "with_retries", _waited_for)
    monkeypatch.setattr(gate, "FIRST_WAVE", 1)
    monkeypatch.setattr(packs, "MOST_IN_A_PACK", 30)
    monkeypatch.setattr(packs, "ENTRIES_BETWEEN_PACKINGS", 12)
    monkeypatch.setattr(heartbeat, "beating", lambda *_: nullcontext())
    monkeypatch.setattr(heartbeat, "is_alive", _seems_alive)
    monkeypatch.setattr(driver, "start_workers", _start_workers)
    monkeypatch.setattr(rollouts, "ThreadPoolExecutor", threads.Executor)
    monkeypatch.setattr(rollouts, "wait", threads.wait)
    monkeypatch.setattr(writer, "threading", SimpleNamespace(Lock=threads.Lock))
    monkeypatch.setattr(writer, "_Fold", threads.Fold)
    for name in ("blend", "generate", "score", "select", "share_weights", "train", "evaluate"):
        monkeypatch.setattr(loop, name, _retried(getattr(driver.Driver, name)))
    monkeypatch.setattr(loop, "test", _retried(partial(driver.Driver.evaluate, split="test")))
    _save_time(monkeypatch)


def _save_time(monkeypatch):
    """Histories make the same tables and read the same data over and over, which would be most of their cost."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(progress, "track", lambda *_: nullcontext())
    monkeypatch.setattr(damage, "ThreadPoolExecutor", lambda _: nullcontext(SimpleNamespace(map=map)))
    monkeypatch.setattr(opening, "version", cache(opening.version))
    monkeypatch.setattr(replay, "from_parquet", cache(replay.from_parquet))
    for module, name in [(tables, "encode"), (tables, "encode_drops"), (replay, "to_parquet")]:
        _remember(monkeypatch, module, name, lambda *arguments: pickle.dumps(arguments))
    _remember(monkeypatch, tables, "decode", lambda content, images: content)
    _remember(monkeypatch, driver, "Inputs", lambda recipe, past: recipe.model_dump_json(include=_READ_BY_INPUTS))
    _remember(monkeypatch, driver.Inputs.__wrapped__, "fingerprints", id)
    _remember(monkeypatch, opening, "_changes", lambda *both: pickle.dumps([each.recipe for each in both]))
    _remember(monkeypatch, reruns, "stored_recipe", lambda *arguments: pickle.dumps(arguments))


def _remember(monkeypatch, owner, name, key_of):
    function, results = getattr(owner, name), {}

    @wraps(function, updated=())
    def remembered(*arguments, **keywords):
        if (key := key_of(*arguments)) not in results:
            results[key] = function(*arguments, **keywords)
        return results[key]

    monkeypatch.setattr(owner, name, remembered)


def _waited_for(request):
    """Half of all outages end before the store's patience does."""
    try:
        return request()
    except TransientError:
        if getcurrent().world.chance.random() < 0.5:
            raise
    return _waited_for(request)


def _seeded_id(otherwise):
    """Ids are in keys, whose order is that of deletions."""
    process = getcurrent()
    is_ours = isinstance(process, Process | Thread)
    return uuid.UUID(int=process.world.chance.getrandbits(128)) if is_ours else otherwise()


def _seems_alive(folder, opened):
    return any(
        each.writer == opened.writer.id and not (each.dead or each.is_silent) for each in getcurrent().world.processes
    )


@contextmanager
def _start_workers(recipe, models, roles, handover):
    process = getcurrent()
    process.writer = handover.name
    order = [draw for wave in gate.Gate(recipe.evaluate, ["valid"] * 3, recipe.seed).waves for draw in wave]

    def on_work(step, record):
        """The auditor knows held-out work by its place in the gate's order, as the journal does."""
        record = replace(record, draw=order.index(record.draw)) if record and record.source == "valid" else record
        process.world.auditor.worked(recipe.name, process.writer, step, record)

    is_apart = process.world.chance.random() < 0.7
    workers = stand_in.workers(recipe, models, roles, on_work, is_apart, own_gpus=is_apart and recipe.generate.lag)
    process.workers = workers.weights.launcher.started
    yield workers


def _retried(stage):
    """As Prefect retries a task, without the waits."""

    def task(writer, *arguments):
        for attempt in range(3):
            with suppress(TransientError) if attempt < 2 else nullcontext():
                if attempt:
                    writer.run.catch_up()
                stage(writer, *arguments)
                return

    return task
