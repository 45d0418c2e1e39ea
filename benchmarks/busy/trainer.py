"""Stands for the trainer on each rank. The first plans micro-batches as the real one does, and waits for them all."""

import hashlib
import os
import shutil
import struct
import uuid
from concurrent.futures import ThreadPoolExecutor

from benchmarks.busy import assumptions as given
from benchmarks.busy.vllm import tell
from ratchet.records import Example, Step, Workload

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def new_weights():
    """A safetensors file with one tensor, unlike any before it."""
    header = b'{"model.norm.weight":{"dtype":"U8","shape":[16],"data_offsets":[0,16]}}'.ljust(72)
    return struct.pack("<Q", len(header)) + header + uuid.uuid4().bytes


def _spend(what, seconds):
    if not RANK:
        tell("/spend", what=what, seconds=seconds)


class Trainer:
    def __init__(self, recipe, start, scratch):
        self._start, self._is_parked, self._upload = start, False, None

    def check(self, given_gpus):
        pass

    def reset(self, model):
        self._weights = (model.path / "model.safetensors").read_bytes()
        if not RANK:
            tell("/hold", holds=True)

    def park(self):
        self._move(to_host=True)

    def unpark(self):
        self._move(to_host=False)

    def begin(self, samples, seed, steps_before, earlier_steps=0):
        self._examples = [Example(each.prompt_token_ids, each.token_ids) for each in samples]
        self._steps_before = steps_before
        return Workload(1, len(samples), 0, {})

    def step(self, index):
        self._weights = new_weights()
        if not RANK:
            from ratchet.train.micro_batches import TokenBudget, duration, plan_rounds, split_batch

            budget = TokenBudget(given.MICRO_BATCH_TOKENS, packed=True)
            plan = plan_rounds(list(split_batch([(each,) for each in self._examples], budget)), RANKS, budget)
            work = sum(budget.computed(each) for side_by_side in plan for each in side_by_side if each) / RANKS
            _spend("training", work * given.TRAINING)
            _spend("waiting for ranks", (duration(plan, budget) - work) * given.TRAINING)
            tell("/stepped")
        return Step(self._steps_before + 1, 0.0, 1.0, 1e-6, len(self._examples), sum(map(len, self._examples)), {})

    def save_model(self, folder, seal=True):
        """The first rank gathers it, writes it, and for a checkpoint hashes it on eight threads."""
        if not RANK:
            _spend(
                "writing weights", given.MODEL_BYTES * (1 / given.TO_HOST + 1 / given.DISK + seal / 8 / given.SHA256)
            )
            shutil.copytree(self._start.path, folder)
            (folder / "model.safetensors").write_bytes(self._weights)
        return uuid.uuid4().hex

    def upload_model(self, folder, store, prefix):
        return [] if RANK else store.upload_folder(folder, prefix)

    def connect(self, servers, beside):
        return {server: {} for server in servers}

    def begin_sending(self, perturbed):
        self._buckets = [{"digest": hashlib.sha256(self._weights + b"?" * perturbed).hexdigest()}] * given.BUCKETS

    def send_bucket(self):
        if not self._buckets:
            return None
        _spend("sending weights", given.MODEL_BYTES / given.BUCKETS / given.BETWEEN_GPUS)
        return self._buckets.pop()

    def finish_sending(self):
        pass

    def start_saving_state(self, store, prefix):
        from ratchet.store.receipts import write_receipt

        def upload():
            write_receipt(store, prefix, RANK, RANKS, [store.write(f"{prefix}/part-{RANK}.safetensors", b"state")])

        _spend("copying the resume state", given.STATE_BYTES / RANKS / given.TO_HOST)
        self._upload = ThreadPoolExecutor(1).submit(upload)

    def finish_saving_state(self):
        if self._upload:
            self._upload.result()

    def _move(self, to_host):
        if to_host != self._is_parked and not RANK:
            _spend("taking turns", given.STATE_BYTES / RANKS / given.TO_HOST)
            tell("/hold", holds=not to_host)
        self._is_parked = to_host
