"""The part of a trainer that holds its weights: loads, parks, saves, uploads and sends them."""

import logging
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ratchet.errors import RatchetError, TransientError
from ratchet.models.device import out_of_memory_advice, release_memory
from ratchet.models.load import load_weights
from ratchet.models.locate import ModelFolder
from ratchet.recipe.weight_sync import direct_sync
from ratchet.records import Row
from ratchet.roles.trainer_setup import TrainerSetup
from ratchet.store.entries import File
from ratchet.store.objects import Store
from ratchet.train import export, lora, send, state
from ratchet.train.backend import SHARD_MORE, Backend
from ratchet.train.divergence import require_finite
from ratchet.train.logprobs import recompute_activations
from ratchet.train.model import for_training
from ratchet.train.ranks import join_ranks
from ratchet.train.shared_copy import shared_copy
from ratchet.train.sizes import PART_BYTES
from ratchet.train.upload import StateUpload

log = logging.getLogger(__name__)


class TrainerWeights(TrainerSetup):
    _skeleton: export.Skeleton
    _upload: StateUpload | None = None
    _sender: send.Sender | None = None
    _buckets: Iterator[send.Bucket]

    @out_of_memory_advice(SHARD_MORE)
    def reset(self, model: ModelFolder) -> None:
        """Take this model's weights, and a fresh optimizer."""
        self._before_changing_weights()
        if "_backend" in vars(self) or model != self._start:
            state.reset(self._backend, self._weights_of(model))
        _ = self._backend

    @out_of_memory_advice(SHARD_MORE)
    def restore(self, store: Store, files: Sequence[File], steps: int) -> None:
        self._before_changing_weights()
        ranks = self._backend.ranks
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            if mine := files[ranks.rank :: ranks.size]:
                store.download_folder(mine, Path(folder))
            state.load(self._backend, Path(folder), steps)

    def park(self) -> None:
        if "_backend" in vars(self):
            self._backend.park()
            release_memory()

    @out_of_memory_advice(SHARD_MORE)
    def unpark(self) -> None:
        if "_backend" in vars(self):
            self._backend.unpark()

    @out_of_memory_advice(SHARD_MORE)
    def save_model(self, folder: Path, seal: bool = True) -> str:
        """Write a plain Hugging Face folder from the first rank. To `seal` it is to check it and hash its tensors."""
        if (model := self._gathered()) is None:
            return ""
        if self._recipe.train.lora:
            lora.save(model, folder / "adapter", self._start.name)
            model = lora.merge(model)
        if self._reward:
            self._reward.prepare_export(model)
        export.save(model, self._chat, folder)
        try:
            return export.seal(folder) if seal else ""
        except RatchetError:
            require_finite(self._start)
            raise

    @out_of_memory_advice(SHARD_MORE)
    def save_adapter(self, folder: Path) -> None:
        if (model := self._gathered()) is not None:
            lora.save(model, folder, self._start.name)

    def save_decoy(self, folder: Path) -> None:
        """As `save_model`, with a random adapter that is strong enough for any log-prob to show it."""
        if not self._backend.ranks.rank:
            lora.randomize(model := for_training(self._skeleton.copy(), self._chat, self._recipe))
            lora.save(model, folder / "adapter", self._start.name)
            export.save(lora.merge(model), self._chat, folder)

    def upload_model(self, folder: Path, store: Store, prefix: str) -> list[File]:
        return [] if self._backend.ranks.rank else store.upload_folder(folder, prefix)

    @out_of_memory_advice(SHARD_MORE)
    def save_state(self, store: Store, prefix: str, model: ModelFolder | None = None) -> list[File]:
        """Each rank uploads its own share. Returns the files of all. The weights are made to round to `model`'s."""
        uploads = self._backend.ranks.gather(self._start_upload(store, prefix, PART_BYTES, model).finish())
        return sorted((file for files in uploads for file in files), key=lambda file: file.key)

    @out_of_memory_advice(SHARD_MORE)
    def start_saving_state(self, store: Store, prefix: str) -> None:
        """As `save_state`, but returns once what is left to upload fits into host memory. Each rank adds a receipt."""
        self._upload = self._start_upload(store, prefix, state.room_in_memory(self._backend))
        self._upload.add_receipt(self._backend.ranks)

    def finish_saving_state(self) -> None:
        if upload := self._upload:
            self._upload = None
            try:
                upload.finish()
            except TransientError as error:  # with no receipt, the state before it stays, and can rebuild it
                log.warning("The last checkpoint's resume state was not stored. %s", error)
            self._backend.ranks.wait_for_all()

    def connect(self, servers: Mapping[str, int], beside: Sequence[int]) -> dict[str, Row]:
        """Opens the recipe's direct path to vLLM. See `Sender.connect`."""
        self.disconnect()
        self._sender = send.SENDERS[self._recipe.generate.vllm.weight_sync](self._backend)
        self._sender.require_device(self._placement.device)
        return self._sender.connect(servers, beside)

    def begin_sending(self, perturbed: bool) -> None:
        if direct_sync(self._recipe) == "ipc":
            release_memory()  # vLLM's weights have just woken on the same GPU, and it needs room for a bucket
        self._buckets = send.buckets(self._backend, self._skeleton.copy(), perturbed)

    @out_of_memory_advice(SHARD_MORE)
    def send_bucket(self) -> Row | None:
        """What the servers must be asked in order to take the next. None after the last."""
        assert self._sender
        self._sender.wait()
        bucket = next(self._buckets, None)
        return None if bucket is None else self._sender.send(bucket)

    def finish_sending(self) -> None:
        assert self._sender
        self._sender.release()

    def disconnect(self) -> None:
        if self._sender:
            self._sender.close()
        self._sender, self._buckets = None, iter(())

    @cached_property
    def _backend(self) -> Backend:
        """Built once, from the starting model. Other weights are written into it."""
        skeleton = export.Skeleton(model := self._load_plain(self._start))
        model = for_training(model, self._chat, self._recipe)
        skeleton.drop_trained()
        if self._recipe.train.gradient_checkpointing:
            recompute_activations(model)
        with send.interface_for_nccl(self._recipe):
            ranks = join_ranks(self._recipe.train, self._placement, self._scratch)
        if not (ranks.rank and self._recipe.train.lora):  # there it would be the whole model, and never used
            self._skeleton = skeleton
        return self._backend_class(model, self._placement, self._recipe.train, ranks)

    def _load(self, folder: ModelFolder) -> Any:
        """On the CPU, with a fresh adapter if the recipe asks for one."""
        return for_training(self._load_plain(folder), self._chat, self._recipe)

    def _weights_of(self, model: ModelFolder) -> dict[str, torch.Tensor]:
        has_adapter = self._recipe.train.lora and model != self._start
        loaded = lora.load(self._load(self._start), model.path / "adapter") if has_adapter else self._load(model)
        return dict(loaded.named_parameters())

    def _load_plain(self, folder: ModelFolder) -> Any:
        dtype, trusted = self._placement.dtype, self._recipe.trust_remote_code
        if folder == self._start:
            folder = shared_copy(folder, self._chat, dtype, self._scratch, trusted)
        if self._reward:
            return self._reward.load(folder, dtype)
        return load_weights(self._chat.auto_class, folder, dtype, trusted)

    def _gathered(self) -> Any:
        """On the first rank, the model as it has been trained, in host memory. None on the others."""
        trained = export.gather(self._backend, torch.float32 if self._recipe.train.lora else self._placement.dtype)
        if self._backend.ranks.rank:
            return None
        export.replace_weights(model := for_training(self._skeleton.copy(), self._chat, self._recipe), trained)
        return model

    def _start_upload(self, store: Store, prefix: str, room: int, model: ModelFolder | None = None) -> StateUpload:
        self.finish_saving_state()
        upload = StateUpload(store, prefix, self._scratch, room)
        for name, tensors in state.parts(self._backend, self._weights_of(model) if model else None):
            if tensors:
                upload.add(name, tensors)
            self._backend.ranks.wait_for_all()  # one may have had to wait for its uploads
        return upload

    def _before_changing_weights(self) -> None:
        if self._placement.device.type == "cpu":  # there the upload reads the live tensors, which spares a copy
            self.finish_saving_state()
