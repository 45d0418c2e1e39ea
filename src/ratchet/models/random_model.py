"""A Llama of random weights, with a tokenizer of made-up words, for trials that must need no download."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from ratchet.models.device import Placement

_TEMPLATE = (
    "{% for message in messages %}<turn> {{ message.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<turn>{% endif %}"
)


def save_random_model(folder: Path, width: int, layers: int, placement: Placement) -> None:
    """At a `width` of 4096 its layers are those of Llama 3 8B. The word `wN` has the id N, from 3 on."""
    special, head_dim = ["<unknown>", "<end>", "<turn>"], 128 if width >= 1024 else 64
    words = special + [f"w{id}" for id in range(len(special), 4 * width)]
    core = Tokenizer(models.WordLevel({word: id for id, word in enumerate(words)}, special[0]))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens(special)
    named = {"unk_token": special[0], "eos_token": special[1], "pad_token": special[1]}
    PreTrainedTokenizerFast(tokenizer_object=core, chat_template=_TEMPLATE, **named).save_pretrained(folder)
    config = LlamaConfig(
        vocab_size=len(words),
        hidden_size=width,
        intermediate_size=width * 7 // 2,
        num_hidden_layers=layers,
        num_attention_heads=width // head_dim,
        num_key_value_heads=max(width // head_dim // 4, 2),
        max_position_embeddings=1024,
        # At every width the logits then spread by about 1, so that a wrong computation shows in the log-probs.
        initializer_range=1.28 * width**-0.5,
        bos_token_id=2,
        eos_token_id=1,
    )
    torch.manual_seed(0)
    with placement.device:
        AutoModelForCausalLM.from_config(config, dtype=placement.dtype).save_pretrained(folder)
