"""A reward model in a vLLM server. Token ids go in, and the head's raw outputs come out."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from ratchet.engines.vllm.engine import persistently
from ratchet.engines.vllm.managed import ManagedServer
from ratchet.engines.vllm.server import Server
from ratchet.errors import InputError
from ratchet.models.locate import ModelFolder
from ratchet.open_files import connections_that_fit
from ratchet.score.checkpoint import Checkpoint
from ratchet.score.model import Encoding


class PoolingServer(ManagedServer):
    def compute_anything(self, timeout: float) -> None:
        self.classify([0], timeout)


class ServedNetwork:
    def __init__(self, server: Server, checkpoint: Checkpoint, view: ModelFolder | None = None) -> None:
        """`view` is where a server of ours expects the checkpoint. Someone else's is tried at once."""
        self._server = server
        self._checkpoint = checkpoint
        self._view = view
        self._pool = ThreadPoolExecutor(connections_that_fit(server.settings.concurrency, "the reward's concurrency"))
        if view is None:
            self._require_our_head()

    @property
    def context(self) -> int | None:
        return self._server.context

    def load(self) -> None:
        if self._view:
            if not self._view.path.exists():
                self._checkpoint.lay_out_as_classifier(self._view.path)
            persistently(self._server, self._server.load, self._view)

    def park(self) -> None:
        self._server.park()

    def logits(self, encodings: Sequence[Encoding]) -> list[list[float]]:
        found: dict[int, list[float]] = {}

        def ask(index: int) -> None:
            found[index] = self._server.classify(self._as_transformers_reads(encodings[index]["input_ids"]))

        def ask_for_the_missing() -> None:
            futures = [self._pool.submit(ask, index) for index in range(len(encodings)) if index not in found]
            try:
                for future in futures:
                    future.result()
            finally:
                wait([future for future in futures if not future.cancel()])

        persistently(self._server, ask_for_the_missing)
        return [found[index] for index in range(len(encodings))]

    def _as_transformers_reads(self, ids: list[int]) -> list[int]:
        """vLLM reads a decoder's last token. transformers, which trained it, reads the last that is not padding."""
        while len(ids) > 1 and ids[-1] == self._checkpoint.pad_id:
            ids = ids[:-1]
        return ids

    def _require_our_head(self) -> None:
        advice = "Start it with --runner pooling, on a folder that holds a ...ForSequenceClassification."
        try:
            outputs, labels = (
                len(persistently(self._server, self._server.classify, [0])),
                self._checkpoint.config.num_labels,
            )
        except InputError as error:
            raise InputError(f"{str(error).rstrip('.')}. {advice}") from None
        if outputs != labels:
            raise InputError(f"{self._server.name} gives {outputs} outputs, and the model has {labels}. {advice}")
