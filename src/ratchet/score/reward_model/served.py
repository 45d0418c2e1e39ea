"""A reward model in a vLLM server. Token ids go in, and the head's raw outputs come out."""

from collections.abc import Sequence
from dataclasses import replace

from ratchet.engines.http import spawn
from ratchet.engines.shards import run_shards
from ratchet.engines.vllm.attached import AttachedServer
from ratchet.engines.vllm.managed import ManagedServer, worker_scratch
from ratchet.engines.vllm.pool import ServerPool
from ratchet.engines.vllm.server import Server
from ratchet.errors import InputError
from ratchet.models.device import Placement
from ratchet.models.reward_checkpoint import Checkpoint, Encoding
from ratchet.models.reward_text import up_to_padding
from ratchet.recipe import Recipe


class _PoolingServer(ManagedServer):
    def compute_anything(self, timeout: float) -> None:
        spawn(self.classify([0], timeout)).result()


class _PoolingEngine(ServerPool[list[int], list[float]]):
    async def _ask(self, server: Server, request: list[int]) -> list[float]:
        return await server.classify(request)


class ServedNetwork:
    def __init__(self, checkpoint: Checkpoint, recipe: Recipe, placement: Placement, owner: str) -> None:
        """A server of ours reads a view of the checkpoint as a classifier. Someone else's is tried at once."""
        self._checkpoint, self._view, settings = checkpoint, None, recipe.generate.vllm
        self._server: Server
        if settings.url:
            self._server = AttachedServer(settings, checkpoint.folder, [], gets_weights=False, section="the reward's ")
        else:
            scratch = worker_scratch()
            self._view = replace(checkpoint.folder, path=scratch / "model")
            self._server = _PoolingServer(recipe, self._view, placement, scratch, replica=0, sleeps=True, owner=owner)
        self._engine = _PoolingEngine([self._server], f"the concurrency of {owner}")
        if settings.url:
            self._require_our_head()

    @property
    def context(self) -> int | None:
        return self._server.context

    def load(self) -> None:
        if self._view:
            if not self._view.path.exists():
                self._checkpoint.lay_out_as_classifier(self._view.path)
            self._engine.load(self._view)

    def park(self) -> None:
        self._engine.park()

    def logits(self, encodings: Sequence[Encoding]) -> list[list[float]]:
        """vLLM reads a decoder's last token, so it gets the text up to where transformers would read."""
        rows = [up_to_padding(each["input_ids"], self._checkpoint.pad_id) for each in encodings]
        [outputs] = run_shards(self._engine, [rows])
        return outputs

    def _require_our_head(self) -> None:
        advice = "Start it with --runner pooling, on a folder that holds a ...ForSequenceClassification."
        try:
            [outputs] = self.logits([{"input_ids": [0]}])
        except InputError as error:
            raise InputError(f"{str(error).rstrip('.')}. {advice}") from None
        if len(outputs) != (labels := self._checkpoint.config.num_labels):
            raise InputError(f"{self._server.name} gives {len(outputs)} outputs, and the model has {labels}. {advice}")
