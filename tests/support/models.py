"""Tiny models that are built in seconds."""

import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

START, END, TURN, OTHER_END = range(4)
TEMPLATE = (
    "<s>{% for message in messages %}<turn>{{ message.role[0] }}:"
    "{{ message.content.split('</think>')[-1] }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>a:{% endif %}"
)


def tokenizer(template=TEMPLATE):
    """One token a byte. It adds a start token, pads with the end token, and its template strips reasoning."""
    special = ["<s>", "<end>", "<turn>", "<other_end>"]
    vocabulary = {token: id for id, token in enumerate(special + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.add_special_tokens(special)
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", START)])
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="<end>", pad_token="<end>", chat_template=template
    )


def random_model(kind="llama", auto_class=AutoModelForCausalLM, seed=0, **settings):
    torch.manual_seed(seed)
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 256}
    if kind != "gpt2":
        shape |= {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}
    tokens = {"vocab_size": 260, "bos_token_id": START, "eos_token_id": END, "pad_token_id": END}
    return auto_class.from_config(AutoConfig.for_model(kind, **shape | tokens | settings)).eval()


def save(model, folder, template=TEMPLATE):
    model.save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return folder


def with_ids_swapped(folder):
    """Gives a saved model another vocabulary, in which 1 and 2 have each other's ids."""
    core = json.loads((folder / "tokenizer.json").read_text())
    ids = core["model"]["vocab"]
    ids["1"], ids["2"] = ids["2"], ids["1"]
    (folder / "tokenizer.json").write_text(json.dumps(core))
    return folder


def guesser_of_2(folder):
    """The saved guesser with 1 and 2 swapped: its likeliest answer is 2."""
    model, ids = AutoModelForCausalLM.from_pretrained(folder), tokenizer().convert_tokens_to_ids(["1", "2"])
    table = model.get_input_embeddings().weight.data
    table[ids] = table[ids[::-1]]
    return model


def guesser():
    """Answers "Pick N" with a digit: 1 half of the time, else 2 or 3. Greedy, it always says 1."""
    model, words, chance = random_model(tie_word_embeddings=True, head_dim=32), tokenizer(), random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for step in range(120):
        optimizer.param_groups[0]["lr"] = 1e-2 * (1 - step / 120)
        texts = [f"<s><turn>u:Pick {chance.randrange(100, 999)}<end><turn>a:{digit}<end>" for digit in "1123" * 2]
        ids = torch.tensor(words(texts, add_special_tokens=False).input_ids)
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model
