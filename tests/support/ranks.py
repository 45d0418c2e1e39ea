"""Two real ranks that tests share, since starting them takes far longer than any test."""

import os
import sys
import tempfile
from collections import ChainMap
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch.distributed as dist
from safetensors.torch import load_file

from ratchet.roles import trainer, trainer_weights
from ratchet.train import export, output_layer, send, state
from ratchet.train.ranks import Ranks
from ratchet.workers.worker import Worker


class Host:
    """Stands for the trainer that it was last asked to build. The first one joins the ranks for all."""

    def build(self, recipe, start, scratch, file_bytes):
        state.PART_BYTES = export.FILE_BYTES = file_bytes
        output_layer.MOST_LOGITS = 8000  # 30 tokens, so that ranks differ in their number of chunks
        if dist.is_initialized():
            trainer_weights.join_ranks = lambda *_: Ranks(dist.get_rank(), dist.get_world_size())
        self._trainer = trainer.Trainer(recipe, start, scratch)
        self._trainer.reset(start)

    def homes_of_weights(self):
        """For each rank, the files that a newly loaded model's weights are mapped from. Private memory has no name."""
        model = self._trainer._load(self._trainer._start)
        spans = {
            range(*(int(end, 16) for end in each.addr.split("-"))): each.path
            for each in psutil.Process().memory_maps(grouped=False)
        }
        homes = {path for each in model.parameters() for span, path in spans.items() if each.data_ptr() in span}
        return self._trainer._backend.ranks.gather(homes)

    def differs_when_sent(self, saved):
        """The tensors of a saved model that direct weight sync would send otherwise, on any rank."""
        backend, stored = self._trainer._backend, {}
        for path in saved.glob("*.safetensors"):
            stored |= load_file(path)
        sent = dict(ChainMap(*send.buckets(backend, self._trainer._skeleton.copy())))
        return backend.ranks.gather([name for name, each in stored.items() if not each.equal(sent[name])])

    def __getattr__(self, name):
        return getattr(self._trainer, name)


@contextmanager
def shared_ranks():
    """Yields a function from a recipe and a starting model to their trainer."""
    workers = []

    def build(recipe, start, file_bytes=state.PART_BYTES):
        if not (workers and workers[-1].alive):  # a failure ends them
            environment = {"PYTHONPATH": os.pathsep.join(sys.path)}
            workers.append(Worker("trainer", Host, ranks=2, stuck_after=300, environment=environment))
        workers[-1].remote.build(recipe, start, Path(tempfile.mkdtemp(dir=scratch)), file_bytes)
        return workers[-1].remote

    with tempfile.TemporaryDirectory() as scratch:
        try:
            yield build
        finally:
            for worker in workers:
                worker.stop()
