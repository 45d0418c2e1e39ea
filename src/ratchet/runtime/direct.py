"""Sends weights straight from the trainer to the sampler's vLLM servers. Only the requests pass through here."""

import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from ratchet.errors import InputError, RatchetError
from ratchet.recipe import Recipe
from ratchet.recipe.weight_sync import direct_sync
from ratchet.runtime.gpus import GpuAssignment
from ratchet.runtime.pool import WorkerPool
from ratchet.runtime.turns import GpuTurns
from ratchet.workers.handle import Handle

if TYPE_CHECKING:
    from ratchet.roles.sampler import Sampler
    from ratchet.roles.trainer import Trainer


def require_gpus_to_fit(recipe: Recipe, gpus: GpuAssignment) -> None:
    sampler, trainer = set(gpus.gpus["sampler"]), set(gpus.gpus["trainer"])
    path = direct_sync(recipe)
    if path and not trainer:
        raise InputError(f"generate.vllm.weight_sync is {path}, which needs CUDA GPUs. Set it to files.")
    if path == "nccl" and sampler & trainer:
        raise InputError(
            "generate.vllm.weight_sync is nccl, which cannot join two processes on one GPU. Give the sampler GPUs "
            f"of its own in gpus.sampler, or set it to {'ipc' if sampler <= trainer else 'files'}."
        )
    if path == "ipc" and (recipe.generate.vllm.is_remote or sampler - trainer):
        raise InputError(
            "generate.vllm.weight_sync is ipc, which needs a server that Ratchet starts on the trainer's GPUs. "
            f"Name those in gpus.sampler, or set it to {'files' if sampler & trainer else 'nccl'}."
        )


class DirectSync:
    def __init__(self, pool: WorkerPool, turns: GpuTurns, gpus: GpuAssignment) -> None:
        self._pool, self._turns = pool, turns
        shares = enumerate(gpus.shares("trainer"))
        self._beside = [rank for rank, share in shares if set(share) <= set(gpus.gpus["sampler"])]
        self._connected: tuple[Handle[Trainer], Mapping[str, int]] | None = None

    def send(self, trainer: "Handle[Trainer]", perturbed: bool = False) -> "Handle[Sampler]":
        """The weights that the trainer holds. Afterwards it is the sampler's turn."""
        sampler = self._pool.sampler
        if not all((servers := sampler.remote.receivers()).values()):  # one is yet to start, which takes its whole GPU
            self._turns.take("sampler", sampler)
            sampler.remote.load(self._pool.start_model)
            servers = sampler.remote.receivers()
        self._turns.take("trainer", trainer)
        try:
            if self._connected != (trainer, servers):
                sampler.remote.connect(trainer.remote.connect(servers, self._beside))
                self._connected = trainer, servers
            sampler.remote.begin_update()
            trainer.remote.begin_sending(perturbed)
            while bucket := trainer.remote.send_bucket():
                sampler.remote.receive_bucket(bucket)
            sampler.remote.finish_update(uuid.uuid4().hex)
            trainer.remote.finish_sending()
        except Exception:
            self._connected = None
            sampler.stop()  # its servers hold a part of each version
            if trainer.alive:
                with suppress(RatchetError):
                    trainer.remote.disconnect()
            raise
        self._turns.take("sampler", sampler)
        return sampler
