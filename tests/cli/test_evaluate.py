"""`ratchet evaluate` saves its responses, resumes, and compares two models with the gate's test."""

import json
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from ratchet.errors import RatchetError
from ratchet.offline import generate
from ratchet.records import Outcome, Sample
from tests.support.data import read_rows, write_rows

pytestmark = pytest.mark.usefixtures("inline")


@pytest.fixture
def evaluate(cli, monkeypatch):
    """A model named `m30` is right on the first 30 of 100 prompts. Sampling fails after `evaluate.lasts` draws."""
    write_rows("in.jsonl", [{"prompt": f"Pick {number}", "answer": "2", "mine": number} for number in range(100)])

    def locate(model, *_):
        return {model: SimpleNamespace(digest=lambda: model)}

    @contextmanager
    def start_workers(recipe, *_):
        def sample(job):
            for shard in job.shards:
                if len(run.sampled) == run.lasts:
                    raise RatchetError("The sampler is gone.")
                run.sampled += [(recipe.model, each.draw) for each in shard]
                yield Outcome([Sample(**vars(each), response=str(1 + (each.draw < right))) for each in shard])

        right = int(Path(recipe.model).name[1:])
        assert not run.is_loaded
        run.is_loaded = True
        try:
            yield SimpleNamespace(sampler=SimpleNamespace(sample=sample))
        finally:
            run.is_loaded = False

    def run(model, *more, reward="regex:2", lasts=None, code=0):
        run.sampled, run.lasts, run.is_loaded = [], lasts, False
        settings = f"--model={model}", f"--reward={reward}", "--set=generate.shard_size=50"
        return cli("evaluate", "in.jsonl", *settings, *more, code=code)

    monkeypatch.setattr(generate, "start_workers", start_workers)
    monkeypatch.setattr(generate, "load_sampler", lambda *_: None)
    monkeypatch.setattr(generate, "locate_models", locate)
    monkeypatch.setattr("ratchet.offline.evaluate._check_early", lambda *_: None)
    return run


@pytest.mark.parametrize(
    ("right", "risk", "verdict", "has_forecast"),
    [
        (50, 0.05, "better", False),
        (10, 0.05, "worse", False),
        (34, 0.05, "undecided", True),
        (26, 0.05, "undecided", True),
        (34, 0.3, "better", False),
        (30, 0.05, "undecided", False),
    ],
)
def test_two_models_are_compared_prompt_by_prompt(evaluate, right, risk, verdict, has_forecast):
    figures = json.loads(evaluate(f"m{right}", "--against=m30", f"--set=evaluate.risk={risk}", "--json").out)
    found = figures["comparison"]
    assert (figures["reward"], figures["against"]["reward"]) == (right / 100, 0.3)
    assert found["gain"] == pytest.approx((right - 30) / 100)
    assert (found["verdict"], bool(found["more_prompts"])) == (verdict, has_forecast)


def test_a_comparison_is_put_into_words(evaluate):
    shown = evaluate("m34", "--against=m30").out
    assert "The gain of m34 over m30 is +0.040 (95% interval +0.001 to +0.079) on 100 prompts." in shown
    assert "m34 is neither proven better nor shown worse, at a risk of 0.05. If the gain holds, about" in shown


def test_a_folder_here_is_not_taken_for_a_hub_name(evaluate):
    Path("m30").mkdir()
    assert json.loads(evaluate("m34", "--against=m30", "--json").out)["against"]["model"] == str(Path.cwd() / "m30")


def test_a_stopped_comparison_samples_only_the_rest_even_under_another_reward(evaluate):
    whole = evaluate("m50", "--against=m30", "-o", "whole.jsonl").out
    evaluate("m50", "--against=m30", "-o", "out.jsonl", reward="regex:1", lasts=150, code=1)
    assert evaluate("m50", "--against=m30", "-o", "out.jsonl").out == whole
    assert evaluate.sampled == [("m30", draw) for draw in range(50, 100)]
    assert Path("out.jsonl").read_bytes() == Path("whole.jsonl").read_bytes()
    assert [row["model"] for row in read_rows("out.jsonl")] == ["m50"] * 100 + ["m30"] * 100
    assert not list(Path().glob(".*.shards"))


@pytest.mark.parametrize("saved", ["out.jsonl", "out.parquet"])
def test_saved_responses_can_be_selected_from(evaluate, cli, saved):
    evaluate("m30", "-o", saved)
    cli("select", saved, "-o", "kept.jsonl", "--set=select.min_reward=1")
    assert [(row["mine"], row["response"]) for row in read_rows("kept.jsonl")] == [(n, "2") for n in range(30)]


def test_what_would_void_the_test_is_pointed_out(evaluate):
    assert "evaluate.risk is ignored without --against" in evaluate("m30", "--set=evaluate.risk=0.1").err
    attached = "--set=generate.engine=vllm", "--set=generate.vllm.url=http://127.0.0.1:1"
    assert "would answer for both" in evaluate("m50", "--against=m30", *attached, code=2).err
    write_rows("in.jsonl", [{"prompt": "Pick"}] * 3)
    assert "2 of the prompts repeat an earlier one" in evaluate("m50", "--against=m30").err


@pytest.mark.slow
def test_both_models_get_the_same_seeds_and_a_wrong_name_is_found_first(cli, tiny_model):
    write_rows("in.jsonl", [{"prompt": f"Pick {number}"} for number in range(4)])
    command = "evaluate", "in.jsonl", f"--model={tiny_model}", "--reward=regex:2", "-o", "out.jsonl"
    settings = "--set=evaluate={n: 2, max_new_tokens: 4}"
    cli(*command, settings, "--against=./absent", code=2)
    assert not list(Path().glob(".*.shards"))
    cli(*command, settings, f"--against={tiny_model}")
    responses = [row["response"] for row in read_rows("out.jsonl")]
    assert responses[:8] == responses[8:]
    assert responses[::2] != responses[1::2]  # so they were sampled, and not greedy
