"""`generate.by: teacher`: the student learns a teacher's responses, and none is paid for twice."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from ratchet import InputError, RatchetError, load_recipe, open_run, rerun, run_recipe
from ratchet.blocks.endpoint import InferenceEndpoint
from ratchet.errors import TransientError
from ratchet.roles.teacher_sampler import TeacherSampler
from ratchet.store.disk import LocalStore
from tests.support import models, vision
from tests.support.data import flip_a_bit, snapshot, write_rows
from tests.support.endpoint import Raw, completion, endpoint
from tests.support.episodes import qwen_like
from tests.support.phases import with_phases
from tests.support.processes import wait_for
from tests.support.runs import weights

pytestmark = pytest.mark.slow

KEY = "sk-teacher-7f3a9c1e"
SMALL = ["generate.by=teacher", "iterations=1", "generate.n=2", "generate.shard_size=8", "train.batch_size=12"]
ASKED = 24


def reply(content="2", finish_reason="stop", **message):
    body = json.loads(completion(content, finish_reason, **message).body)
    return Raw(200, json.dumps(body | {"usage": {"prompt_tokens": 11, "completion_tokens": 3}}))


def by(served, *more):
    return [*SMALL, f"teacher={{model: big, url: '{served['url']}', concurrency: 3}}", *more]


def repeats(calls):
    return len(calls) - len({call.body["seed"] for call in calls})


def generated(run, iteration=1):
    return run.status()["iterations"][iteration - 1]["stages"]["generate"]


def test_the_student_learns_what_an_endpoint_writes_and_its_tokens_are_counted(bare, recipe, cli, monkeypatch):
    monkeypatch.setenv("TEACHER_API_KEY", KEY)

    def answer(call):
        return reply(f"My key is {KEY}") if call.body["seed"] % 5 == 0 else reply()

    with endpoint(answer) as (served, calls):
        more = ["train.batch_size=2", "teacher.system=Say 2.", "generate.top_p=0.9", "teacher.extra_body={effort: 1}"]
        run = run_recipe(recipe, overrides=by(served, *more))
    status = run.status()
    assert (status["baseline"]["reward"], status["iterations"][0]["eval"]["reward"]) == (0, 1)
    assert generated(run)["teacher"] == {"prompt_tokens": 11 * ASKED, "completion_tokens": 3 * ASKED, "uncounted": 0}
    assert f"read {11 * ASKED} tokens and wrote {3 * ASKED}" in cli("status", "demo").out

    assert (len(calls), repeats(calls), {call.authorization for call in calls}) == (ASKED, 0, {f"Bearer {KEY}"})
    body = calls[0].body
    assert body["messages"][0] == {"role": "system", "content": "Say 2."}
    assert (body["model"], body["max_tokens"], body["top_p"], body["effort"]) == ("big", 6, 0.9, 1)

    rows = run.table("samples").to_pylist()
    assert {(row["origin"], row["weights_from"], row["messages"]) for row in rows} == {("teacher", None, None)}
    assert {row["response"] for row in rows} == {"2", "My key is ***"}
    assert {row["num_tokens"] for row in rows if row["response"] == "2"} == {2}
    assert not any(KEY.encode() in content for content in snapshot("runs").values())
    assert run.lineage()["training"][0]["sampled_by"] == []
    cli("verify", "demo")
    cli("report", "demo", "-o", "demo.html")
    cli("export", "demo", "--to", "best")
    assert "written by big" in Path("best/README.md").read_text()


def test_one_request_that_fails_for_good_loses_no_other_reply(bare, recipe):
    is_broken, paid = True, []

    def answer(call):
        if is_broken and len(calls) > 4 and call is calls[4]:
            return Raw(402, "Out of credit")
        time.sleep(0.1)  # so that others are under way when it fails
        paid.append(call)
        return reply()

    with endpoint(answer) as (served, calls):
        with pytest.raises(InputError, match=r"The teacher at .* 402"):
            run_recipe(recipe, overrides=by(served))
        assert 4 <= len(paid) < 8
        is_broken = False
        run = run_recipe(recipe, overrides=by(served))
    assert (len(paid), repeats(paid), generated(run)["teacher"]["prompt_tokens"]) == (ASKED, 0, 11 * ASKED)


def test_nothing_more_is_bought_once_the_store_takes_no_replies(bare, recipe, monkeypatch):
    write = LocalStore.write

    def full(store, key, content):
        if key.startswith("replies/"):
            raise TransientError("The store is away.")
        return write(store, key, content)

    monkeypatch.setattr(LocalStore, "write", full)
    with endpoint(lambda call: reply()) as (served, calls), pytest.raises(RatchetError, match="The store is away"):
        run_recipe(recipe, overrides=by(served))
    assert len(calls) <= 3


def test_sigterm_waits_for_the_replies_under_way(bare, recipe):
    class Terminated(BaseException): ...

    def terminate(*_):
        raise Terminated

    def answer(call):
        if len(calls) > 4 and call is calls[4]:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
            time.sleep(0.4)
        time.sleep(0.05)
        return reply()

    before = signal.signal(signal.SIGTERM, terminate)
    try:
        with endpoint(answer) as (served, calls):
            with pytest.raises(Terminated):
                run_recipe(recipe, overrides=by(served))
            assert len(calls) < 8
            run_recipe(recipe, overrides=by(served))
    finally:
        signal.signal(signal.SIGTERM, before)
    assert (len(calls), repeats(calls)) == (ASKED, 0)


def test_a_kill_in_mid_shard_loses_only_the_requests_in_flight(bare, prefect, recipe, monkeypatch):
    killed = threading.Event()

    def answer(call):
        if calls.index(call) >= 5:
            killed.wait()
        return reply()

    with endpoint(answer) as (served, calls):
        options = [f"--set={each}" for each in by(served)]
        with subprocess.Popen([sys.executable, "-m", "ratchet", "run", recipe, *options]) as process:
            try:
                wait_for(lambda: len(calls) == 8 or process.poll() is not None, seconds=300)
            finally:
                os.kill(process.pid, signal.SIGKILL)
                killed.set()
        assert generated(open_run("demo"))["rows"] == 0
        run_recipe(recipe, overrides=by(served))
    asked_twice = {seed for seed, count in Counter(call.body["seed"] for call in calls).items() if count > 1}
    assert asked_twice == {call.body["seed"] for call in calls[5:8]}


def test_reruns_ask_only_what_no_ancestor_has(bare, recipe):
    trials = []
    with endpoint(lambda call: reply(), trial=lambda call: trials.append(call) or "OK") as (served, calls):
        run_recipe(recipe, overrides=by(served, "iterations=2"))
        tried = len(trials)
        rerun("demo", "1:blend", name="child", overrides=["iterations=1", "generate.shard_size=4"])
        grandchild = rerun(
            "child", "1:train", name="grandchild", overrides=["iterations=2", "train.learning_rate=1e-3"]
        )
        assert (len(calls), len(trials), generated(grandchild, 2)["rows"]) == (2 * ASKED, tried, ASKED)

        flip_a_bit(max(Path("runs/demo/replies/0002").iterdir(), key=lambda path: path.stat().st_size))
        rerun("demo", "2:generate", name="damaged")
        assert 0 < repeats(calls) < ASKED

        calls.clear()
        rerun("demo", "2:generate", name="warmer", overrides=["teacher.temperature=0.5"])
        assert [call.body["temperature"] for call in calls] == [0.5] * ASKED
        with pytest.raises(InputError, match=r"teacher.model: was .big.(.|\n)*start from 2:generate"):
            rerun("demo", "2:score", name="other", overrides=["teacher.model=bigger"])


@pytest.mark.parametrize(("keeps", "learnt"), [(True, "<think>Even.</think>2<end>"), (False, "2<end>")])
def test_reasoning_that_comes_apart_is_learnt_or_left_out(bare, recipe, keeps, learnt):
    replies = [
        reply(reasoning_content="Even."),
        reply("", "content_filter"),
        Raw(400, "The context length is exceeded"),
        reply(None, "stop", reasoning="Hm."),
    ]
    write_rows("train.jsonl", [{"prompt": f"Pick {n}", "answer": "2"} for n in (100, 101, 102, 103, "9" * 300)])
    with endpoint(lambda call: replies[int(call.text[-1])]) as (served, calls):
        more = [f"teacher.keep_reasoning={keeps}", "data.prompts_per_iteration=5", "score.rewards=[{kind: math}]"]
        run = run_recipe(recipe, overrides=by(served, *more))
    assert {models.tokenizer().decode(ids) for ids in run.table("examples")["token_ids"].to_pylist()} == {learnt}
    reasons = ["teacher_refused", "teacher_too_long", "teacher_empty", "prompt_too_long"]
    assert (generated(run)["dropped"], len(calls)) == (dict.fromkeys(reasons, 2), 8)
    assert generated(run)["teacher"]["completion_tokens"] == 3 * 6


@pytest.fixture(scope="module")
def stranger(tiny_model, tmp_path_factory):
    """Greedily it says 2, with the id that is 1 to the student."""
    return models.with_ids_swapped(shutil.copytree(tiny_model, tmp_path_factory.mktemp("stranger") / "model"))


def test_a_local_teacher_with_another_tokenizer_is_loaded_only_when_it_must_write(bare, recipe, stranger, monkeypatch):
    built, build = [], TeacherSampler.__init__
    monkeypatch.setattr(TeacherSampler, "__init__", lambda *arguments: built.append(1) or build(*arguments))
    teacher = f"teacher={{model: {stranger}, temperature: 0}}"
    run = run_recipe(recipe, overrides=[*SMALL, teacher, "generate.n=1", "train.batch_size=2"])
    rows = run.table("samples").to_pylist()
    assert {(row["response"], models.tokenizer().decode(row["token_ids"])) for row in rows} == {("2", "2<end>")}
    assert generated(run)["teacher"]["completion_tokens"] == 2 * 12
    assert (run.status()["iterations"][0]["eval"]["reward"], len(built)) == (1, 1)

    assert weights(rerun("demo", "1:generate", name="again")) == weights(run)
    run_recipe(recipe, name="alone", overrides=["iterations=1", "teacher={model: /no/such/model}"])
    assert len(built) == 1


def test_a_teachers_tool_call_is_learnt_in_the_students_own_format(bare, recipe, tmp_path):
    tool = {"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}
    called = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 1}}}]}
    history = [{"role": "user", "content": "Add"}, called, {"role": "tool", "content": "1"}]
    write_rows("train.jsonl", [{"prompt": [*history, {"role": "user", "content": "Again"}], "tools": [tool]}])
    arguments = iter(['{"a": 2}', '{"a": '])

    def answer(call):
        return reply(
            None, "tool_calls", tool_calls=[{"id": "x", "function": {"name": "add", "arguments": next(arguments)}}]
        )

    more = [f"model={qwen_like(tmp_path / 'qwen')}", "data.prompts_per_iteration=1", "select={}"]
    with endpoint(answer) as (served, calls):
        run = run_recipe(recipe, overrides=by(served, *more, "score.rewards=[{kind: length, limit: 99}]"))
    _, sent, result, _ = calls[0].body["messages"]
    assert (calls[0].body["tools"], sent["tool_calls"][0]["function"]["arguments"]) == ([tool], '{"a": 1}')
    assert result["tool_call_id"] == sent["tool_calls"][0]["id"]
    [ids] = run.table("examples")["token_ids"].to_pylist()
    learnt = AutoTokenizer.from_pretrained(tmp_path / "qwen").decode(ids)
    assert learnt.endswith('<tool_call>\n{"name": "add", "arguments": {"a": 2}}\n</tool_call><|im_end|>')
    assert generated(run)["dropped"] == {"teacher_bad_tool_call": 1}


def test_a_teacher_that_writes_is_shown_the_images_and_one_that_distils_is_refused(bare, tmp_path, cli):
    recipe = vision.write_recipe(tmp_path, model := vision.save("idefics3", tmp_path / "model"))
    with endpoint(lambda call: reply("A")) as (served, calls):
        run = run_recipe(recipe, overrides=by(served, "generate.n=1"))
    contents = [call.body["messages"][0]["content"] for call in calls]
    kinds = [[part["type"] for part in content] for content in contents if isinstance(content, list)]
    assert sorted(kinds) == [["image_url", "text"]] * 2 + [["text", "image_url", "text", "image_url", "text"]]
    assert run.status()["iterations"][0]["stages"]["train"]["rows"] == 4
    local = [f"teacher.model={model}", "select.keep_cut_off=true"]
    assert generated(run_recipe(recipe, name="local", overrides=[*SMALL, *local]))["rows"] > 4
    assert "has images" in cli("check", recipe, f"--set={local[0]}", "--set=train.loss=distill", code=2).err


def test_a_block_supplies_the_teacher_of_one_phase_and_the_next_does_without(bare, prefect, recipe):
    phases = "phases=[{name: warm, generate: {by: teacher}}, {name: rl, select: {method: groups}, train: {loss: grpo}}]"
    with endpoint(lambda call: reply()) as (served, calls):
        InferenceEndpoint(url=served["url"], api_key=KEY).save("tutor", overwrite=True)
        run_recipe(
            recipe,
            overrides=["iterations=1", "teacher={model: 'big:70b', block: tutor}", "train.learning_rate=3e-4", phases],
        )
    assert {(call.authorization, call.body["model"]) for call in calls} == {(f"Bearer {KEY}", "big:70b")}
    assert (len(calls), "teacher" in generated(open_run("demo.rl"))) == (48, False)
    assert not any(KEY.encode() in content for content in snapshot("runs").values())


def test_a_teachers_answers_fill_pairs_in_adaptive_rounds(bare, recipe):
    with endpoint(lambda call: reply("12"[call.body["seed"] % 2])) as (served, calls):
        more = ["generate={by: teacher, n: 4, adaptive: true}", "select={method: pairs}", "train.loss=dpo"]
        run = run_recipe(recipe, overrides=by(served, *more, "generate.max_new_tokens=6"))
    assert (repeats(calls), max(run.table("samples")["k"].to_pylist()) > 1) == (0, True)
    assert run.status()["iterations"][0]["stages"]["train"]["rows"] > 6


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["teacher=null"], "generate.by: teacher needs a teacher"),
        (["select={method: groups}", "train.loss=grpo"], "only right for responses that the student has sampled"),
        (["select={method: rloo}", "train={loss: cispo, grpo: {importance_cap: null}}"], "only right for responses"),
        (["train.loss=distill"], "judge the student's own responses"),
        (["generate.prompt_suffix=So"], "Remove generate.prompt_suffix"),
        (["generate.tools=[python]"], "plays no episodes"),
        (["teacher.temperature=omit"], "omit is for an endpoint"),
        (["teacher={model: big, url: 'http://127.0.0.1:1', extra_body: {n: 2}}"], "remove it from extra_body"),
        (["teacher.url=http://me:secret@127.0.0.1:1"], "^(?!.*secret@)"),
        (["teacher.temperature=0", "select={method: pairs}", "train.loss=dpo"], "teacher.temperature above 0"),
    ],
)
def test_what_cannot_be_right_is_refused(recipe, overrides, message):
    with pytest.raises(InputError, match=message):
        load_recipe(recipe, [*SMALL, "teacher={model: big}", *overrides])


def test_check_finds_a_wrong_key_and_a_teacher_with_no_room(bare, recipe, cli, tiny_model):
    with endpoint(reply, trial=lambda call: Raw(401)) as (served, _):
        assert "TEACHER_API_KEY" in cli("check", recipe, *(f"--set={each}" for each in by(served)), code=2).err
    local = ["--set=generate.by=teacher", f"--set=teacher={{model: {tiny_model}, max_new_tokens: 250}}"]
    assert "Lower teacher.max_new_tokens" in cli("check", recipe, *local, code=2).err
    assert "teacher is ignored without" in cli("check", recipe, local[1]).out


def test_a_phase_that_is_done_afresh_asks_nothing_that_its_job_has_paid_for(bare, recipe):
    job = with_phases(recipe, {"name": "warm"})
    with endpoint(lambda call: reply()) as (served, calls):
        run_recipe(job, overrides=by(served))
        rerun("job", "warm", name="again", overrides=["train.learning_rate=1e-3"])
        run_recipe(with_phases(recipe, {"name": "other"}), overrides=by(served))
    assert len(calls) == ASKED
    assert len(open_run("job.other").table("samples")) == len(open_run("again.warm").table("samples")) == ASKED
