from collections import Counter
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ratchet import InputError
from ratchet.blend.mix import Mix, draw
from ratchet.blend.pool import Pool, identities
from ratchet.recipe.sources import Source
from tests.support.data import write_rows


def pool(name, prompts, system=None, held_out=(), **source):
    prompts = [f"{name} {number}" for number in range(prompts)] if isinstance(prompts, int) else prompts
    path = write_rows(Path(f"{name}.jsonl").absolute(), [{"prompt": prompt} for prompt in prompts])
    return Pool(Source(path=str(path), name=name, **source), system, held_out)


def ids(mix, count):
    return [prompt.prompt_id for prompt in islice(mix, count)]


def test_epochs_wrap_and_are_reshuffled():
    mix = Mix([pool("a", 4)], seed=0)
    first, second = (list(draw(mix, iteration, range(11))) for iteration in (1, 2))
    assert [each.draw for each in first] == [each.draw for each in second] == list(range(11))
    taken = [each.prompt_id for each in first + second]
    epochs = [tuple(taken[start : start + 4]) for start in range(0, 20, 4)]
    assert all(sorted(epoch) == ["a:0", "a:1", "a:2", "a:3"] for epoch in epochs)
    assert len(set(epochs)) > 1


def test_a_prompt_repeated_on_purpose_stays_many_prompts():
    assert len(set(ids(Mix([pool("a", ["Same"] * 128)], seed=0), 128))) == 128


def test_weights_hold_in_every_stretch():
    mix = Mix([pool("a", 5, weight=0.3), pool("b", 500, weight=0.1)], seed=0)
    for _ in range(10):
        assert Counter(prompt.source for prompt in islice(mix, 8)) == {"a": 6, "b": 2}


def test_without_weights_an_epoch_gives_every_row_once():
    assert len(set(ids(Mix([pool("a", 7), pool("b", 30), pool("c", 1)], seed=0), 38))) == 38


def test_the_seed_and_the_cursor_are_the_whole_state():
    pools = [pool("a", 5, weight=2), pool("b", 9)]
    unbroken = ids(Mix(pools, seed=3), 40)
    for stop in range(40):
        mix = Mix(pools, seed=3)
        assert ids(mix, stop) + ids(Mix(pools, 3, mix.cursor), 40 - stop) == unbroken
    assert ids(Mix(pools, seed=4), 40) != unbroken


def test_a_training_prompt_that_is_held_out_is_left_out_and_counted():
    held_out = identities([pool("valid", [[{"role": "user", "content": "Two  words "}]], system="S")])
    training = pool("train", ["One", "Two words", "Three"], held_out=held_out)
    assert ([prompt.prompt_id for prompt in training.prompts], training.dropped["in_evaluation"]) == (
        ["train:0", "train:2"],
        1,
    )
    with pytest.raises(InputError, match="also an evaluation prompt"):
        pool("train", ["Two words"], held_out=held_out)


def test_the_system_message_goes_to_prompts_without_their_own():
    own = [{"role": "system", "content": "Own"}, {"role": "user", "content": "Q"}]
    plain, kept = pool("a", ["Q", own], system="Be brief").prompts
    assert plain.prompt == [{"role": "system", "content": "Be brief"}, own[1]]
    assert kept.prompt == own


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 4)), min_size=1, max_size=4))
def test_a_growing_source_gives_no_row_twice_in_a_pass_and_the_same_order_when_resumed(stretches):
    pool = SimpleNamespace(source=SimpleNamespace(name="s", weight=None), prompts=range(99))
    growth, size, given_so_far, left = [], 0, 0, set()
    for taken, added in stretches:
        growth.append((given_so_far, added))
        left |= set(range(size, size := size + added))
        whole = list(islice(Mix([pool], 0, {"s": given_so_far}, {"s": growth}), taken))
        for row in whole:
            assert [row] == list(islice(Mix([pool], 0, {"s": given_so_far}, {"s": growth}), 1))
            left = left or set(range(size))
            left.remove(row)
            given_so_far += 1
