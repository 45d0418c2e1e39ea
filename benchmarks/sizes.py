"""The sizes that docs/scale.md works from, on Linux: `python benchmarks/sizes.py [MODEL]`."""

import pickle
import random
import sys
import tempfile
import threading
import tracemalloc
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
from safetensors import safe_open

from ratchet.models.chat import ChatFormat
from ratchet.models.locate import locate_model
from ratchet.recipe import load_settings
from ratchet.records import Sample
from ratchet.roles.trainer import Trainer
from ratchet.store import tables
from ratchet.store.entries import File, Shard
from ratchet.store.location import open_store
from ratchet.store.seal import sealed
from ratchet.train import state

ANSWERS, PROMPT_TOKENS, ANSWER_TOKENS = 512, 200, 800


def private_memory() -> int:
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def peak_growth(work: Callable[[], Any]) -> tuple[Any, int]:
    before, seen, done = private_memory(), [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.002):
            seen.append(private_memory())

    threading.Thread(target=watch, daemon=True).start()
    result = work()
    done.set()
    return result, max(*seen, private_memory()) - before


def weights(name: str, scratch: Path) -> None:
    # Freed memory is otherwise kept for reuse on a CPU, which would hide each later peak.
    sys.modules["ratchet.models.device"]._keep_freed_memory = lambda: None
    state.PART_BYTES = 2**27
    start, store = locate_model(name), open_store(scratch / "store")
    files = [safe_open(path, "pt") for path in start.path.glob("model*.safetensors")]
    count = sum(file.get_tensor(key).numel() for file in files for key in file.keys())  # noqa: SIM118
    trainer = Trainer(load_settings({"device": "cpu", "precision": "bfloat16"}, []), start, scratch)
    trainer._load(start)  # imports the model's code
    _, loading = peak_growth(lambda: trainer._load(start))
    trainer.begin([Sample(prompt_id="0", source="s", prompt="Hi", response="Hi")], 0, 0)
    trainer.step(0)
    _, saving = peak_growth(lambda: trainer.save_model(scratch / "model"))
    model, parts = trainer.upload_model(scratch / "model", store, "model"), trainer.save_state(store, "state")
    print(f"{count:,} parameters. Bytes a parameter:")
    print(f"  model {sum(file.size for file in model) / count:.2f}")
    print(f"  resume state {sum(file.size for file in parts) / count:.2f}, in {len(parts)} parts")
    print(f"  private memory to load the starting model {loading / count:.2f}, to save a model {saving / count:.2f}")


def samples(name: str) -> None:
    """Random tokens and log-probs, which compress worse than real ones."""
    chat, draw = ChatFormat(locate_model(name, weights=False), load_settings({}, [])), random.Random(0)

    def tokens(count: int) -> list[int]:
        return [draw.randrange(300, len(chat.tokenizer)) for _ in range(count)]

    made = []
    for number in range(ANSWERS // 8):
        prompt = tokens(PROMPT_TOKENS)
        group = Sample(prompt_id=str(number), source="s", prompt=chat.decode(prompt), draw=number, response="")
        for k in range(8):
            ids, logprobs = tokens(ANSWER_TOKENS), [-draw.expovariate(1) for _ in range(ANSWER_TOKENS)]
            fields = {"prompt_token_ids": prompt, "token_ids": ids, "logprobs": logprobs, "reward": draw.random()}
            made.append(replace(group, k=k, response=chat.decode(ids), **fields))
    print(f"Bytes an answer of {ANSWER_TOKENS} tokens to a prompt of {PROMPT_TOKENS}:")
    for table in ("samples", "scores", "examples"):
        print(f"  {table} {len(tables.encode(table, made)) / ANSWERS:,.0f}")
    message = pickle.dumps(tables.decode(tables.encode("examples", made)))
    tracemalloc.start()
    held = pickle.loads(message)
    memory, _ = tracemalloc.get_traced_memory()
    print(f"  sent to a rank {len(message) / ANSWERS:,.0f}, held by it {memory / len(held):,.0f}")


def entries() -> None:
    file = File(
        key="iterations/0100/train/checkpoint-0123456789ab/state/part-00000.safetensors", size=2**31, sha256=64 * "0"
    )
    counts = dict.fromkeys(
        ["tokens", "finished", "reward", "reward_squared", "mixed", "all_right", "all_wrong"], 1234.5
    )
    shard = Shard(iteration=100, table="scores", start=0, stop=8, file=file, rows=64, counts=counts, inputs=[99_999])
    entry, listed = (each.model_dump_json(indent=1).encode() for each in (shard, file))
    print(f"Bytes in the journal: a shard's entry {len(sealed(entry))}, a file {len(listed)}")


if __name__ == "__main__":
    model = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
    with tempfile.TemporaryDirectory() as folder:
        weights(model, Path(folder))
    samples(model)
    entries()
