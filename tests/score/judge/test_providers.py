"""What chat providers answer, by their docs and their users' reports, imitated on loopback."""

import json

import pytest

from ratchet import InputError, RatchetError
from tests.score.judge.conftest import KEY
from tests.support.data import sample, settings
from tests.support.endpoint import Raw, completion, endpoint
from tests.support.rewards import build, scored

pytestmark = pytest.mark.usefixtures("pauses")

GOOD = "<score>0.5</score>"
TOO_LARGE = "Request too large for grader on tokens per min (TPM): Limit 30000, Requested 41000."


def error(status, message, **more):
    return Raw(status, json.dumps({"error": {"message": message, **more}}))


def without_message(finish_reason):
    return Raw(200, json.dumps({"choices": [{"finish_reason": finish_reason, "index": 0}]}))


def test_one_oversized_or_filtered_answer_is_unscored_at_once(pauses):
    replies = [
        (error(429, TOO_LARGE, code="rate_limit_exceeded"), "too_long"),
        (error(413, TOO_LARGE), "too_long"),
        (Raw(413, "<html>nginx</html>"), "too_long"),
        (Raw(400, '[{"error": {"message": "The input token count (9) exceeds the maximum (8)."}}]'), "too_long"),
        (error(200, "This endpoint's maximum context length is 8 tokens.", code=400), "too_long"),
        (without_message("content_filter: PROHIBITED_CONTENT"), "refused"),
        (completion(GOOD, "content_filter: RECITATION"), "refused"),
        (completion(None, "SAFETY"), "refused"),
        (error(403, "grader requires moderation. Your input was flagged."), "refused"),
        (error(451, "The content is blocked."), "refused"),
        (without_message("length"), "verdict_cut_off"),
        (completion("Let me", "model_length"), "verdict_cut_off"),
        (GOOD, ""),
    ]
    with endpoint(lambda call: replies[int(call.text)][0]) as (judge, calls):
        results = scored([sample(str(n)) for n in range(len(replies))], judge | {"template": "{response}"})
    assert [(each.unscored or "").partition(":")[0] for each in results] == [reason for _, reason in replies]
    assert "PROHIBITED_CONTENT" in results[5].unscored and results[-1].reward == 0.5
    assert len(calls) == len(replies) and not pauses


@pytest.mark.parametrize(
    "busy",
    [
        error(429, "Rate limit reached on tokens per min (TPM): Limit 30000, Used 29000, Requested 2000."),
        error(429, "Reduce the prompt length or the maximum tokens requested, or try again later."),
        error(200, "The provider is overloaded.", code=502),
        completion("<score>0</score>, or rather", "error"),
    ],
)
def test_a_busy_endpoint_is_not_taken_for_a_bad_answer(busy):
    replies = [GOOD, busy]
    with endpoint(lambda call: replies.pop()) as (judge, _):
        assert scored([sample()], judge)[0].reward == 0.5


@pytest.mark.parametrize("refusal", [error(429, TOO_LARGE), error(403, "Your access has ended.")])
def test_a_refusal_of_every_request_leaves_no_answer_unscored(refusal):
    trials = [refusal, "OK"]
    with endpoint(lambda call: refusal, lambda call: trials.pop()) as (judge, _), pytest.raises(RatchetError):
        scored([sample()], judge)
    assert not trials


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (error(403, "Project p does not have access to model grader:8b"), "not have access.*may use the model 'grader"),
        (error(403, f"The key sk-judge***{KEY[-4:]} is not allowed here"), r"403: The key \*\*\* is not allowed"),
        (error(429, TOO_LARGE), "too large.*max_new_tokens"),
        (error(429, "You exceeded your current quota.", code="insufficient_quota"), "exceeded your current quota"),
    ],
)
def test_the_check_says_what_the_endpoint_refuses(reply, message, pauses):
    with endpoint(None, lambda call: reply) as (judge, _), pytest.raises(InputError, match=message) as raised:
        build(judge, weights=False)
    assert "refuses the key" not in str(raised.value) and not pauses


def reasoner(call):
    if "max_tokens" in call.body:
        return error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
    return error(400, "Unsupported value: 'temperature' does not support 0.") if "temperature" in call.body else GOOD


def test_the_temperature_can_be_left_out():
    with endpoint(lambda call: GOOD) as (judge, calls):
        scored([sample()], judge | {"temperature": "omit", "votes": 2})
    assert ["temperature" in call.body for call in calls] == [False, False]
    for given, message in [("omit", "omit is for an endpoint"), ("none", "temperature: write a number.*or omit")]:
        with pytest.raises(InputError, match=message):
            settings(score={"rewards": [{"kind": "judge", "model": "local", "temperature": given}]})


def test_a_refused_temperature_is_left_out_with_a_warning_unless_the_recipe_sets_it(caplog):
    with endpoint(reasoner, reasoner) as (judge, _):
        assert scored([sample()], judge)[0].reward == 0.5
        assert "refuses the temperature" in caplog.text
        with pytest.raises(InputError, match="Set the judge's temperature to omit"):
            build(judge | {"temperature": 0.3}, weights=False)
