"""A score that is missing never counts as 0."""

import pytest

from ratchet.score.card import Scorecard
from ratchet.score.reward import Score
from ratchet.score.stage import Failures
from tests.support.data import sample, settings


@pytest.mark.parametrize("missing", [Score(None), Score(None, "")])
@pytest.mark.parametrize("others", [[], [Score(1.0)], [Score(None, "timeout")]])
def test_a_missing_score_without_a_reason_leaves_the_answer_unscored(missing, others):
    card, scores = Scorecard(sample()), [missing, *others]
    for reward, score in zip(settings(score={"rewards": [{"kind": "math"}] * 2}).score.rewards, scores, strict=False):
        card.enter(reward, score)
    assert (card.total().reward, card.total().unscored) == (None, "declined")
    assert Failures().add([card.total()]).exceed(0.5)
