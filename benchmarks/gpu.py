"""python -m benchmarks.gpu FOLDER ROW: the engine, the trainer and a whole run on one GPU, beside their peers.

The models have published shapes and random weights, so this needs no network and says nothing about learning.
"""

import gc
import json
import random
import subprocess
import sys
import tempfile
import time
from enum import StrEnum
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Annotated

import torch
import typer
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2Config

from ratchet.models.locate import locate_model
from ratchet.recipe import Recipe
from ratchet.records import Draw, Sample
from ratchet.roles.sampler import Sampler
from ratchet.roles.trainer import Trainer
from ratchet.store.location import open_store

DEVICE, WORDS = "cuda", 151_936
SHAPE = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
QWEN = {"1.5B": (1536, 8960, 28, 12, 2), "7B": (3584, 18944, 28, 28, 4)}
ENDS = list(range(WORDS // 200))
"""A random model draws one of these every 200 tokens, so its responses differ in length."""
PROMPT_TOKENS, NEW_TOKENS, GROUP, BATCH, STEPS = 200, 256, 8, 64, 3


def model_folder(folder, size="1.5B"):
    if not (path := folder / size).exists():
        config = Qwen2Config(
            vocab_size=WORDS, tie_word_embeddings=size != "7B", **dict(zip(SHAPE, QWEN[size], strict=True))
        )
        with torch.device(DEVICE):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.generation_config.eos_token_id = ENDS
        model.save_pretrained(path)
        core = Tokenizer(models.WordLevel({f"w{number}": number for number in range(WORDS)}, "w1"))
        core.pre_tokenizer = pre_tokenizers.Whitespace()
        template = "{% for each in messages %}{{ each.content }} w0 {% endfor %}"
        words = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="w0", pad_token="w0", chat_template=template)
        words.save_pretrained(path)
        # Otherwise the model's type would choose Qwen's own kind of tokenizer.
        config = json.loads((path / "config.json").read_text()) | {"tokenizer_class": "TokenizersBackend"}
        (path / "config.json").write_text(json.dumps(config))
    return locate_model(str(path))


def ids(chance, count):
    return [chance.randrange(len(ENDS), WORDS) for _ in range(count)]


def text(chance):
    return " ".join(f"w{each}" for each in ids(chance, PROMPT_TOKENS - 1))


def timed(work, *arguments, **keywords):
    torch.cuda.synchronize()
    started = time.perf_counter()
    result = work(*arguments, **keywords)
    torch.cuda.synchronize()
    return result, time.perf_counter() - started


def clear():
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def show(work, tokens, seconds, more=""):
    peak = torch.cuda.max_memory_allocated() / 1e9
    print(f"| {work} | {tokens / seconds:,.0f} tokens/s | {peak:.1f} GB | {more} |", flush=True)


def recipe(**sections):
    return Recipe.model_validate({"device": DEVICE, **sections})


def ceiling():
    matrix = torch.randn(8192, 8192, device=DEVICE, dtype=torch.bfloat16)
    return 2 * 8192**3 / median(timed(torch.mm, matrix, matrix)[1] for _ in range(20))


def sampling(folder):
    """Twice as many responses as a batch holds. Only responses' tokens count."""
    start = model_folder(folder)
    for size in (64, 512):
        clear()
        settings = recipe(generate={"n": GROUP, "max_new_tokens": NEW_TOKENS, "batch_size": size})
        chance, sampler = random.Random(0), Sampler(settings, start, folder, 1, False, False)
        draws = [Draw(prompt_id="", source="", prompt=text(chance), draw=each) for each in range(2 * size // GROUP)]
        sampler.load(start)
        list(sampler.sample([draws[:2]], settings.generate.model_copy(update={"max_new_tokens": 4}), 0))
        [outcome], seconds = timed(list, sampler.sample([draws], settings.generate, 0))
        show(f"Sampling, {size} at a time", sum(len(each.token_ids) for each in outcome.kept), seconds)
        sampler.close()
        clear()
        _generate(start, [each.prompt_token_ids for each in outcome.kept[::GROUP]], size)
    _compare_logprobs(start, outcome.kept[:BATCH], folder)


def _generate(start, prompts, size):
    model = AutoModelForCausalLM.from_pretrained(start.path, dtype=torch.bfloat16).to(DEVICE)
    prompts, tokens, seconds = torch.tensor(prompts, device=DEVICE), 0, 0.0
    options = {"do_sample": True, "top_k": 0, "num_return_sequences": GROUP, "pad_token_id": 0}
    model.generate(prompts[:2], max_new_tokens=4, **options)
    for batch in prompts.split(size // GROUP):
        output, took = timed(model.generate, batch, max_new_tokens=NEW_TOKENS, **options)
        lengths = (output[:, prompts.shape[1] :] >= len(ENDS)).sum(1) + 1
        tokens, seconds = tokens + lengths.clamp(max=NEW_TOKENS).sum().item(), seconds + took
    show(f"`generate`, {size} at a time", tokens, seconds)


def _compare_logprobs(start, samples, folder):
    found = {"sampler": torch.tensor([value for each in samples for value in each.logprobs])}
    for precision in ("bfloat16", "float32"):
        clear()
        trainer = Trainer(recipe(precision=precision, train={"loss": "grpo", "batch_size": 1}), start, folder)
        rows = trainer.measure(range(trainer.begin(samples, 0, 0).to_measure))
        found[precision] = torch.tensor([value for row in rows for value in row["old"]])
    for one, other in [("sampler", "bfloat16"), ("sampler", "float32"), ("bfloat16", "float32")]:
        gap = (found[one] - found[other]).abs()
        print(f"| Log-probs, {one} against the trainer in {other} | mean {gap.mean():.4f} | most {gap.max():.3f} | |")


def rows(group):
    """One step's responses, with a median of 330 tokens and a long tail. `group` of them share a prompt."""
    chance = random.Random(0)
    prompts = [ids(chance, PROMPT_TOKENS) for _ in range(BATCH // group)]
    lengths = [min(int(chance.lognormvariate(5.8, 0.6)), 1800) for _ in range(BATCH)]
    blank = {"prompt_id": "", "source": "", "prompt": "", "response": "", "origin": "sampled"}
    return [
        Sample(
            **blank,
            draw=k // group,
            k=k,
            prompt_token_ids=prompts[k // group],
            token_ids=ids(chance, length),
            advantage=k % 2 - 0.5,
        )
        for k, length in enumerate(lengths)
    ]


def train(folder, size="1.5B", **settings):
    """Tokens are those of each response and its prompt. The first step is not timed."""
    clear()
    work, scratch = rows(GROUP if settings.get("loss") == "grpo" else 1), Path(tempfile.mkdtemp(dir=folder))
    trainer = Trainer(recipe(train={"batch_size": BATCH, **settings}), model_folder(folder, size), scratch)
    trainer.begin(work, 0, 0)
    trainer.step(0)
    seconds = median(timed(trainer.step, 0)[1] for _ in range(STEPS))
    named = ", ".join(f"{key} {value}" for key, value in settings.items())
    plain = not settings.keys() & {"loss", "lora"}
    show(f"Training {size}: {named}", _tokens(work), seconds, _share(work, size, seconds) if plain else "")
    return trainer


def _tokens(work):
    return sum(len(each.prompt_token_ids) + len(each.token_ids) for each in work)


def _share(work, size, seconds):
    """Six operations for each weight and token, without attention. The output layer counts for responses only."""
    hidden, inner, layers, heads, key_heads = QWEN[size]
    body = layers * hidden * (3 * inner + 2 * hidden + 2 * hidden * key_heads // heads)
    operations = 6 * (body * _tokens(work) + hidden * WORDS * sum(len(each.token_ids) for each in work))
    return f"{operations / seconds / ceiling():.0%} of a large matrix product's rate"


def training(folder):
    for tokens in (2048, 8192):
        train(folder, micro_batch_tokens=tokens)
    train(folder, micro_batch_tokens=8192, loss="grpo")
    train(folder, micro_batch_tokens=8192, gradient_checkpointing=True)


def fsdp(folder):
    train(folder, micro_batch_tokens=8192, backend="fsdp")


def deepspeed(folder):
    train(folder, micro_batch_tokens=8192, backend="deepspeed")


def lora(folder):
    train(folder, "7B", micro_batch_tokens=8192, lora=True, gradient_checkpointing=True)


def trl(folder):
    """The same rows, with float32 weights under autocast as in Ratchet, and without recomputed activations."""
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    class Timer(TrainerCallback):
        def on_step_end(self, *_, **__):
            torch.cuda.synchronize()
            ends.append(time.perf_counter())

    work, path = rows(1), model_folder(folder).path
    data = [
        {"input_ids": each.prompt_token_ids + each.token_ids, "labels": [-100] * PROMPT_TOKENS + each.token_ids}
        for each in work
    ]
    for size, order in [(8, "random"), (8, "group_by_length")]:
        ends = []
        clear()
        settings = SFTConfig(
            tempfile.mkdtemp(dir=folder),
            max_steps=STEPS + 1,
            per_device_train_batch_size=size,
            gradient_accumulation_steps=BATCH // size,
            train_sampling_strategy=order,
            use_cpu=DEVICE == "cpu",
            bf16=True,
            gradient_checkpointing=False,
            max_length=None,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        model, words = (
            AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32),
            AutoTokenizer.from_pretrained(path),
        )
        SFTTrainer(
            model, settings, train_dataset=Dataset.from_list(data), processing_class=words, callbacks=[Timer()]
        ).train()
        seconds = median(after - before for before, after in pairwise(ends))
        show(f"TRL, {size} at a time, {order}", _tokens(work), seconds, _share(work, "1.5B", seconds))
        del model


def pauses(folder):
    """What the GPU waits for between stages."""
    trainer, store = train(folder, micro_batch_tokens=8192), open_store(tempfile.mkdtemp(dir=folder))
    for name, *arguments in [
        *[("park",), ("unpark",)] * 2,
        ("save_model", Path(tempfile.mkdtemp(dir=folder))),
        ("save_state", store, "state"),
    ]:
        print(f"| {name} | {timed(getattr(trainer, name), *arguments)[1]:.1f} s | | |", flush=True)


def run(folder):
    """Three iterations of online GRPO through `ratchet run`, with a checkpoint after the last."""
    chance, job = random.Random(0), Path(tempfile.mkdtemp(dir=folder))
    (job / "rows.jsonl").write_text("".join(json.dumps({"prompt": text(chance)}) + "\n" for _ in range(256)))
    (job / "reward.py").write_text("def short(response):\n    return -len(response) / 1000\n")
    settings = {
        "model": str(model_folder(folder).path),
        "iterations": 3,
        "checkpoint_every": 3,
        "data": {"sources": ["rows.jsonl"], "prompts_per_iteration": 64},
        "generate": {"n": GROUP, "max_new_tokens": NEW_TOKENS, "batch_size": 512, "shard_size": 512},
        "score": {"rewards": [{"kind": "python", "function": "reward.py:short"}]},
        "select": {"method": "groups", "keep_cut_off": True},
        "train": {"loss": "grpo", "batch_size": 512, "micro_batch_tokens": 8192},
        "evaluate": {"sources": [{"path": "rows.jsonl", "limit": 64}]},
    }
    (job / "job.yaml").write_text(json.dumps(settings))
    clear()
    command = [sys.executable, "-m", "ratchet"]
    _, seconds = timed(subprocess.run, [*command, "run", "job.yaml"], cwd=job, check=True, stdout=sys.stderr)
    status = json.loads(subprocess.check_output([*command, "status", "job", "--json"], cwd=job))
    for each in status["iterations"]:
        stages = ", ".join(f"{name} {stage['seconds']:.1f} s" for name, stage in each["stages"].items())
        print(f"| Iteration {each['index']} | {stages} | | |")
    print(f"| The whole run | {seconds:.0f} s | | |")


ROWS = {each.__name__: each for each in (sampling, training, fsdp, deepspeed, trl, lora, pauses, run)}


def main(folder: Path, row: Annotated[StrEnum("Row", list(ROWS)), typer.Argument()]):
    """One row a process, since a process joins only one group of ranks. FOLDER keeps the models."""
    folder.mkdir(parents=True, exist_ok=True)
    ROWS[row](folder.absolute())


if __name__ == "__main__":
    typer.run(main)
