"""A model's weights, laid out for a running vLLM to load."""

import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file

from ratchet.models.locate import ModelFolder
from ratchet.workers.lifetime import scratch_folder

_HEAD = "lm_head.weight"
_EMBEDDINGS = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight")


@contextmanager
def laid_out_for_vllm(weights: ModelFolder, shared_folder: str | None = None) -> Iterator[Path]:
    """A folder of links to the weights, or of copies if it has to be in a folder that another machine sees."""
    with scratch_folder(shared_folder) as folder:
        files = list(weights.path.glob("model*.safetensors"))
        for file in files:
            if shared_folder:
                shutil.copyfile(file, folder / file.name)
            else:
                (folder / file.name).symlink_to(file)
        _add_tied_head(weights.path, folder / "head.safetensors")
        if shared_folder:  # the server may run as another user
            for path in (folder, *folder.iterdir()):
                path.chmod(0o755)
        yield folder


def files_of_tensors(folder: Path) -> dict[str, Path]:
    files = folder.glob("model*.safetensors")
    return {name: file for file in files for name in safe_open(file, "pt").keys()}  # noqa: SIM118


def output_layer(names: Collection[str]) -> str | None:
    """The tensor that it is made from: its own, or else the embeddings."""
    return next((name for ends in (_HEAD, _EMBEDDINGS) for name in names if name.endswith(ends)), None)


def _add_tied_head(folder: Path, path: Path) -> None:
    """A checkpoint leaves out an output layer that is tied to the embeddings.

    On a CPU vLLM keeps a packed copy of that layer, and goes on using the old one unless it is loaded by name.
    """
    name = output_layer(homes := files_of_tensors(folder))
    if name and not name.endswith(_HEAD):
        save_file({_HEAD: safe_open(homes[name], "pt").get_tensor(name)}, path)
