"""A vLLM server that someone else runs."""

import logging
import os
import shutil
import time
import uuid
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

from ratchet.engines.vllm.reload import Reloader
from ratchet.engines.vllm.server import SECONDS_FOR_A_BUCKET, Sent, Server, ServerFault
from ratchet.engines.vllm.weight_files import laid_out_for_vllm
from ratchet.errors import InputError, RatchetError
from ratchet.models.locate import ModelFolder
from ratchet.recipe.hardware import Vllm
from ratchet.records import Row
from ratchet.workers.lifetime import scratch_folder

log = logging.getLogger(__name__)

_NOT_ITS_OWN = "ratchet-run"
"""Begins the version of a server's weights while they are not the model that it is named for."""
_IN_TRANSFER = f"{_NOT_ITS_OWN}-transfer"


class AttachedServer(Server):
    def __init__(
        self,
        settings: Vllm,
        start: ModelFolder,
        probe: list[int],
        gets_weights: bool,
        section: str = "generate.vllm.",
        model_key: str = "served_model",
    ) -> None:
        """Refuses a server with another model, or one that must get new weights and cannot.

        `section` and `model_key` tell the user where the settings came from.
        """
        url = (settings.url or "").rstrip("/").removesuffix("/v1")
        super().__init__(settings, url, key=settings.api_key)
        self.name = f"The server at {url}"
        self._start = start = start.origin if gets_weights and start.origin else start
        self._probe = probe
        self._gets_weights = gets_weights
        self._reloader = Reloader(self, self._read)
        self._whole: ModelFolder | None = None
        self._last_seen: str | list[float] | None = None
        try:
            cards = self.request("GET", "/v1/models", timeout=30)["data"]
        except ServerFault as error:
            raise InputError(f"{error} Start it, or correct {section}url.") from None
        card = next((card for card in cards if self._is_our_model(card)), None)
        if card is None:
            raise InputError(
                f"{self.name} serves {', '.join(each['id'] for each in cards) or 'nothing'}, not {start.name}. "
                f"If one of those is the same model, name it in {section}{model_key}."
            )
        self.model, self.context = card["id"], card.get("max_model_len")
        if gets_weights:
            self._require_replaceable_weights()
        else:
            self._require_its_own_weights()

    def load(self, weights: ModelFolder) -> None:
        self.weights = weights
        if not self._gets_weights:
            return
        # Even the starting model is loaded anew: a run that was killed leaves its last weights in the server.
        has_base = weights.base and weights.base == self._whole and self._identity() == self._last_seen
        self._last_seen = None
        self.use_adapter(None)
        if not has_base:
            self._whole, whole = None, weights.base or weights
            self._set_version(_NOT_ITS_OWN)
            self._reloader.replace(whole)
            if whole == self._start:
                self._set_version("ratchet-start")
            self._whole = whole
        if weights.base:
            self._read_adapter(weights)
        self._last_seen = self._identity()

    def recover(self) -> None:
        deadline = time.monotonic() + self.settings.start_timeout
        if not self.is_healthy():
            log.warning("%s is down. Waiting for it to come back.", self.name)
        while not self.is_healthy():
            if time.monotonic() > deadline:
                raise RatchetError(f"{self.name} did not come back within generate.vllm.start_timeout.")
            time.sleep(1)
        # A server that was restarted answers from the weights that it was started with.
        is_unsure = self._has_lost_adapter or not self._last_seen
        if self.weights and self._gets_weights and (is_unsure or self._identity() != self._last_seen):
            if isinstance(self.weights, Sent):
                raise self._lost()
            self.load(self.weights)

    def connect(self, init_info: Row) -> None:
        try:
            super().connect(init_info)
        except ServerFault as error:
            raise ServerFault(f"""{error} It needs --weight-transfer-config '{{"backend": "nccl"}}'.""") from None

    def begin_update(self) -> None:
        self._last_seen = self._whole = None
        self._set_version(_IN_TRANSFER)
        super().begin_update()

    def finish_update(self, version: str) -> None:
        super().finish_update(version := f"{_NOT_ITS_OWN}-{version}")
        self._last_seen = version

    def close(self) -> None:
        """Give the server its own weights back, so that nobody gets ours under its name."""
        if self.weights not in (None, self._start):
            self.load(self._start)

    def _set_version(self, kind: str) -> None:
        with suppress(InputError):  # it has no such route
            self.request("POST", "/update_weight_version", {"new_version": f"{kind}-{uuid.uuid4().hex}"})

    def _version(self) -> str:
        with suppress(InputError):
            return self.request("GET", "/weight_info", timeout=30)["weight_version"]
        return ""

    def _identity(self) -> str | list[float]:
        """What a restart, or a load by another client, changes. Log-probs may not show a very small update."""
        version = self._version()
        if version.startswith("ratchet-"):
            return version
        with suppress(ServerFault) if self._adapter else nullcontext():  # it knows the adapter's name no more
            return self.logprobs_of(self._probe)
        return ""

    def _end_broken_update(self) -> None:
        """A run that died in a transfer has left it paused, with layers that wait for their weights."""
        finish = partial(self.request, "POST", "/finish_weight_update", {}, SECONDS_FOR_A_BUCKET)
        try:
            try:
                finish()
            except ServerFault:  # a failed bucket has closed the update, and left the layers as they were
                self.request("POST", "/start_weight_update", timeout=SECONDS_FOR_A_BUCKET)
                finish()
        except ServerFault:
            raise InputError(f"{self.name} still waits for the weights of a run that has died. Restart it.") from None
        self._resume()

    def _read_adapter(self, adapter: ModelFolder) -> None:
        with scratch_folder(self.settings.weights_folder) as folder:
            for file in adapter.files:
                Path(shutil.copyfile(file, folder / file.name)).chmod(0o644)
            folder.chmod(0o755 if self.settings.weights_folder else 0o700)  # the server may run as another user
            self.use_adapter(adapter, str(folder))

    def _require_its_own_weights(self) -> None:
        with suppress(ServerFault):  # as a gateway may answer a route that it does not know
            if self._version().startswith(_NOT_ITS_OWN):
                raise InputError(
                    f"{self.name} holds the weights of a run, not those of {self._start.name}. "
                    "Let that run finish, or restart the server."
                )

    def _is_our_model(self, card: dict[str, str]) -> bool:
        if self.settings.served_model:
            return card["id"] == self.settings.served_model
        source = card.get("root") or card["id"]  # what it was started with; the id may be any alias
        if self._start.commit:
            in_cache = f"/models--{self._start.name.replace('/', '--')}/"
            return self._start.name in (source, card["id"]) or in_cache in source
        return Path(source).resolve() == self._start.path.resolve()

    def _require_replaceable_weights(self) -> None:
        try:
            answer = self.request("GET", "/is_sleeping", timeout=30)  # a harmless route of the same family
        except InputError:
            raise InputError(
                f"{self.name} cannot take new weights, so it can serve single stages but not a loop. Start it with "
                "VLLM_SERVER_DEV_MODE=1, or remove generate.vllm.url to let Ratchet start its own."
            ) from None
        if answer["is_sleeping"] and self._version().startswith(_IN_TRANSFER):
            self._end_broken_update()
        elif answer["is_sleeping"]:  # it passes for healthy, but its weights have no memory to be loaded into
            raise InputError(f"{self.name} is asleep. If nobody else needs its GPUs, wake it with POST /wake_up.")
        shared = self.settings.weights_folder
        if shared and not (Path(shared).is_dir() and os.access(shared, os.W_OK)):
            raise InputError(f"generate.vllm.weights_folder, {shared}, is not a folder that you may write to.")
        if not (self.settings.is_on_this_machine or shared):
            raise InputError(
                f"{self.name} reads new weights from its own disk. Set generate.vllm.weights_folder to a folder "
                "that it and this machine both see under the same path."
            )

    def _read(self, weights: ModelFolder) -> None:
        try:
            with laid_out_for_vllm(weights, self.settings.weights_folder) as folder:
                self.read_weights(str(folder))
        except ServerFault as error:
            if not self.is_healthy():
                raise
            self.weights = None
            raise InputError(
                f"{error} It may not see {folder}: set generate.vllm.weights_folder to a folder that both see. "
                "Restart the server too, because a load that fails leaves vLLM with no weights."
            ) from None
