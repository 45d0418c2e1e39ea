"""Before a run relies on a quicker way of moving weights, it shows that this gives what files do."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ratchet.errors import InputError, TransientError
from ratchet.models.locate import ModelFolder
from ratchet.records import WeightsSeen
from ratchet.runtime.direct import DirectSync
from ratchet.runtime.launcher import LocalLauncher
from ratchet.runtime.pool import WorkerPool
from ratchet.runtime.turns import GpuTurns
from ratchet.workers.handle import Handle
from ratchet.workers.worker import NodeLost

if TYPE_CHECKING:
    from ratchet.roles.trainer import Trainer

log = logging.getLogger(__name__)

_ADVICE = {
    "nccl": "Check that vLLM's environment has the trainer's version of NCCL, and that NCCL_SOCKET_IFNAME names an "
    "interface that joins them. NCCL_DEBUG=WARN says more. Or set",
    "ipc": "Check that vLLM's environment has the trainer's version of torch, that PYTORCH_ALLOC_CONF leaves "
    "expandable_segments off, and that each GPU has room for vLLM's weights beside the trainer. Or set",
}


class Proofs:
    """The trainer holds the starting model. The sampler is left with other weights."""

    def __init__(self, pool: WorkerPool, turns: GpuTurns, launcher: LocalLauncher, trainer: "Handle[Trainer]") -> None:
        self._pool, self._turns, self._launcher, self._trainer = pool, turns, launcher, trainer

    def takes_adapters(self) -> bool:
        with self._folder() as folder:
            self._trainer.remote.save_decoy(folder)
            self._launcher.share(folder, self._trainer.remote)
            self._turns.take("sampler", sampler := self._pool.sampler)
            if reason := sampler.remote.why_no_adapters(ModelFolder("a decoy", folder)):
                log.warning("The sampler gets the merged model in place of the adapter, which is slower. %s", reason)
        return not reason

    def direct(self, path: str) -> DirectSync:
        direct, failure = DirectSync(self._pool, self._turns, self._launcher.gpus), f"Weight sync by {path} fails"
        try:
            fault = self._fault(direct, self._pool.start_model)
            if fault:  # vLLM may keep some of the starting model in a wider type than a checkpoint has
                with self._folder() as folder:
                    self._turns.take("trainer", self._trainer)
                    self._trainer.remote.save_model(folder, seal=False)
                    self._launcher.share(folder, self._trainer.remote)
                    fault = self._fault(direct, ModelFolder("the trainer's model", folder))
        except NodeLost:
            raise
        except TransientError as error:
            raise InputError(f"{failure}. {error} {_ADVICE[path]} generate.vllm.weight_sync to files.") from None
        if fault:
            raise InputError(f"{failure} for this model: {fault}. Set generate.vllm.weight_sync to files.")
        log.info("Weights reach vLLM by %s exactly as they do from files.", path)
        return direct

    def _fault(self, direct: DirectSync, files: ModelFolder) -> str | None:
        """Perturbed weights must change every tensor, and the true ones must bring back what `files` gave."""
        self._turns.take("sampler", sampler := self._pool.sampler)
        sampler.remote.load(files)
        expected = sampler.remote.weights_seen()
        perturbed = direct.send(self._trainer, perturbed=True).remote.weights_seen()
        found = direct.send(self._trainer).remote.weights_seen()
        if not (servers := expected.keys() & perturbed.keys() & found.keys()):
            raise TransientError("Every server was restarted meanwhile.")
        return next(filter(None, (_compare(expected[each], perturbed[each], found[each]) for each in servers)), None)

    @contextmanager
    def _folder(self) -> Iterator[Path]:
        yield (folder := self._launcher.new_folder())
        self._launcher.discard(folder)


def _compare(expected: WeightsSeen, perturbed: WeightsSeen, found: WeightsSeen) -> str | None:
    def named(keys: list[str]) -> str:
        return ", ".join(sorted({key.rpartition(":")[2] for key in keys})[:3])

    if kept := [key for key, checksum in expected.checksums.items() if perturbed.checksums.get(key) == checksum]:
        return f"perturbed weights left the checksum of {named(kept)} as it was"
    if wrong := [key for key, checksum in expected.checksums.items() if found.checksums.get(key) != checksum]:
        return f"the checksum of {named(wrong)} is not the one that files give"
    if not found.gap(expected) < 0.1 * perturbed.gap(expected):  # kernels may keep copies that have no checksum
        return "the server does not answer as it does from files"
    return None
