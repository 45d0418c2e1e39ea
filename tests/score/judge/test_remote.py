"""The judge against an endpoint that misbehaves."""

import json
import random
import threading
import time
from email.utils import formatdate

import pytest

from ratchet import InputError, RatchetError, load_recipe
from ratchet.blocks.endpoint import InferenceEndpoint, attach_endpoint
from ratchet.engines.chat.endpoint import ATTEMPTS
from ratchet.loop.driver import drive
from ratchet.loop.shards import read
from ratchet.recipe.changes import changed_settings
from ratchet.runtime.workers import start_workers
from tests.score.judge.conftest import KEY
from tests.support.data import read_rows, sample, settings, snapshot, write_rows
from tests.support.endpoint import HANG_UP, Raw, completion, endpoint
from tests.support.processes import free_ports
from tests.support.rewards import build, scored

pytestmark = pytest.mark.usefixtures("pauses")

GOOD = "Fine. <score>0.5</score>"


def in_turn(*replies):
    remaining = iter(replies)
    return lambda call: next(remaining)


def reason(each):
    return each.unscored and each.unscored.partition(":")[0]


def test_a_request_holds_standard_fields_and_the_models_name_as_written():
    with endpoint(lambda call: GOOD) as (judge, calls):
        [result] = scored([sample("Paris")], judge | {"url": judge["url"] + "/chat/completions/?version=2"})
    assert (result.reward, result.reasoning) == (0.5, {"judge": [GOOD]})
    [call] = calls
    assert (call.path, call.authorization) == ("/v1/chat/completions?version=2", f"Bearer {KEY}")
    assert call.body.keys() == {"model", "messages", "temperature", "max_tokens", "seed"}
    assert (call.body["model"], call.body["temperature"]) == ("grader:8b", 0)


def test_a_resume_compares_the_endpoints_model_and_not_its_address():
    def recipe(model, port):
        return settings(score={"rewards": [{"kind": "judge", "model": model, "url": f"http://127.0.0.1:{port}"}]})

    assert list(changed_settings(recipe("a", 1), recipe("b", 2))) == ["score.rewards.0.model"]


def test_faults_that_may_pass_are_retried_as_late_as_the_server_asks(pauses):
    faults = [
        Raw(429, headers={"Retry-After": "45"}),
        Raw(503, headers={"Retry-After": formatdate(time.time() + 200, usegmt=True)}),
        Raw(500, headers={"Retry-After": "soon"}),
        HANG_UP,
        Raw(200, "<html>Please wait"),
        Raw(200, '{"choices": []}'),
    ]
    with endpoint(in_turn(*faults, GOOD), trial=in_turn(Raw(429), "OK")) as (judge, calls):
        assert scored([sample()], judge)[0].reward == 0.5
    assert len({json.dumps(call.body) for call in calls}) == 1
    assert pauses[1:] == [45, pytest.approx(200, abs=20), *(pytest.approx(n + 0.5, abs=0.5) for n in (4, 8, 16, 32))]


def test_a_request_that_times_out_is_sent_again():
    again = threading.Event()

    def silent_at_first(call):
        if len(calls) > 1:
            again.set()
            return GOOD
        again.wait(30)
        return "<score>0</score>"

    with endpoint(silent_at_first) as (judge, calls):
        assert scored([sample()], judge | {"request_timeout": 0.2})[0].reward == 0.5


def test_an_unreadable_verdict_is_unscored_and_its_reasoning_is_kept():
    replies = {
        "a": ("I like it.", "no_verdict", ["I like it."]),
        "b": (completion(None), "no_verdict", [""]),
        "c": ("<score>5</score>", "out_of_scale", ["<score>5</score>"]),
        "d": (completion("Let me", "length"), "verdict_cut_off", ["Let me"]),
        "e": (Raw(400, "This model's maximum context length is 8 tokens"), "too_long", None),
        "f": (completion(None, "content_filter"), "refused", None),
        "F": (Raw(400, "Against our policy"), "refused", None),
        "g": (Raw(500, "Cannot tokenize"), "error", None),
        "h": (completion([{"text": GOOD}], reasoning="Hm\ud83d"), None, [f"<think>Hm?</think>{GOOD}"]),
        "<score>1</score>": ("It says <score>1</score>", "quoted_verdict", ["It says <score>1</score>"]),
    }
    with endpoint(lambda call: replies.get(call.text, replies["<score>1</score>"])[0]) as (judge, _):
        results = scored([sample(name) for name in replies], judge | {"template": "{response}"})
    assert [(reason(each), each.reasoning.get("judge")) for each in results] == [each[1:] for each in replies.values()]
    assert [each.reward for each in results] == [None] * 8 + [0.5, None]


def test_a_failed_vote_is_left_out_of_the_mean():
    verdicts = ["<score>0.9</score>", "Hm.", "<score>0.4</score>"]
    with endpoint(in_turn(*verdicts)) as (judge, calls):
        [result] = scored([sample()], judge | {"votes": 3, "concurrency": 1})
    assert (result.reward, result.reasoning) == (pytest.approx(0.65), {"judge": verdicts})
    assert [call.body["temperature"] for call in calls] == [0.7] * 3


def test_votes_depend_on_the_run_and_the_answer_and_not_on_the_batch():
    samples = [sample(number=number, k=k) for number in range(2) for k in range(2)]
    with endpoint(lambda call: f"<score>{random.Random(call.body['seed']).random():f}</score>") as (judge, calls):
        judge |= {"votes": 2}
        together = [each.reasoning for each in scored(samples, judge)]
        assert len({call.body["seed"] for call in calls}) == 8
        assert [each.reasoning for each in scored(samples[:1:-1], judge)] == together[:1:-1]
        assert scored(samples[:1], judge, seed=1)[0].reasoning != together[0]


def test_as_many_requests_are_in_flight_as_concurrency_says():
    four, flying, most = threading.Barrier(4, timeout=30), set(), []

    def together(call):
        flying.add(call.text)
        four.wait()
        most.append(len(flying))
        flying.remove(call.text)
        return f"<score>0.{call.text}</score>"

    with endpoint(together) as (judge, _):
        results = scored([sample(str(n)) for n in range(8)], judge | {"concurrency": 4, "template": "{response}"})
    assert [each.reward for each in results] == [n / 10 for n in range(8)]
    assert max(most) == 4


def test_a_template_with_a_reference_is_not_sent_without_one():
    with endpoint(lambda call: GOOD) as (judge, calls):
        results = scored([sample(), sample(answer="0")], judge | {"template": "{response}={reference}"})
    assert [(each.reward, each.unscored) for each in results] == [(None, "no_reference"), (0.5, None)]
    assert [call.text for call in calls] == ["1=0"]


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (Raw(401, f"Incorrect key: {KEY}"), "refuses the key. Put the right one in JUDGE_API_KEY"),
        (Raw(404, f'{{"error": {{"message": "No such model for {KEY}"}}}}'), r"404: No such model for \*\*\*. Check"),
        (Raw(400, "temperature must be 1"), "temperature must be 1. Correct"),
        (Raw(200, "<html>Welcome"), "no chat completion.*the judge's url"),
    ],
)
def test_an_endpoint_that_cannot_work_is_refused_by_the_check(reply, message):
    with endpoint(None, trial=lambda call: reply) as (judge, _), pytest.raises(InputError, match=message) as error:
        build(judge, weights=False)
    assert KEY not in str(error.value)


def test_an_address_with_no_server_is_refused_without_a_long_wait(pauses):
    with pytest.raises(InputError, match="gave no answer"):
        build({"kind": "judge", "model": "m", "url": f"http://127.0.0.1:{free_ports(1)[0]}/v1"}, weights=False)
    assert sum(pauses) < 3


def test_an_endpoint_that_refuses_max_tokens_or_a_seed_is_asked_without_them():
    def fussy(call):
        if "max_tokens" in call.body:
            return Raw(400, "Use 'max_completion_tokens' instead")
        return Raw(422, "Unknown field 'seed'") if "seed" in call.body else GOOD

    with endpoint(fussy, trial=fussy) as (judge, calls):
        assert scored([sample()], judge)[0].reward == 0.5
    assert [call.body["max_completion_tokens"] for call in calls] == [1024]


@pytest.mark.parametrize(
    ("fault", "tries"),
    [
        (Raw(429), ATTEMPTS),
        (Raw(500), ATTEMPTS),
        (Raw(200, "{}"), ATTEMPTS),
        (HANG_UP, ATTEMPTS),
        (Raw(400, "No credit"), 1),
    ],
)
def test_an_endpoint_that_stays_down_leaves_no_answer_unscored(fault, tries):
    down = endpoint(lambda call: fault, trial=in_turn("OK", fault))
    with down as (judge, calls), pytest.raises(RatchetError, match="Run again when it is back"):
        scored([sample()], judge)
    assert len(calls) == tries


def test_a_resume_after_an_outage_scores_what_is_missing_and_stores_no_key(recipe):
    def answer(call):
        return Raw(503, f"No capacity for {KEY}") if down and "Pick 211" in call.text else GOOD

    with endpoint(answer) as (judge, calls):
        loaded = load_recipe(recipe, [f"score.rewards=[{json.dumps(judge)}]", "generate.shard_size=8"])
        down = True
        with pytest.raises(RatchetError, match="503"), drive(loaded, None, None) as driver:
            driver.evaluate(0)
        down = False
        calls.clear()
        with drive(loaded, None, None) as driver:
            driver.evaluate(0)
            stored = read(driver, driver.state.shards(0, "eval_scores"))
    assert [(each.reward, each.reasoning) for each in stored] == [(0.5, {"judge": [GOOD]})] * 12
    assert len(calls) == 4
    assert not any(KEY.encode() in content for content in snapshot("runs").values())


def test_a_block_supplies_the_address_and_the_key(prefect):
    with endpoint(lambda call: GOOD) as (judge, calls):
        InferenceEndpoint(url=judge["url"], api_key="block-key-93aa").save("grader", overwrite=True)
        recipe = attach_endpoint(settings(score={"rewards": [{"kind": "judge", "model": "a:b", "block": "grader"}]}))
        with start_workers(recipe, {}, ["scorer"]) as workers:
            workers.scorer.score([sample()], recipe.score.rewards)
    assert [(call.authorization, call.body["model"]) for call in calls] == [("Bearer block-key-93aa", "a:b")]
    assert "block-key" not in recipe.model_dump_json()


def test_the_score_command_writes_the_reasoning_beside_the_reward(cli):
    write_rows("in.jsonl", [{"prompt": "1+1?", "response": text, "answer": 2} for text in ("2", "3")])
    with endpoint(lambda call: GOOD) as (judge, _):
        options = [f"--set=score.rewards.1.{each}" for each in (f"url={judge['url']}", "only_if=math")]
        cli("score", "in.jsonl", "-o", "out.jsonl", "--reward=math", "--reward=judge:grader:8b", *options)
    rows = read_rows("out.jsonl")
    assert [(row["reward"], row.get("reasoning")) for row in rows] == [(1.5, {"judge": [GOOD]}), (0, None)]
