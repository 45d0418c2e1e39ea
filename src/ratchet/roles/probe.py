"""The worker that measures the machine for `ratchet doctor`, and computes what the other workers must agree with."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from ratchet.engines.vllm.managed import find_program
from ratchet.errors import InputError
from ratchet.models.device import choose_placement, release_memory
from ratchet.models.load import load_weights
from ratchet.models.locate import ModelFolder
from ratchet.models.machine import Machine
from ratchet.models.random_model import save_random_model
from ratchet.recipe import Recipe
from ratchet.records import Sample


class Probe:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._placement = choose_placement(recipe)

    def machine(self) -> Machine:
        kind, vllm = self._placement.device.type, None
        gpus = list(map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))) if kind == "cuda" else []
        with suppress(InputError):
            vllm = find_program(self._recipe.generate.vllm.command)[0]
        return Machine(
            torch=str(torch.__version__),
            device=kind,
            precision=str(self._placement.dtype).removeprefix("torch."),
            gpus=[gpu.name for gpu in gpus],
            gpu_bytes=min((gpu.total_memory for gpu in gpus), default=0),
            cores=len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1,
            peak_flops=self._peak_flops(8192 if gpus else 1024),
            vllm=vllm,
        )

    def save_model(self, folder: Path, width: int, layers: int) -> None:
        save_random_model(folder, width, layers, self._placement)
        release_memory()

    def logprobs(self, folder: ModelFolder, samples: Sequence[Sample]) -> list[list[float]]:
        """By transformers' plain forward pass in float32, one sequence at a time."""
        model = self._load(folder)
        with torch.no_grad():
            found = [self._logprobs(model, sample).tolist() for sample in samples]
        del model
        release_memory()
        return found

    def gradient_norm(self, folder: ModelFolder, samples: Sequence[Sample]) -> float:
        """Of the mean log-prob of the responses' tokens, computed as in `logprobs`."""
        model, tokens = self._load(folder), sum(len(sample.token_ids or ()) for sample in samples)
        for sample in samples:
            (self._logprobs(model, sample).sum() / tokens).backward()
        norm = torch.nn.utils.get_total_norm([each.grad for each in model.parameters()]).item()
        del model
        release_memory()
        return norm

    def free_bytes(self) -> int:
        """On the first GPU, whichever process holds the rest."""
        return torch.cuda.mem_get_info(0)[0]

    def _load(self, folder: ModelFolder) -> Any:
        return load_weights(AutoModelForCausalLM, folder, torch.float32, False).to(self._placement.device)

    def _logprobs(self, model: Any, sample: Sample) -> torch.Tensor:
        assert sample.prompt_token_ids and sample.token_ids
        ids = torch.tensor(sample.prompt_token_ids + sample.token_ids, device=self._placement.device)
        logits = model(input_ids=ids[None, :-1], use_cache=False).logits[0]
        return logits.log_softmax(-1).gather(-1, ids[1:, None])[-len(sample.token_ids) :, 0]

    def _peak_flops(self, size: int) -> float:
        matrix = torch.randn(size, size, device=self._placement.device, dtype=self._placement.dtype)
        product, seconds = torch.empty_like(matrix), []
        for _ in range(5):
            started = time.perf_counter()
            for _ in range(8):
                torch.mm(matrix, matrix.T, out=product)
            product[0, 0].item()  # waits for the device
            seconds.append((time.perf_counter() - started) / 8)
        return 2 * size**3 / min(seconds)
