"""Replaces a server's weights, and proves that it did. vLLM only warns of a tensor that it fails to load.

Its tensors are fused, padded and split over GPUs, so their checksums are not those of the files. They are therefore
zeroed first, and none may still be zero afterwards. Nothing here has a tolerance, so any size of update will do.
"""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from ratchet.engines.vllm.server import Checksums, Server
from ratchet.engines.vllm.weight_files import files_of_tensors, output_layer
from ratchet.errors import InputError, RatchetError
from ratchet.models.locate import ModelFolder
from ratchet.workers.lifetime import scratch_folder

log = logging.getLogger(__name__)

EMPTY = hashlib.sha256().hexdigest()
_QUESTION = [0, 0]


class Reloader:
    def __init__(self, server: Server, load: Callable[[ModelFolder], None]) -> None:
        """`load` makes the server read a folder, which may hold only some of the tensors."""
        self._server = server
        self._load = load
        self._zeros: Checksums | None = None
        self._needs_decoys = True
        self._sources: dict[frozenset[tuple[str, str]], Path] = {}
        """The folder that last gave each set of checksums."""

    def remember(self, weights: ModelFolder) -> None:
        """The server has just started with these."""
        with suppress(InputError):
            self._sources[frozenset(self._server.checksums().items())] = weights.path

    def replace(self, weights: ModelFolder) -> None:
        server, zeros = self._server, self._checksums_of_zeros()
        decoys = self._answers_under_decoys(weights) if self._needs_decoys else []
        if zeros:
            server.zero_weights()
        self._load(weights)
        if decoys and decoys[1] in (decoys[0], server.logprobs_of(_QUESTION)):
            raise self._refusal(weights, "its output layer does not change")
        if zeros:
            found = server.checksums()
            if wrong := _not_loaded(found, zeros, weights.path) or self._from_elsewhere(found, weights.path):
                raise self._refusal(weights, f"its checksums show other values in {', '.join(wrong[:3])}")
            self._sources[frozenset(found.items())] = weights.path
            self._needs_decoys = False

    def _checksums_of_zeros(self) -> Checksums:
        """Empty if the server gives none."""
        if self._zeros is None:
            try:
                self._server.zero_weights()
                self._zeros = self._server.checksums()
                # On a CPU vLLM computes with packed copies of its matrices, and lists the matrices as empty.
                self._needs_decoys = any(key.endswith(".weight") and self._zeros[key] == EMPTY for key in self._zeros)
            except InputError:
                self._zeros = {}
                log.warning(
                    "%s has no /weight_checker, so of new weights only the output layer is checked. "
                    "Use vLLM 0.32 or later, and let that route through any proxy.",
                    self._server.name,
                )
        return self._zeros

    def _answers_under_decoys(self, weights: ModelFolder) -> list[list[float]]:
        """Two made-up output layers, which must give different answers. This finds what checksums do not cover.

        The question's row is the same in both. So where it is also an embedding, only the output layer sees a change.
        """
        if not (name := output_layer(homes := files_of_tensors(weights.path))):
            return []
        if self._zeros:
            self._load(weights)  # the other layers are zero
        decoy = torch.zeros_like(safe_open(homes[name], "pt").get_tensor(name))
        row, answers = torch.linspace(-1, 2, decoy.shape[1]), []
        for others in (-row, row):
            decoy[:], decoy[_QUESTION[0]] = others, row
            with scratch_folder() as folder:
                save_file({name: decoy}, folder / "model.safetensors")
                self._load(ModelFolder("a decoy", folder))
            answers.append(self._server.logprobs_of(_QUESTION))
        return answers

    def _from_elsewhere(self, found: Checksums, folder: Path) -> list[str]:
        """If another folder gave the same checksums: the tensors that the server holds as that folder has them."""
        other = self._sources.get(frozenset(found.items()), folder)
        held, homes, wrong = set(found.values()), files_of_tensors(folder), []
        for name, old in _tensors(other) if other != folder else ():
            if name in homes and not torch.equal(old, new := safe_open(homes[name], "pt").get_tensor(name)):
                olds, news = _digests(old), _digests(new)
                wrong += [name] if olds & held and not news & held else []
        return wrong

    def _refusal(self, weights: ModelFolder, sign: str) -> RatchetError:
        return RatchetError(
            f"{self._server.name} was given the weights of {weights.name}, and {sign}. "
            "Upgrade vLLM, or set generate.engine to transformers."
        )


def _not_loaded(found: Checksums, zeros: Checksums, folder: Path) -> list[str]:
    """The tensors that are zero on every GPU, unless the folder has as many biases, or other tensors, that are."""
    names = {key: key.rpartition(":")[2] for key in zeros}
    written = {name for key, name in names.items() if found.get(key, zeros[key]) != zeros[key] or zeros[key] == EMPTY}
    if not (blank := sorted(set(names.values()) - written)):
        return []
    # In float16, the narrowest type that a server may use, more values round to zero.
    meant = Counter(name.endswith("bias") for name, tensor in _tensors(folder) if not tensor.half().any())
    surplus = Counter(name.endswith("bias") for name in blank) - meant
    return [name for name in blank if name.endswith("bias") in surplus]


def _tensors(folder: Path) -> Iterator[tuple[str, torch.Tensor]]:
    return ((name, safe_open(file, "pt").get_tensor(name)) for name, file in files_of_tensors(folder).items())


def _digests(tensor: torch.Tensor) -> set[str]:
    """In each precision that a server may hold it in."""
    forms = (tensor.to(dtype).reshape(-1) for dtype in (torch.bfloat16, torch.float16, torch.float32))
    return {hashlib.sha256(form.view(torch.uint8).numpy().data).hexdigest() for form in forms}
