"""Whatever befalls a store, finished work is never lost or redone. RATCHET_HISTORIES=FIRST:STOP plays other seeds."""

import gc
import logging
import os
from collections import Counter

import pytest

from ratchet.store.disk import LocalStore
from tests.store import world
from tests.store.history import AHEAD, FAULTS, RECIPES, History, Lab
from tests.support import stand_in
from tests.support.memory import MemoryStore


@pytest.fixture
def play(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.ERROR, "ratchet")
    lab = Lab(stand_in.install(monkeypatch, tmp_path), tmp_path)

    def play(medium, usual_seeds, recipes=RECIPES):
        world.install(monkeypatch, medium)
        seen = Counter()
        for seed in range(*map(int, os.environ.get("RATCHET_HISTORIES", usual_seeds).split(":"))):
            try:
                seen += History(lab, seed, recipes).play() + Counter(histories=1)
            except Exception as error:
                error.add_note(f"To play it again: RATCHET_HISTORIES={seed}:{seed + 1}")
                raise
            if seen["histories"] % 250 == 0:
                print(dict(sorted(seen.items())), flush=True)
                gc.freeze()  # what is remembered grows, and is never garbage
        return seen

    return play


def test_every_history_ends_as_the_unbroken_run_does(play):
    seen = play(MemoryStore, "0:20")
    faults = {f"{fault} {moment}" for moment, each in FAULTS.items() for fault in each}
    events = {"TakenOver", "Preempted", "pruned", "rejected", "ended at depth 1", "worker killed"}
    assert seen["histories"] < 20 or seen.keys() >= {*faults, *events, "entry harmed", "table harmed", "repaired"}


@pytest.mark.slow
def test_so_does_every_history_that_samples_ahead(play):
    seen = play(MemoryStore, "0:30", AHEAD)
    assert seen["histories"] < 30 or seen.keys() >= {"Preempted", "TakenOver", "rejected", "worker killed", "repaired"}


@pytest.mark.slow
def test_so_does_every_history_on_a_disk(play):
    assert play(LocalStore, "20:30")["opened"]
