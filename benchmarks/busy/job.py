"""The simulated job's recipe, prompts and model folder. The model has a real tokenizer, and no weights to speak of."""

import json
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.busy import assumptions as given
from benchmarks.busy.trainer import new_weights

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_job(folder, sampler_gpus, checkpoint_every):
    """Returns the recipe's file, and the trainer's number of ranks. With no `sampler_gpus`, the roles share all."""
    (model := folder / "model").mkdir()
    names = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
    for name in names:
        (model / name).write_bytes(Path(snapshot_download(TOKENIZER, allow_patterns=names), name).read_bytes())
    (model / "model.safetensors").write_bytes(new_weights())
    iterations = 3 * checkpoint_every + 4  # it is stopped long before its end
    counts = {"train": range(given.HELD_OUT, given.HELD_OUT + given.PROMPTS * 16), "valid": range(given.HELD_OUT)}
    for name, numbers in counts.items():
        rows = (
            {"prompt": f"Sum {n}:" + " and so on" * (given.PROMPT_TOKENS // 3 - 12), "answer": "7"} for n in numbers
        )
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    gpus = list(range(given.GPUS))
    sampler, trainer = (gpus, gpus) if sampler_gpus is None else (gpus[:sampler_gpus], gpus[sampler_gpus:])
    recipe = {
        "model": str(model),
        "iterations": iterations,
        "checkpoint_every": checkpoint_every,
        "gpus": {"sampler": sampler, "trainer": trainer},
        "data": {"sources": [{"path": "train.jsonl"}], "prompts_per_iteration": given.PROMPTS},
        "generate": {
            "engine": "vllm",
            "n": given.ANSWERS_EACH,
            "max_new_tokens": given.LONGEST,
            "vllm": {"command": f"{sys.executable} -S {Path(__file__).with_name('vllm.py')}"},
        },
        "score": {"rewards": [{"kind": "math"}]},
        "select": {"method": "groups"},
        "train": {"loss": "grpo", "backend": "fsdp", "batch_size": given.PROMPTS * given.ANSWERS_EACH},
        "evaluate": {"sources": [{"path": "valid.jsonl"}], "gate": "off"},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return folder / "recipe.yaml", len(trainer)
