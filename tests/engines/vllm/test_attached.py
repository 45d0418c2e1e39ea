"""The vllm engine against a real server that the tests share."""

import json
import re
import shutil
import threading
import time
from collections import Counter
from pathlib import Path

import httpx
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from ratchet import InputError, RatchetError, open_run, run_recipe
from ratchet.blocks.endpoint import InferenceEndpoint
from ratchet.models.locate import locate_model
from ratchet.recipe.generate import Sampling
from ratchet.records import Example
from ratchet.roles.sampler import Sampler
from ratchet.roles.teacher_scorer import TeacherScorer
from tests.engines.contract import EngineContract
from tests.engines.vllm.syncing import WeightSyncTests
from tests.support import distilling, models, vllm
from tests.support.data import draw, read_rows, sample, settings, snapshot
from tests.support.episodes import PICKS, TEMPLATES, gap_to_the_trainer, write_code
from tests.support.processes import wait_for
from tests.support.rewards import scored

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("inline")]

# The last is longer than a block of the prefix cache.
DRAWS = [draw(prompt, number) for number, prompt in enumerate(["Pick 100", "Hi", "Pick 123 " * 18])]
GREEDY = Sampling(n=1, temperature=0, max_new_tokens=12)


@pytest.fixture(scope="module")
def served(tiny_model, tmp_path_factory):
    """The tiny model, with a generation config that the server takes its defaults from."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("served") / "model")
    opinions = {"do_sample": True, "top_k": 1, "repetition_penalty": 1.5, "eos_token_id": models.END}
    (folder / "generation_config.json").write_text(json.dumps(opinions))
    return locate_model(str(folder))


@pytest.fixture(scope="module")
def server(served):
    with vllm.serve(served.path) as url:
        yield url


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    model = models.random_model(tie_word_embeddings=True, head_dim=32, initializer_range=0.3)
    return locate_model(str(models.save(model, tmp_path_factory.mktemp("other"))))


@pytest.fixture
def attach(served, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", vllm.KEY)

    def attach(url, start=served, in_loop=True, **options):
        limits = {"start_timeout": 10, "request_timeout": 120}
        generate = {"engine": "vllm", "vllm": {"url": url, **limits, **options}} if url else {}
        sampler = Sampler(settings(device="cpu", generate=generate), start, tmp_path, 1, False, in_loop)
        sampler.load(start)
        return sampler

    return attach


def samples(sampler, sampling=GREEDY, draws=DRAWS):
    return [each for outcome in sampler.sample([[one] for one in draws], sampling, 0) for each in outcome.kept]


def assert_same(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert (one.token_ids, one.response, one.finish_reason) == (
            other.token_ids,
            other.response,
            other.finish_reason,
        )
        assert one.logprobs == pytest.approx(other.logprobs, abs=1e-3)


def changed(model, folder, change):
    """A copy of a model, whose tensors `change` may edit."""
    change(tensors := load_file(model.path / "model.safetensors"))
    save_file(tensors, shutil.copytree(model.path, folder) / "model.safetensors")
    return locate_model(str(folder))


def nudged(model, folder):
    """One value moves to the next float32, which no log-prob shows."""

    def nudge(tensors):
        norm = tensors["model.layers.0.input_layernorm.weight"]
        norm[0] = norm[0].nextafter(torch.tensor(9.0))

    return changed(model, folder, nudge)


def test_greedy_tokens_and_logprobs_are_the_transformers_engines_before_and_after_new_weights(
    server, attach, served, other
):
    sampler, old, new = attach(server), samples(attach(None)), samples(attach(None, other))
    assert_same(samples(sampler), old)
    sampler.load(other)
    assert_same(samples(sampler), new)
    assert [each.token_ids for each in old] != [each.token_ids for each in new]
    sampler.close()
    assert_same(samples(attach(server, in_loop=False)), old)


class TestContract(EngineContract):
    @pytest.fixture
    def engine(self, server, attach, other):
        sampler = attach(server)
        sampler.load(other)
        return sampler._engine

    @pytest.fixture
    def tokens_computed(self, server):
        def count():
            metrics = httpx.get(f"{server}/metrics").text
            return float(re.search(r"^vllm:generation_tokens_total\S* (\S+)$", metrics, re.MULTILINE)[1])

        return count


class TestWeightSync(WeightSyncTests):
    pass


def test_the_smallest_update_is_accepted_if_it_was_loaded_and_else_caught(server, attach, served, tmp_path):
    ignored, new = [], nudged(served, tmp_path / "new")
    with vllm.proxy(server, lambda path, body: 200 if path in ignored else None) as url:
        sampler = attach(url)
        sampler.load(new)
        ignored.append("/collective_rpc")
        with pytest.raises(RatchetError, match="checksums show other values"):
            sampler.load(served)


def test_a_server_that_reads_another_folder_is_caught(server, attach, served, tmp_path, monkeypatch):
    sampler = attach(server)
    [real] = sampler._engine._servers
    read = real.read_weights
    monkeypatch.setattr(real, "read_weights", lambda _: read(str(served.path)))
    with pytest.raises(RatchetError, match=r"other values in model\.layers\.0\.input_layernorm"):
        sampler.load(nudged(served, tmp_path / "new"))


def test_a_tensor_that_was_not_loaded_is_named_and_one_of_zeros_is_not(server, attach, served, tmp_path):
    sampler, name = attach(server), "model.layers.1.post_attention_layernorm.weight"
    sampler.load(changed(served, tmp_path / "zeros", lambda tensors: tensors[name].zero_()))
    with pytest.raises(RatchetError, match=f"other values in {name}"):
        sampler.load(changed(served, tmp_path / "without", lambda tensors: tensors.pop(name)))


def test_a_server_that_keeps_its_packed_copy_of_tied_embeddings_is_caught(server, attach, monkeypatch):
    monkeypatch.setattr("ratchet.engines.vllm.weight_files._add_tied_head", lambda *_: None)
    with pytest.raises(RatchetError, match="output layer does not change"):
        attach(server)


def test_a_server_without_checksums_gets_a_warning_and_a_check_of_its_answers(server, attach, served, other, caplog):
    answers = dict.fromkeys(["/weight_checker", "/weight_info", "/update_weight_version"], 404)
    with vllm.proxy(server, lambda path, body: answers.get(path)) as url:
        sampler = attach(url)
        sampler.load(other)
        assert caplog.text.count("has no /weight_checker") == 1
        attach(server)  # as a restart would, this puts the starting model back
        assert_same(samples(sampler), samples(attach(None, other)))
        answers["/collective_rpc"] = 200
        with pytest.raises(RatchetError, match="output layer does not change"):
            sampler.load(served)


def test_the_loss_of_the_smallest_update_is_noticed(server, attach, served, tmp_path):
    sampler = attach(server)
    sampler.load(nudged(served, tmp_path / "new"))
    [real] = sampler._engine._servers
    held = real.checksums()
    attach(server)
    assert real.checksums() != held
    samples(sampler)
    assert real.checksums() == held


def test_a_single_stage_refuses_a_server_that_a_run_left_its_weights_in(server, attach, other):
    attach(server).load(other)
    with pytest.raises(InputError, match="holds the weights of a run"):
        attach(server, in_loop=False)


def test_a_load_that_fails_names_the_setting(server, attach):
    with (
        vllm.proxy(server, lambda path, body: 500 if path == "/collective_rpc" else None) as url,
        pytest.raises(InputError, match="weights_folder"),
    ):
        attach(url)


def test_a_server_that_lost_its_weights_gets_them_again(server, attach, served, other):
    sampler = attach(server)
    sampler.load(other)
    attach(server)  # as a restart would, this puts the starting model back
    assert_same(samples(sampler), samples(attach(None, other)))


def test_a_restart_is_noticed_while_the_flow_keeps_the_sampler_waiting(server, attach, served, other):
    sampler = attach(server, concurrency=1)
    sampler.load(other)
    outcomes = sampler.sample([DRAWS[:2], DRAWS[2:], DRAWS[:2], DRAWS[2:]], GREEDY, 0)
    next(outcomes)
    wait_for(lambda: not sampler._engine._in_flight)  # what was sent ahead has been answered
    attach(server)
    assert_same([each for outcome in outcomes for each in outcome.kept][-3:], samples(attach(None, other)))


def test_sampling_follows_the_recipe_and_the_seeds_alone(server, attach):
    sampler, sampling = attach(server), Sampling(n=24, max_new_tokens=4)
    found = samples(sampler, sampling, DRAWS[:1])
    assert {"1", "2", "3"} <= {each.response for each in found}
    assert all(each.token_ids[-1] == models.END for each in found if each.finished)
    assert [each.token_ids for each in samples(attach(server, concurrency=2), sampling, DRAWS[:1])] == [
        each.token_ids for each in found
    ]
    # This server's log-probs are before temperature, and are not passed off as ours.
    assert samples(sampler, Sampling(n=1, temperature=0.5, max_new_tokens=4))[0].logprobs is None


def test_stop_texts_and_penalties_act_as_in_the_transformers_engine(server, attach, other):
    sampler, embedded = attach(server), attach(None, other)
    sampler.load(other)
    text = next(each.response for each in samples(embedded) if any(c.isascii() for c in each.response[1:]))
    stop = next(c for c in text[1:] if c.isascii())
    for change in ({"stop": [stop]}, {"repetition_penalty": 1.5}):
        sampling = GREEDY.model_copy(update=change)
        assert samples(embedded, sampling) != samples(embedded)
        assert_same(samples(sampler, sampling), samples(embedded, sampling))


@pytest.mark.parametrize("template", [None, "qwen3"])
def test_over_three_turns_the_trainer_has_the_servers_logprobs(server, attach, served, other, tmp_path, template):
    write_code(PICKS, "picks.py")
    data = {"chat_template": (TEMPLATES / "qwen3.jinja").read_text(), "chat_template_args": {"enable_thinking": False}}
    generate = {"engine": "vllm", "vllm": {"url": server}, "environment": "picks.py:Picks", "max_new_tokens": 4}
    recipe = settings(device="cpu", generate=generate, data=data if template else {})
    sampler = Sampler(recipe, served, tmp_path, 1, False, True)
    sampler.load(other)
    played = samples(sampler, recipe.generate, [draw("Hi", each, row={"again": each}) for each in range(3)])
    sampler.close()
    assert {sample.turns for sample in played} == {3}
    assert gap_to_the_trainer(other.path, sampler._chat, played) < 1e-3


def test_an_end_token_that_the_server_does_not_know_finishes_an_answer(server, attach):
    sampler = attach(server)
    [one] = sampler._chat.encode("1")
    sampler._chat.end_ids.append(one)
    [found] = samples(sampler, GREEDY, DRAWS[:1])
    assert (found.token_ids, found.response, found.finish_reason) == ([one], "", "stop")


def test_requests_stay_in_flight_across_shards_within_the_limit(server, attach):
    lock, flying, most = threading.Lock(), Counter(), Counter()

    def watch(path, body):
        if "seed" in body:
            with lock:
                flying["now"] += 1
                most["ever"] = max(most["ever"], flying["now"])
            time.sleep(0.3)
            with lock:
                flying["now"] -= 1

    with vllm.proxy(server, watch) as url:
        assert len(samples(attach(url, concurrency=5), GREEDY, [draw(number=number) for number in range(15)])) == 15
    assert most["ever"] == 5


def test_only_the_answers_that_failed_are_asked_for_again(server, attach):
    asked, faults = Counter(), [503, 429, "silence"]

    def misbehave(path, body):
        if "seed" in body:
            asked[body["seed"]] += 1
            fault = faults.pop() if faults else None
            return time.sleep(9) or 500 if fault == "silence" else fault
        return None

    sampling = Sampling(n=4, max_new_tokens=4)
    expected = samples(attach(server), sampling)
    with vllm.proxy(server, misbehave) as url:
        assert_same(samples(attach(url, request_timeout=8), sampling), expected)
    assert sorted(asked.values()) == [1] * 9 + [2] * 3


def test_a_request_that_always_fails_ends_the_stage(server, attach, monkeypatch):
    monkeypatch.setattr("ratchet.engines.vllm.pool.ATTEMPTS", 2)
    with vllm.proxy(server, lambda path, body: 500 if "seed" in body else None) as url:
        sampler = attach(url)
        with pytest.raises(RatchetError, match=r"500.*failed 2 times"):
            samples(sampler)


def test_a_sleeping_server_answers_again_once_woken(server, attach):
    sampler = attach(server)
    before, [real] = samples(sampler), sampler._engine._servers
    real.sleep()
    assert httpx.get(f"{server}/is_sleeping").json() == {"is_sleeping": True}
    try:
        with pytest.raises(InputError, match="is asleep"):
            attach(server)
    finally:
        real.wake()
    assert_same(samples(sampler), before)


def test_a_server_with_a_lower_limit_on_answers_is_refused(server, attach, monkeypatch):
    sampler = attach(server)
    [real] = sampler._engine._servers
    complete = real.complete
    monkeypatch.setattr(real, "complete", lambda *given, **rest: complete(*given, **rest | {"max_tokens": 1}))
    with pytest.raises(InputError, match="cuts answers off at 1 tokens, though 12"):
        samples(sampler, GREEDY, DRAWS[:1])


def test_the_wrong_model_or_key_is_refused(server, attach, other, monkeypatch):
    with pytest.raises(InputError, match=r"serves .*model, not .*other"):
        attach(server, other)
    monkeypatch.setenv("VLLM_API_KEY", "wrong")
    with pytest.raises(InputError, match="refuses the key"):
        attach(server)


def test_a_key_is_taken_without_its_line_end_and_never_quoted(server, attach, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", f"{vllm.KEY}\n")
    assert samples(attach(server))
    monkeypatch.setenv("VLLM_API_KEY", f"{vllm.KEY}\nmore")
    with pytest.raises(InputError, match="cannot be sent") as error:
        attach(server)
    assert vllm.KEY not in str(error.value)


def test_a_server_with_fixed_weights_serves_single_stages_but_no_loop(server, attach, cli, recipe, served):
    attach(server)
    with vllm.proxy(server, lambda path, body: None if path.startswith(("/v1/", "/health")) else 404) as url:
        options = ["--set", f"generate={{engine: vllm, max_new_tokens: 4, vllm: {{url: '{url}/v1'}}}}"]
        assert "not a loop" in cli("check", recipe, "--set", f"model={served.name}", *options, code=2).err
        cli("generate", "valid.jsonl", "--model", served.name, "-o", "out.jsonl", *options)
    assert len(read_rows("out.jsonl")) == 48


def test_a_loop_through_a_block_rejects_a_candidate_and_leaks_no_key(server, cli, recipe, served, prefect, tmp_path):
    InferenceEndpoint(url=server, api_key=vllm.KEY).save("shared", overwrite=True)
    Path("shared").mkdir()
    engine = [f"model={served.name}", "generate.engine=vllm", "generate.vllm={block: shared, weights_folder: ./shared}"]
    ruinous = [*engine, "train.learning_rate=1", "evaluate.gate=improve"]
    shown = cli("run", recipe, *(f"--set={each}" for each in ruinous))
    run, untrained = open_run("demo"), run_recipe(recipe, name="still", overrides=[*engine, "train.learning_rate=0"])
    assert [iteration["accepted"] for iteration in run.status()["iterations"]] == [False, False]
    assert run.table("samples", 2)["token_ids"] == untrained.table("samples", 2)["token_ids"]
    assert not list(Path("shared").iterdir())
    in_prefect = "".join(httpx.post(f"{prefect}/{what}/filter").text for what in ("flow_runs", "logs"))
    assert vllm.KEY not in shown.out + shown.err + in_prefect
    assert not any(vllm.KEY.encode() in content for content in snapshot("runs").values())


def test_a_judge_gets_the_same_verdicts_from_the_chat_route_as_from_its_own_engine(server, served, monkeypatch):
    judge = {"kind": "judge", "model": served.name, "template": "Pick {response}", "max_new_tokens": 4}
    remote, answers = judge | {"url": f"{server}/v1"}, [sample("123"), sample("456")]
    with pytest.raises(InputError, match="JUDGE_API_KEY"):
        scored(answers, remote)
    monkeypatch.setenv("JUDGE_API_KEY", vllm.KEY)
    with pytest.raises(InputError, match="has a model 'other'"):
        scored(answers, remote | {"model": "other"})
    *found, long = scored([*answers, sample("x" * 300)], remote)
    assert [each.reasoning for each in found] == [each.reasoning for each in scored(answers, judge)]
    assert long.unscored.startswith("too_long")


def test_a_teacher_on_the_server_gives_the_logprobs_of_each_call(server, attach, served, tmp_path, monkeypatch):
    monkeypatch.setenv("TEACHER_API_KEY", vllm.KEY)
    attach(server)  # which gives it its own weights back

    def teacher(url, student=served, model=served.name):
        return TeacherScorer(settings(teacher={"model": model, "url": url}), None, student, tmp_path, 0, False)

    faults, model = [], AutoModelForCausalLM.from_pretrained(served.path)
    with vllm.proxy(server, lambda *_: faults.pop() if faults else None) as url:
        (scorer := teacher(f"{url}/v1")).unpark()
        faults.append(503)
        *found, long = scorer.logprobs([*distilling.examples(), Example([5] * 250, [6] * 6)])
    assert (long, faults) == (None, [])
    for logprobs, calls in zip(found, distilling.EPISODES, strict=True):
        assert logprobs == pytest.approx(distilling.one_by_one(model, calls).tolist(), abs=1e-3)

    with pytest.raises(InputError, match="another vocabulary"):
        teacher(server, locate_model(str(models.with_ids_swapped(shutil.copytree(served.path, tmp_path / "odd")))))
    with pytest.raises(InputError, match=r"name it in teacher\.model"):
        teacher(server, model="bigger")
    with (
        vllm.proxy(server, lambda path, _: None if path.startswith("/v1/") else 404) as url,
        pytest.raises(InputError, match="must be a vLLM server"),
    ):
        teacher(url)


def test_a_teacher_writes_the_same_on_the_chat_route_as_in_a_worker(server, attach, served, recipe, bare, monkeypatch):
    monkeypatch.setenv("TEACHER_API_KEY", vllm.KEY)
    attach(server)
    local = [
        "iterations=1",
        "generate={by: teacher, n: 1, max_new_tokens: 6}",
        "select={}",
        f"teacher.model={served.name}",
        "teacher.temperature=0",
    ]
    runs = (
        run_recipe(recipe, overrides=local),
        run_recipe(
            recipe,
            name="far",
            overrides=[*local, f"teacher.url={server}/v1", "teacher.extra_body.repetition_penalty=1"],
        ),
    )
    assert runs[0].table("samples").to_pylist() == runs[1].table("samples").to_pylist()
    near, far = (run.status()["iterations"][0]["stages"]["generate"]["teacher"] for run in runs)
    assert near == far and near["completion_tokens"] == 24


def test_grpo_refuses_a_server_whose_logprobs_are_before_temperature(server, attach, cli, recipe, served, prefect):
    grpo = ["select={method: groups}", "train.loss=grpo", "generate.temperature=0.8"]
    overrides = [f"model={served.name}", "generate.engine=vllm", f"generate.vllm.url={server}", *grpo]
    assert "--logprobs-mode" in cli("run", recipe, *(f"--set={each}" for each in overrides), code=2).err
    assert not open_run("demo").table("samples")
