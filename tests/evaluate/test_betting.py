from itertools import product

import numpy as np
import pytest

from ratchet.evaluate import betting
from ratchet.history.gate import risk_of


@pytest.mark.parametrize(("win", "loss"), [(1, -1), (0.25, -1), (1, -0.1)])
def test_whenever_one_stops_a_mean_of_zero_is_shown_within_the_risk(win, loss):
    """Exactly, over every sequence of eleven gains, stopping at the first success."""
    chance, risk, shown = -loss / (win - loss), 0.3, 0.0
    ends_well = {
        (wins, count): betting.is_shown(np.array([win] * wins + [loss] * (count - wins), float), 100, risk)
        for count in range(1, 12)
        for wins in range(count + 1)
    }
    for path in product([1, 0], repeat=11):
        if any(ends_well[sum(path[:count]), count] for count in range(1, 12)):
            shown += chance ** sum(path) * (1 - chance) ** (11 - sum(path))
    assert 0 < shown <= risk


def test_the_shares_of_the_risk_never_add_up_to_more():
    assert 0.0499 < sum(risk_of(number, 0.05) for number in range(1, 10**4)) < 0.05


def gains(size, gain):
    wins, losses = round(size * (0.2 + gain) / 2), round(size * (0.2 - gain) / 2)
    return np.array([1.0] * wins + [-1.0] * losses + [0.0] * (size - wins - losses))


def test_the_prompts_that_are_said_to_be_needed_are_about_enough():
    more = betting.more_prompts_needed(gains(500, 0.04), 0.025)
    fewer, enough = int(500 + 0.8 * more), int(500 + 1.2 * more)
    assert betting.is_shown(gains(enough, 0.04), enough, 0.025)
    assert not betting.is_shown(gains(fewer, 0.04), fewer, 0.025)
    assert betting.more_prompts_needed(gains(500, 0), 0.025) is None


def test_the_smallest_gain_is_shown_about_four_times_in_five():
    gain, generator = betting.smallest_gain(1000, 0.025), np.random.default_rng(0)
    draws = generator.choice([1.0, -1.0, 0.0], (500, 1000), p=[0.1 + gain / 2, 0.1 - gain / 2, 0.8])
    assert 0.74 < np.mean([betting.is_shown(each, 1000, 0.025) for each in draws]) < 0.88
    assert betting.smallest_gain(4, 0.025) is None
