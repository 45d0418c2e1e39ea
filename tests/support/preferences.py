"""Pairs as text, for training reward models: of one turn, after several, and differing in several."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from ratchet.store.location import open_store
from tests.support import oracles
from tests.support.data import sample, settings


def turns(*texts, first="user"):
    roles = ["user", "assistant"] if first == "user" else ["assistant", "user"]
    return [{"role": roles[place % 2], "content": text} for place, text in enumerate(texts)]


SAMPLES = [
    sample("Yes, gladly", 0, k=0, beats=[2, 3]),
    sample("Yes, though it is a rather longer answer", 0, k=1, beats=[2]),
    sample("No", 0, k=2),
    sample("Yes", 0, k=3, finish_reason="length"),
    sample("Nine", 1, k=0, prompt=turns("2 + 3?", "5", "And 5 more?")),
    sample("Ten", 1, k=1, prompt=turns("2 + 3?", "5", "And 5 more?"), beats=[0]),
    sample("Paris", 2, k=0, transcript=turns("Of what?", "France", "Paris", first="assistant"), beats=[1]),
    sample("Rome", 2, k=1),
]
PAIRS = [(one, other) for one in SAMPLES for other in SAMPLES if one.draw == other.draw and other.k in one.beats]


def conversation(each):
    return each.messages + (each.transcript or turns(each.response, first="assistant"))


def recipe(*overrides, **train):
    defaults = {"loss": "reward", "reward": {"center_weight": 0.1}, "max_grad_norm": None}
    return settings(*overrides, device="cpu", train=defaults | train)


@torch.no_grad()
def scores_of(folder, samples=SAMPLES):
    """As anyone would get them from transformers, in one padded batch."""
    model, words = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    inputs = words.apply_chat_template([conversation(each) for each in samples], padding=True, return_tensors="pt")
    return model(**inputs).logits[:, 0].tolist()


def margins_of(folder):
    scores = dict(zip((each.place for each in SAMPLES), scores_of(folder), strict=True))
    return [scores[one.place] - scores[other.place] for one, other in PAIRS]


def assert_agrees_with_trl(trainer, folder):
    """On a trainer with the settings of `recipe`. TRL starts from its export, so both have the same new head."""
    trainer.save_model(folder / "before")
    rows = [{"chosen": conversation(one), "rejected": conversation(other)} for one, other in PAIRS]
    loss, gradient, metrics = oracles.trl_reward(folder / "before", rows, center_rewards_coefficient=0.1)
    assert trainer.begin(SAMPLES, 0, 0).steps == 1
    step, found = oracles.with_gradient(trainer.step(0), trainer, open_store("store"))
    oracles.assert_agree((step, found), (loss, gradient, metrics))
    assert [step.figures["accuracy"], step.figures["margin"]] == pytest.approx(
        [metrics["accuracy"], metrics["margin"]], abs=1e-5
    )
