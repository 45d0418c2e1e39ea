"""A whole run with an agent, and how its episodes are shown."""

import json
from pathlib import Path

import pytest

from ratchet import run_recipe
from tests.support.episodes import write_code

pytestmark = pytest.mark.slow

AGENT = """
from openai import OpenAI

def solve(base_url, api_key, model, messages):
    client = OpenAI(base_url=base_url, api_key=api_key)
    first = client.chat.completions.create(model=model, messages=messages).choices[0].message
    again = [*messages, first, {"role": "user", "content": "<b>Pick 9"}]
    second = client.chat.completions.create(model=model, messages=again).choices[0].message
    return [first.content, second.content].count("2") / 2
"""
PLAYS = ["generate.agent=agent.py:solve", "score.rewards=[{kind: environment}]", "select.min_reward=0.5"]


def test_a_run_trains_an_agent_and_shows_its_transcripts_as_text(bare, cli, recipe):
    write_code(AGENT, "agent.py")
    run = run_recipe(recipe, overrides=[*PLAYS, "iterations=1", "evaluate.gate=off"], store="runs")
    stages = json.loads(cli("status", "demo", "--store=runs", "--json").out)["iterations"][0]["stages"]
    assert [stages["generate"][name] for name in ("episodes", "turns", "tool_calls", "tool_errors")] == [48, 96, 0, 0]
    assert sum(stages["generate"]["endings"].values()) == 48
    assert stages["train"]["state"] == "complete" and run.table("examples")
    assert "1 48 2.00 0.00 0.00" in " ".join(cli("status", "demo", "--store=runs").out.split())

    rows = list(map(json.loads, cli("samples", "demo", "--store=runs", "--json").out.splitlines()))
    for row in rows:
        first, asked, second = (message["content"] for message in row["transcript"])
        assert (row["turns"], asked, row["reward"]) == (2, "<b>Pick 9", [first, second].count("2") / 2)
    shown = cli("samples", "demo", "--store=runs", "--limit=1").out
    assert "  user      | <b>Pick 9\n  assistant |" in shown and "2 turns" in shown

    cli("report", "demo", "--store=runs", "-o", "report.html")
    assert "&lt;b&gt;Pick 9" in (page := Path("report.html").read_text()) and "<b>Pick 9" not in page


def test_check_tries_the_agent_and_refuses_what_does_not_fit(inline, cli, recipe):
    def said(*more, code=0):
        result = cli("check", recipe, *(f"--set={each}" for each in (*PLAYS, *more)), code=code)
        return " ".join((result.out + result.err).split())

    write_code(AGENT, "agent.py")
    assert "The reward that the agent returns is ignored" in said("score.rewards=[{kind: math}]")
    assert "runs its own tools" in said("generate.tools=[python]", code=2)
    write_code("def solve(url): ...", "agent.py")
    assert "It can take keywords from: base_url, api_key, model, row" in said(code=2)
