"""An iteration that trained on `select.fixed` alone is not shown as having learnt from its answers."""

from dataclasses import replace

import pytest

from ratchet import run_recipe
from tests.report.reading import report
from tests.support import stand_in
from tests.support.data import write_rows


@pytest.mark.parametrize("reason", ["below_min_reward", "mostly_cut_off"])
def test_it_is_said_in_the_status_and_the_report(cli, stand_in_recipe, monkeypatch, reason):
    def cut_off(*arguments, sample=stand_in.Sampler.sample):
        for outcome in sample(*arguments):
            yield replace(outcome, kept=[replace(s, finish_reason="length" if s.k else "stop") for s in outcome.kept])

    if reason == "mostly_cut_off":
        monkeypatch.setattr(stand_in.Sampler, "sample", cut_off)
    write_rows("fixed.jsonl", [{"prompt": "Say 1", "response": "2"}])
    minimum = ["select.min_reward=2"] if reason == "below_min_reward" else []
    run = run_recipe(
        stand_in_recipe, overrides=["select={fixed: [fixed.jsonl], max_cut_off: 0.5}", "iterations=1", *minimum]
    )

    stage = run.status()["iterations"][0]["stages"]["train"]
    assert stage["fixed_only"] and "buffer" not in stage
    assert not run.samples(kept=True).read_all() and run.samples(reason=reason).read_all()
    assert "select.fixed alone" in cli("status", "demo").out
    page = report("demo")
    assert "Only the fixed examples were trained on in iteration 1." in page and "Trained on " not in page
