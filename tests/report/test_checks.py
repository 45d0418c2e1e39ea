"""Each warning is given for its own failure and no other, and none for a healthy run."""

import pytest

from ratchet.history.state import State
from ratchet.report.checks import check
from ratchet.report.overview import Overview
from ratchet.report.status import run_status, with_gain
from tests.report.stored import improving, mostly_right, passing, store_run


def warnings(**made):
    journal = store_run(**made)
    state = State().apply(journal.entries)
    status = with_gain(run_status("demo", state, alive=False), journal.folder, state)
    checks = check(Overview(status, state, journal.folder))
    return [f"{each.warning}. {each.finding} {each.advice}" for each in checks if each.warning]


def sampled(fields):
    return {"sampled": lambda iteration, number, k: improving(iteration, number, k) | fields(iteration, number, k)}


HEALTHY = {
    "entropy falls to a third": {"tested": passing},
    "entropy was always low": {"entropy": (0.03, 0.02, 0.01)},
    "entropy is low, and answers still differ": {"entropy": (0.7, 0.2, 0.09)},
    "short answers double": sampled(lambda iteration, *_: {"tokens": 2 * iteration}),
    "length grows and reward does not": sampled(lambda i, _, k: {"tokens": 20 * i, "reward": float(k < 2)}),
    "the start was mostly cut off": sampled(lambda i, *_: {"finish_reason": "length" if i == 1 else "stop"}),
    "cut-off answers are wanted": {
        "overrides": ["select.keep_cut_off=true"],
        **sampled(lambda *_: {"finish_reason": "length"}),
    },
    "entropy ends once the task is solved": {
        "overrides": ["select.method=best_of_n", "train.loss=sft"],
        "entropy": (1, 0.1, 0.01),
        **sampled(lambda iteration, *_: {"reward": 1.0} if iteration == 3 else {}),
    },
    "it levels off, and ties are rejected": {
        "overrides": ["evaluate.gate=improve"],
        "entropy": (1, 1, 1, 1),
        "held_out": mostly_right,
        **sampled(lambda _, __, k: {"reward": float(k < 2)}),
    },
}

FAILING = {
    "Sampled responses grew from 20 to 75 tokens while their reward rose from 0.25 to 0.75. "
    "Among responses to one prompt, the longer score higher (correlation 1.00)": sampled(
        lambda i, _, k: {"tokens": 20 * i + 20 * (i > 1 and k < i)}
    ),
    "Held-out responses grew from 20 to 80 tokens": {
        "held_out": lambda iteration, number: passing(iteration, number) | {"tokens": 20 + 20 * iteration}
    },
    "Entropy has collapsed. It went from 1.00 to 0.01": {"entropy": (1, 0.2, 0.01)},
    "For 100% of the latest prompts, all responses were the same": {
        "entropy": (0.7, 0.2, 0.09),
        **sampled(lambda *_: {"response": "The same"}),
    },
    "In iteration 3, 2 of 24 prompts gave something": {
        **sampled(lambda _, number, k: {"reward": float(number < 2 and k < 2)}),
        "entropy": (1, 1, 1, None),
    },
    "has outgrown these prompts": {
        "held_out": mostly_right,
        **sampled(lambda iteration, *_: {"reward": 1.0} if iteration == 3 else {}),
    },
    "75% of responses hit the limit": sampled(lambda _, __, k: {"finish_reason": "length"} if k else {}),
    "24 of 96 responses got no score (24 timeout)": sampled(
        lambda _, number, k: {"reward": None, "unscored": "timeout: 10 s"} if number < 6 else {}
    ),
    "No checkpoint replaced the starting model": {"held_out": lambda _, number: passing(0, number)},
    "Training now makes the model worse": {
        "held_out": lambda iteration, _: {"reward": float(iteration == 1)},
        "entropy": (1, 1, 1, 1),
        **sampled(lambda _, __, k: {"reward": float(k < 2)}),
    },
    "the reward went from 0.250 to 0.000": {"tested": lambda iteration, number: passing(-iteration, number)},
}


@pytest.mark.parametrize("case", HEALTHY)
def test_a_healthy_run_gets_no_warning(case):
    assert warnings(**HEALTHY[case]) == []


@pytest.mark.parametrize("words", FAILING, ids=lambda words: words[:30])
def test_a_failure_gets_its_one_warning(words):
    [warning] = warnings(**FAILING[words])
    assert words in warning
