"""A vLLM server that someone else runs."""

import logging
import shutil
import time
from pathlib import Path
from urllib.parse import urlsplit

from ratchet.errors import InputError, RatchetError
from ratchet.generate.vllm.server import Server, ServerFault
from ratchet.models.locate import ModelFolder
from ratchet.recipe.hardware import Vllm
from ratchet.workers.tether import scratch_folder

log = logging.getLogger(__name__)


class AttachedServer(Server):
    def __init__(self, settings: Vllm, start: ModelFolder, probe: list[int], gets_weights: bool) -> None:
        """Refuses a server with another model, or one that must get new weights and cannot."""
        url = (settings.url or "").rstrip("/").removesuffix("/v1")
        super().__init__(settings, url, key=settings.api_key)
        self.name = f"The server at {url}"
        self._start = start
        self._probe = probe
        self._gets_weights = gets_weights
        self._last_seen: list[float] | None = None
        try:
            cards = self.request("GET", "/v1/models", timeout=30)["data"]
        except ServerFault as error:
            raise InputError(f"{error} Start it, or correct generate.vllm.url.") from None
        card = next((card for card in cards if self._is_our_model(card)), None)
        if card is None:
            raise InputError(
                f"{self.name} serves {', '.join(each['id'] for each in cards) or 'nothing'}, not {start.name}. "
                "If one of those is the same model, name it in generate.vllm.served_model."
            )
        self.model, self.context, self._own_weights = card["id"], card.get("max_model_len"), card.get("root")
        if gets_weights:
            self._require_replaceable_weights(url)

    def load(self, weights: ModelFolder) -> None:
        self.weights = weights
        if not self._gets_weights:
            return
        # Even the starting model is loaded anew: a run that was killed leaves its last weights in the server.
        if weights == self._start and self.settings.weights_folder:
            with scratch_folder(self.settings.weights_folder) as folder:
                folder.chmod(0o755)
                for file in weights.files:
                    shutil.copyfile(file, folder / file.name)
                self._replace_or_restore(folder)
        else:
            self._replace_or_restore(weights.path)
        self._last_seen = self.logprobs_of(self._probe)

    def recover(self) -> None:
        deadline = time.monotonic() + self.settings.start_timeout
        if not self.is_healthy():
            log.warning("%s is down. Waiting for it to come back.", self.name)
        while not self.is_healthy():
            if time.monotonic() > deadline:
                raise RatchetError(f"{self.name} did not come back within generate.vllm.start_timeout.")
            time.sleep(1)
        # A server that was restarted answers from the weights that it was started with.
        if self.weights and self._gets_weights and self.logprobs_of(self._probe) != self._last_seen:
            self.load(self.weights)

    def close(self) -> None:
        """Give the server its own weights back, so that nobody gets ours under its name."""
        if self._gets_weights and self.weights and self._own_weights:
            self.replace_weights(self._own_weights)

    def _is_our_model(self, card: dict[str, str]) -> bool:
        if self.settings.served_model:
            return card["id"] == self.settings.served_model
        source = card.get("root") or card["id"]  # what it was started with; the id may be any alias
        if self._start.commit:
            in_cache = f"/models--{self._start.name.replace('/', '--')}/"
            return self._start.name in (source, card["id"]) or in_cache in source
        return Path(source).resolve() == self._start.path.resolve()

    def _require_replaceable_weights(self, url: str) -> None:
        try:
            self.request("GET", "/is_sleeping", timeout=30)  # a harmless route of the same family
        except InputError:
            raise InputError(
                f"{self.name} cannot take new weights, so it can serve single stages but not a loop. Start it with "
                "VLLM_SERVER_DEV_MODE=1, or remove generate.vllm.url to let Ratchet start its own."
            ) from None
        if urlsplit(url).hostname not in ("127.0.0.1", "localhost", "::1") and not self.settings.weights_folder:
            raise InputError(
                f"{self.name} reads new weights from its own disk. Set generate.vllm.weights_folder to a folder "
                "that it and this machine both see under the same path."
            )

    def _replace_or_restore(self, folder: Path) -> None:
        try:
            self.replace_weights(str(folder))
        except ServerFault as error:
            if not self.is_healthy():
                raise
            self.close()  # a load that fails half-way leaves it with no usable weights
            raise InputError(
                f"{error} It may not see {folder}: set generate.vllm.weights_folder to a folder that both see."
            ) from None
