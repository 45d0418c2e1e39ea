"""A checkpoint's LoRA adapter, as a folder that PEFT loads."""

import json
import logging
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

from ratchet.errors import InputError
from ratchet.history.references import start_of
from ratchet.history.state import State
from ratchet.models.locate import ADAPTER_CONFIG, TOKENIZER, locate_model
from ratchet.report.origin import is_local
from ratchet.store.entries import Fingerprint
from ratchet.store.objects import Store

log = logging.getLogger(__name__)

BASE_FOLDER = "base"
_BESIDE = [*TOKENIZER, "generation_config.json", "*processor_config.json"]


def require_adapter(state: State, name: str, iteration: int) -> None:
    assert state.opened
    if not state.opened.recipe["train"].get("lora"):
        raise InputError(f"'{name}' has no adapter, because it does not set train.lora. Export it without --adapter.")
    if not iteration:
        trained = ", ".join(map(str, sorted(state.trained.keys() - state.pruned)))
        way_out = f"Give --iteration, one of: {trained}." if trained else "It has no checkpoint yet."
        raise InputError(f"That is the starting model of '{name}', which has no adapter. {way_out}")


def write_adapter(
    state: State, folder: Store, iteration: int, draft: Path, to: Path, copy_start: Callable[[Path], None]
) -> None:
    """With the run's tokenizer and chat template. A base that exists nowhere else is written too, by `copy_start`."""
    files = state.trained[iteration].model
    own = [file for file in files if PurePosixPath(file.key).parent.name == "adapter"]
    beside = filter_repo_objects(
        (file for file in files if file not in own), allow_patterns=_BESIDE, key=lambda file: Path(file.key).name
    )
    for some in filter(None, (own, list(beside))):
        folder.download_folder(some, draft)
    if base := _standing_base(state):
        name, revision = base.location, None if is_local(base.location) else base.digest
    else:
        (draft / BASE_FOLDER).mkdir()
        copy_start(draft / BASE_FOLDER)
        name, revision = str(to.resolve() / BASE_FOLDER), None
    config = json.loads((draft / ADAPTER_CONFIG).read_bytes()) | {"base_model_name_or_path": name, "revision": revision}
    (draft / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2))


def _standing_base(state: State) -> Fingerprint | None:
    """The starting model, unless that is another run's checkpoint or was merged from an adapter."""
    assert state.opened
    start = start_of(state)
    base = start.root if start and start.root else state.opened.fingerprints["model"]
    if (start and start.files) or "+" in base.digest or Path(base.location, ADAPTER_CONFIG).is_file():
        return None
    if is_local(base.location) and not Path(base.location).is_dir():
        log.warning("The adapter's base model, %s, is not on this machine.", base.location)
    elif is_local(base.location) and locate_model(base.location).digest() != base.digest:
        log.warning(
            "%s has changed since the run began. The adapter fits only the model that was there.", base.location
        )
    return base
