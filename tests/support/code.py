"""Scoring programs, in this process."""

from ratchet.recipe.rewards import CodeReward
from ratchet.recipe.sandbox import SandboxSettings
from ratchet.records import Sample
from ratchet.score.code.reward import CodeVerifier


def response_to(row, response, **fields):
    prompt = row.get("prompt", "Write it.")
    return Sample(prompt_id="a:0", source="a", prompt=prompt, row=row, response=response, **fields)


def verifier(sandbox=None, **settings):
    return CodeVerifier(CodeReward(kind="code", **settings), SandboxSettings(**sandbox or {}))


def scores(row, *responses, **settings):
    """Each one's value, or why it has none."""
    results = verifier(**settings).score([response_to(row, response) for response in responses])
    return [each.unscored or each.value for each in results]
