"""From a model's name to a local folder and a fingerprint."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import disable_progress_bars, filter_repo_objects  # type: ignore[attr-defined]

from ratchet.errors import InputError, TransientError, first_line
from ratchet.models.checksums import Checksums
from ratchet.terminal import console
from ratchet.urls import Fetched

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
TOKENIZER = ["*token*.json", "tekken.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken", "chat_template.*"]
_DESCRIPTION = ["config.json", "generation_config.json", "*processor_config.json", "model*.index.json", *TOKENIZER]
_CODE = ["*.py"]
_WEIGHTS = ["model*.safetensors"]
_ADAPTER = [ADAPTER_CONFIG, ADAPTER_WEIGHTS]
_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class ModelFolder:
    name: str
    path: Path
    commit: str | None = None
    """On the hub, or the hash of the tensors of a run's checkpoint."""
    base: "ModelFolder | None" = None
    """If this is a PEFT adapter, the model that it applies to. Workers are given the two merged."""
    checksums: Checksums | None = field(default=None, compare=False)
    """Of a user's folder, as it was found. The hub's cache and Ratchet's own folders do not change."""
    origin: "ModelFolder | None" = field(default=None, compare=False)
    """Of a run's checkpoint, the model that it was trained from. A server that serves that can take its weights."""

    @property
    def files(self) -> list[Path]:
        """The files that make up the model; not a trainer's leftovers or another framework's weights."""
        return _files_of_adapter(self.path) if self.base else _files(self.path)

    def digest(self) -> str:
        own = self.commit or (self.checksums or Checksums(self.path, _files)).digest()
        if self.base and self.base.path == self.path:
            return self.base.digest()  # as stored runs know such a folder
        return f"{own}+{self.base.digest()}" if self.base else own

    def require_unchanged(self) -> None:
        """Cheap while no file has been written to. Call it after using the files, since weights may stay mapped."""
        if self.checksums and (changed := self.checksums.changed()):
            raise InputError(
                f"The model folder {self.name} has changed while it was in use: {', '.join(changed[:5])}. Put the "
                "earlier files back and run the same command again, or start anew with the model as it is now."
            )
        if self.base:
            self.base.require_unchanged()


def locate_model(name: str, commit: str | None = None, weights: bool = True) -> ModelFolder:
    """A local folder as it is, or a hub model downloaded to the cache, with or without its weights.

    `commit` may be an earlier `digest()`, which holds the commit of an adapter's base too.
    """
    if not isinstance(name, Fetched):
        return _locate(name, commit or "", weights, adapters=())
    if name.local:
        origin = locate_model(*name.origin, weights) if name.origin else None
        return ModelFolder(str(name), Path(name.local), commit=name.digest, origin=origin)
    model = locate_model(name.same_as or "", name.digest, weights)
    if name.digest and model.digest() != name.digest:
        raise InputError(f"{name} stands for {name.same_as}, which is no longer the model that that run started from.")
    return model


def _locate(name: str, commits: str, weights: bool, adapters: tuple[str, ...]) -> ModelFolder:
    commit, _, of_base = commits.partition("+")
    if Path(name).is_absolute():
        if not Path(name).is_dir():
            raise InputError(f"The model folder {name} does not exist. Correct the path.")
        model = ModelFolder(name, Path(name))
    else:
        model = _download(name, commit or None, _DESCRIPTION + _CODE + _ADAPTER + (_WEIGHTS if weights else []))
    if not (model.path / ADAPTER_CONFIG).is_file():
        return _as_found(_whole(model, weights), weights)
    if not (model.path / ADAPTER_WEIGHTS).is_file():
        raise InputError(f"The adapter {name} has no {ADAPTER_WEIGHTS}. Save it again with peft's save_pretrained.")
    if any(model.path.glob("model*.safetensors*")):  # transformers too takes these for the base
        return _as_found(replace(model, base=_as_found(_whole(model, weights), weights)), weights)
    base, revision = _base_of(model)
    if base in (*adapters, name):
        raise InputError(f"The adapter {name} is its own base model. Correct base_model_name_or_path.")
    try:
        model = replace(model, base=_locate(base, of_base or revision, weights, (*adapters, name)))
    except InputError as error:
        raise InputError(f"{name} is an adapter, whose {ADAPTER_CONFIG} names the base model {base}. {error}") from None
    return _as_found(model, weights)


def _as_found(model: ModelFolder, is_to_be_loaded: bool) -> ModelFolder:
    if model.commit:
        return model
    checksums = Checksums(model.path, _files_of_adapter if model.base else _files)
    if is_to_be_loaded:
        checksums.record()
    return replace(model, checksums=checksums)


def _whole(model: ModelFolder, weights: bool) -> ModelFolder:
    if not (model.path / "config.json").is_file():
        raise InputError(f"{model.name} has no config.json, so it is not a Hugging Face model.")
    has_weights = any(model.path.glob("model*.safetensors*"))
    if model.commit and (missing := next(_missing_weights(model), None)):
        with _hub_explained(f"The weights of '{model.name}' are not in the cache"):
            has_weights = huggingface_hub.file_exists(model.name, missing, revision=model.commit) and not weights
    if not has_weights:
        raise InputError(f"{model.name} has no safetensors weights. Save it again with transformers' save_pretrained.")
    return model


def _missing_weights(model: ModelFolder) -> Iterator[str]:
    names = ["model.safetensors"]
    if (model.path / _INDEX).is_file() and not (model.path / names[0]).is_file():
        names = sorted(set(_read_json(model.path / _INDEX).get("weight_map", {}).values()))
    return (name for name in names if not (model.path / name).is_file())


def _base_of(adapter: ModelFolder) -> tuple[str, str]:
    """Its name, and its revision on the hub. peft stores a path as it was typed, so it may be relative."""
    config = _read_json(adapter.path / ADAPTER_CONFIG)
    if not (isinstance(name := config.get("base_model_name_or_path"), str) and name):
        raise InputError(f"The adapter {adapter.name} names no base model. Set its base_model_name_or_path.")
    places = [] if adapter.commit else [Path(name).expanduser(), adapter.path / name, adapter.path.parent / name]
    folder = next((place for place in places if place.is_dir()), None)
    return str(folder.resolve()) if folder else name, str(config.get("revision") or "")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a JSON object: {error}. Save the model again.") from None


def _files(folder: Path) -> list[Path]:
    config = folder / "config.json"
    code = _CODE if config.is_file() and b"auto_map" in config.read_bytes() else []
    return matching(folder, _DESCRIPTION + _WEIGHTS + code)


def _files_of_adapter(folder: Path) -> list[Path]:
    return matching(folder, _DESCRIPTION + _ADAPTER)


def matching(folder: Path, patterns: list[str]) -> list[Path]:
    names = sorted(path.name for path in folder.glob("*") if path.is_file())
    return [folder / name for name in filter_repo_objects(names, allow_patterns=patterns)]


def _download(name: str, commit: str | None, patterns: list[str]) -> ModelFolder:
    if not (console.is_terminal and huggingface_hub.try_to_load_from_cache(name, "model.safetensors") is None):
        disable_progress_bars()
    with _hub_explained(f"The model '{name}' is not a folder here"):
        path = huggingface_hub.snapshot_download(name, revision=commit, allow_patterns=patterns, ignore_patterns="*/*")
    return ModelFolder(name, Path(path), commit=Path(path).name)


@contextmanager
def _hub_explained(lack: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # besides its own, the hub's client lets those of its HTTP library through
        cause = error
        while not isinstance(cause, HfHubHTTPError) and isinstance(cause.__cause__, Exception):
            cause = cause.__cause__
        status = cause.response.status_code if isinstance(cause, HfHubHTTPError) else 0
        if huggingface_hub.is_offline_mode():
            raise InputError(f"{lack}, and HF_HUB_OFFLINE forbids a download. Unset it, or name a folder.") from error
        if status == 429 or status >= 500:
            raise TransientError(f"{lack}, and the Hugging Face hub answered {status}. Try again later.") from error
        advice = (
            "Check the name; a private or gated model needs HF_TOKEN" if status else "Check the name and the network"
        )
        raise InputError(
            f"{lack}, and fetching it from the Hugging Face hub failed: {first_line(error)}. {advice}."
        ) from error
