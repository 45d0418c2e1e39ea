"""Episodes whose replies are given, so that a test can make the model do anything."""

import json
import textwrap
from collections import deque
from importlib.util import find_spec
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from ratchet.calls import to_calls
from ratchet.engines.protocol import Completion, Engine
from ratchet.generate.episodes import Episodes
from ratchet.models.chat import ChatFormat
from ratchet.models.locate import locate_model
from ratchet.train.examples import to_examples
from ratchet.train.logprobs import outputs
from tests.support import models
from tests.support.data import draw, settings, write_rows

TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")
QWEN_TOKENS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]


def qwen_like(folder, **config):
    """Random weights under Qwen3's template and control tokens."""
    words = models.tokenizer((TEMPLATES / "qwen3.jinja").read_text())
    words.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    words.add_tokens(QWEN_TOKENS)
    models.random_model(vocab_size=len(words), max_position_embeddings=4096, **config).save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def write_code(text, name="code.py"):
    Path(name).write_text(textwrap.dedent(text))


class Replies(Engine):
    """`script(text)` gives the reply to an input."""

    def __init__(self, chat, script):
        super().__init__()
        self._chat, self._script, self._jobs = chat, script, deque()

    def _start(self, jobs):
        self._jobs += jobs

    def _step(self):
        if not self._jobs:
            self._wait_for_news()
            return
        request = (job := self._jobs.popleft()).request
        ids = self._chat.answer_ids(self._script(self._chat.decode(request.token_ids)), finished=True)
        ids, ending = (ids, "stop") if len(ids) <= request.max_tokens else (ids[: request.max_tokens], "length")
        job.finish(Completion(ids, [-1.0] * len(ids), ending))


class Table:
    """Plays a model's episodes under these settings of `generate`."""

    def __init__(self, model, **generate):
        self.chat = ChatFormat(locate_model(str(model)), settings(generate={"n": 1} | generate))
        self.episodes = Episodes(self.chat)

    def shards(self, script, shards):
        return self.episodes.play(shards, Replies(self.chat, script), self.chat.recipe.generate, 0)

    def play(self, *replies, **fields):
        replies = iter(replies)
        [outcome] = self.shards(lambda _: next(replies), [[draw(**fields)]])
        return outcome.kept[0]

    def seen(self, sample):
        """The text of each call's input."""
        return [self.chat.decode(ids) for ids, _ in to_calls(sample.prompt_token_ids, sample.token_ids, sample.calls)]


PICKS = """
import os, pathlib, time

class Picks:
    \"\"\"Three picks, of which each 2 earns a third.\"\"\"

    def reset(self, again, **row):
        self.again, self.left = again, 3
        if trouble := os.environ.get("TROUBLE"):
            exec(pathlib.Path(trouble).read_text())

    def step(self, reply):
        self.left -= 1
        return f"Pick {self.again}", (reply == "2") / 3, not self.left
"""
PLAYS_PICKS = ["generate.environment=picks.py:Picks", "score.rewards=[{kind: environment}]", "select.min_reward=0.3"]


def write_picks():
    """For the recipe of `write_recipe`. All rows have one prompt, and differ only in what the environment reads."""
    write_code(PICKS, "picks.py")
    for name, numbers in {"train": range(100, 130), "valid": range(200, 206)}.items():
        write_rows(f"{name}.jsonl", [{"prompt": "Pick 555", "again": number} for number in numbers])


def gap_to_the_trainer(model, chat, samples):
    """The largest difference between a log-prob of the sampler's and the trainer's."""
    examples, left_out = to_examples(samples, chat)
    assert not left_out
    with torch.no_grad():
        found = outputs(AutoModelForCausalLM.from_pretrained(model), examples, torch.device("cpu"), packed=True)
    pairs = zip(found, samples, strict=True)
    return max((own.logprobs - torch.tensor(sample.logprobs)).abs().max().item() for own, sample in pairs)


ADDS = '''
def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: One.
        b: The other.
    """
    return a + b
'''


def with_scripted_sampler(monkeypatch, script):
    """From now on samplers in this process reply with `script(text)`, whatever their weights."""
    for name in ("load", "park", "unpark", "close"):
        monkeypatch.setattr(Replies, name, lambda *_: None, raising=False)
    monkeypatch.setattr("ratchet.roles.sampler.build_engine", lambda chat, *_: Replies(chat, script))
