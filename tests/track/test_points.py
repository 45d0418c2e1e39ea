from unittest.mock import patch

import pytest

from ratchet.errors import TransientError
from ratchet.store.location import open_store
from ratchet.track.points import History
from tests.support.trackers import Entries


@pytest.fixture
def entries():
    return Entries(open_store("runs") / "demo")


def curve(entries, name):
    history = History(entries.folder)
    history.catch_up(entries)
    return [(point.x, point.values[name]) for point in history.points if name in point.values]


def test_steps_count_on_through_snapshots_and_rejections(entries):
    entries.train(1, steps=1, snapshot=True)
    assert curve(entries, "steps/loss") == [(1, 11)]
    entries.train(1, steps=3)
    entries.evaluate(1, accepted=False)
    entries.iterate(2)
    assert curve(entries, "steps/loss") == [(1, 11), (2, 12), (3, 13), (4, 21), (5, 22)]
    assert curve(entries, "gate/accepted") == [(1, 0), (2, 1)]
    assert curve(entries, "gate/head") == [(1, 0), (2, 2)]


def test_no_curve_goes_backwards_when_best_is_tested_before_the_starting_model(entries):
    entries.iterate(1)
    entries.evaluate(1, "test")
    entries.evaluate(0, "test")
    assert (curve(entries, "test/best/reward"), curve(entries, "test/baseline/reward")) == ([(1, 0.25)], [(0, 0)])


def first_steps(entries):
    return next(each.steps_file for each in entries if each.kind == "updated")


def test_following_a_journal_gives_the_points_of_reading_it_whole_even_if_the_store_fails(entries):
    entries.iterate(1)
    entries.iterate(2)
    followed, whole = History(entries.folder), History(entries.folder)
    whole.catch_up(entries)
    replies = [entries.folder.read_checked(first_steps(entries)), TransientError]
    with patch.object(entries.folder, "read_checked", side_effect=replies), pytest.raises(TransientError):
        followed.catch_up(entries)
    followed.catch_up(entries)
    assert followed.points == whole.points and len(whole.points) == 9


def test_lost_steps_keep_their_places_so_that_a_tracker_gets_the_later_points(entries):
    entries.iterate(1)
    entries.iterate(2)
    whole, damaged = History(entries.folder), History(entries.folder)
    whole.catch_up(entries)
    entries.folder.remove([first_steps(entries).key])
    damaged.catch_up(entries)
    assert len(damaged.points) == len(whole.points) and damaged.points[-4:] == whole.points[-4:]
