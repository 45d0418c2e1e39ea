"""Rows of each kind that `init` knows, and a model that is now and then right about all of them."""

import json

import torch

from tests.support import models

PROGRAM = "def f():\n    return 2"
ANSWERS = ["2", "B", "Paris", '{"a": 2}', PROGRAM]


def turns(*texts, roles=("user", "assistant"), keys=("role", "content")):
    return [dict(zip(keys, (roles[place % 2], text), strict=True)) for place, text in enumerate(texts)]


KINDS = {
    "numbers": lambda n: {"question": f"What is {n + 2} - {n}?", "answer": 2},
    "words": lambda n: {"question": f"Where is house {n}?", "answer": "Paris"},
    "choices": lambda n: {"question": f"What colour is leaf {n}?", "choices": ["red", "green"], "answer": "B"},
    "json": lambda n: {"question": f"Box {n} has a = 2.", "answer": {"a": 2}},
    "code": lambda n: {"text": f"Return two, task {n}.", "code": PROGRAM, "test_list": ["assert f() == 2"]},
    "conversations": lambda n: {"messages": turns(f"Hi {n}", "Hello", "Bye", "Goodbye")},
    "pairs": lambda n: {"prompt": f"Hi {n}", "chosen": "Hello", "rejected": "Go away"},
}


def all_rounder(folder):
    """Whatever it is asked, it writes one of `ANSWERS`, each of which is a token, and ends."""
    words = models.tokenizer()
    words.add_tokens(ANSWERS)
    ids = words.convert_tokens_to_ids(ANSWERS)
    model = models.random_model(vocab_size=len(words), max_position_embeddings=1024, num_hidden_layers=1)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if any(part in name for part in ("o_proj", "down_proj", "embed", "lm_head")):
                weight.zero_()
        embeddings, head = model.get_input_embeddings().weight, model.lm_head.weight
        embeddings[:, 0], embeddings[ids, 0], embeddings[ids, 1] = 1, 0, 1
        head[ids, 0] = head[models.END, 1] = 4
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def without_a_template(folder):
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": None}))
    return folder
