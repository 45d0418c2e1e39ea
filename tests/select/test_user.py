"""What a user's selector returns is checked before it counts."""

from pathlib import Path

import pytest

from ratchet import InputError
from ratchet.recipe.select import Select
from ratchet.select.stage import select
from tests.support.data import sample


def selected(gives, body, seed=0):
    Path("mine.py").write_text(
        "from dataclasses import replace\nfrom ratchet import Selector\n"
        f"class Mine(Selector):\n gives = '{gives}'\n def select(self, group, rng): a, b, c = group; {body}"
    )
    group = [sample(text, k=k, reward=k or None, token_ids=[k]) for k, text in enumerate("uabc")]
    return select(group, Select(method=f"{Path.cwd()}/mine.py:Mine"), seed)


@pytest.mark.parametrize(
    ("gives", "body", "message"),
    [
        ("responses", "return [a]", "each of the 3 samples, and it returned 1"),
        ("responses", "return [a, b, None]", "the reason to drop it, and not None"),
        ("responses", "return [c, b, a]", "in the order of the group"),
        ("responses", "return [a, b, 'Too <b>long']", "a word such as too_short"),
        ("responses", "return [replace(a, response='x'), b, c]", "changed a sample's response"),
        ("responses", "a.token_ids.pop(); return group", "changed a sample's token_ids"),
        ("responses", "return [replace(a, advantage=1), b, c]", 'gives = "advantages"'),
        ("responses", "return [replace(a, beats=[b.k]), b, c]", 'gives = "pairs"'),
        ("advantages", "return [replace(a, advantage=float('nan')), 'no', 'no']", "finite number"),
        ("pairs", "return [replace(a, beats=[b.k]), 'no', 'no']", "other samples that it keeps"),
        ("pairs", "return [replace(a, beats=[a.k]), 'no', 'no']", "other samples that it keeps"),
        ("pairs", "return [replace(a, beats=[b]), b, 'no']", "other samples that it keeps"),
        ("pairs", "return [replace(a, beats=[b.k]), b, c]", "in no pair"),
    ],
)
def test_a_wrong_decision_is_refused_with_its_prompt(gives, body, message):
    with pytest.raises(InputError, match=f"Mine failed for s:0: .*{message}"):
        selected(gives, body)


def test_pairs_are_kept_and_a_reason_of_another_stage_is_told_apart():
    outcome = selected("pairs", "return [a, 'too_long', replace(c, beats=[a.k])]")
    assert [(each.k, each.beats) for each in outcome.kept] == [(1, []), (3, [1])]
    assert outcome.drop_counts == {"unscored": 1, "selector_too_long": 1}


def test_its_random_numbers_follow_the_seed():
    body = "return [replace(each, advantage=rng.random()) for each in group]"
    first, again, other = (selected("advantages", body, seed).kept for seed in (1, 1, 2))
    assert first == again != other
