"""What can be asked of any vLLM server over HTTP."""

import re
import ssl
import time
import uuid
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import httpx

from ratchet.engines.http import HttpClient, spawn
from ratchet.errors import InputError, RatchetError, TransientError, first_line
from ratchet.models.locate import ModelFolder
from ratchet.recipe.hardware import Vllm
from ratchet.records import Row

Checksums = dict[str, str]
"""The SHA-256 of each tensor's bytes on each GPU, by keys such as `dp0:pp0:pcp0:tp1:model.norm.weight`."""


SECONDS_FOR_A_BUCKET = 120
"""A server waits for ever in a transfer from which a peer has gone."""


@dataclass(frozen=True)
class Sent:
    """Weights that came straight from the trainer. No folder holds them."""

    version: str


class ServerFault(RatchetError):
    """A request failed for a reason that may pass."""


class Server(ABC):
    name: str
    """For messages."""
    model: str
    """Its name for the model."""
    context: int | None = None

    def __init__(self, settings: Vllm, url: str, socket: str | None = None, key: str | None = None) -> None:
        self.settings = settings
        self.weights: ModelFolder | Sent | None = None
        """What it should be answering from."""
        self.identity = uuid.uuid4().hex
        """Changes when it is restarted."""
        self._adapter: tuple[str, ModelFolder] | None = None
        """The one that requests name, with that name."""
        self._has_lost_adapter = False
        self._socket = socket
        self._key = key
        self._http = HttpClient(url, key, ssl.create_default_context(), socket)

    @abstractmethod
    def load(self, weights: ModelFolder) -> None:
        """Answer from these weights from now on, with nothing cached from others. They may be an adapter."""

    @abstractmethod
    def recover(self) -> None:
        """After a failed request: return once the server is up again, and holds the weights that it should."""

    def park(self) -> None:  # noqa: B027
        """Leave the GPU to another role."""

    def unpark(self) -> None: ...  # noqa: B027

    def close(self) -> None: ...  # noqa: B027

    def request(self, method: str, route: str, body: Any = None, timeout: float | None = None) -> Any:
        return spawn(self.send(method, route, body, timeout)).result()

    async def send(self, method: str, route: str, body: Any = None, timeout: float | None = None) -> Any:
        try:
            reply = await self._http.request(
                method, route, body, httpx.Timeout(timeout or self.settings.request_timeout)
            )
            if reply.is_success:
                is_text = not reply.content or route.endswith("load_lora_adapter")
                return None if is_text else reply.json()
        except (httpx.HTTPError, ValueError) as error:
            raise ServerFault(f"{self.name} gave no answer: {first_line(error)}.") from None
        if reply.status_code == 403 and "--enable-scale-out" in reply.text:
            raise InputError(f"{self.name} takes no images beside token ids. Restart it with --enable-scale-out.")
        if reply.status_code in (401, 403):
            raise InputError(f"{self.name} refuses the key. Put the right one in {self.settings.api_key_variable}.")
        text = reply.text.replace(self._key, "***") if self._key else reply.text
        lacks_adapter = bool(reply.status_code == 404 and self._adapter and self._adapter[0] in text)
        self._has_lost_adapter |= lacks_adapter
        kind = ServerFault if reply.status_code in (408, 429) or reply.is_server_error or lacks_adapter else InputError
        raise kind(f"{self.name} answered {route} with {reply.status_code}: {text.strip():.400}")

    async def complete(self, prompt: list[int], timeout: float | None = None, **parameters: Any) -> dict[str, Any]:
        body = {"prompt": prompt, "return_token_ids": True, "logprobs": 0, **parameters}
        return (await self._generate("/v1/completions", body, timeout))["choices"][0]

    async def complete_with_images(
        self, prompt: list[int], images: list[dict[str, Any]], expanded: list[int], parameters: dict[str, Any]
    ) -> dict[str, Any]:
        """As `complete`. The server expands each placeholder of `prompt`, and must arrive at the trainer's ids."""
        body = {"token_ids": prompt, "content_parts": images, "return_token_ids": True}
        reply = await self._generate("/inference/v1/generate", body | {"sampling_params": parameters | {"logprobs": 0}})
        if reply["prompt_token_ids"] != expanded:
            raise InputError(
                f"{self.name} makes other tokens of a prompt's images than the trainer does "
                f"({len(reply['prompt_token_ids'])} in all, against {len(expanded)}). Give it the recipe's "
                "image_processor settings as --mm-processor-kwargs, or set generate.engine to transformers."
            )
        [choice] = reply["choices"]
        return choice | {"logprobs": {"token_logprobs": [each["logprob"] for each in choice["logprobs"]["content"]]}}

    async def _generate(self, route: str, body: Row, timeout: float | None = None) -> Any:
        name = self._adapter[0] if self._adapter else self.model
        reply = await self.send("POST", route, body | {"model": name}, timeout)
        if self._adapter and (reply.get("model") or name) != name:
            raise RatchetError(f"{self.name} answered from {reply['model']}, and not from the adapter {name}.")
        return reply

    def logprobs_of(self, ids: list[int]) -> list[float]:
        return spawn(self.prompt_logprobs(ids)).result()

    def detokenize(self, ids: list[int]) -> str:
        return self.request("POST", "/detokenize", {"model": self.model, "tokens": ids})["prompt"]

    async def prompt_logprobs(self, ids: list[int]) -> list[float]:
        """Those of each token after the first."""
        positions = (await self.complete(ids, max_tokens=1, temperature=0, prompt_logprobs=0))["prompt_logprobs"]
        return [position[str(token)]["logprob"] for token, position in zip(ids[1:], positions[1:], strict=True)]

    async def classify(self, ids: list[int], timeout: float | None = None) -> list[float]:
        """The outputs of a pooling model's head, before any softmax or sigmoid."""
        body = {"model": self.model, "input": ids, "use_activation": False}
        return (await self.send("POST", "/classify", body, timeout))["data"][0]["probs"]

    def is_healthy(self) -> bool:
        with suppress(ServerFault):
            self.request("GET", "/health", timeout=10)
            return True
        return False

    def tokens_so_far(self) -> float | None:
        """A count that grows while it computes. Its health route answers even when its engine is frozen."""
        with suppress(httpx.HTTPError):
            metrics = spawn(self._http.request("GET", "/metrics", None, httpx.Timeout(10))).result().text
            counts = re.findall(r"^vllm:(?:prompt|generation)_tokens_total\{.*\} (\S+)$", metrics, re.MULTILINE)
            return sum(map(float, counts)) if counts else None
        return None

    def sleep(self, keep_weights: bool = True) -> None:
        """Drop the cache, and either move the weights to host memory or drop them too. vLLM keeps buffers itself."""
        self.request("POST", f"/sleep?level={1 if keep_weights else 2}")

    def wake(self, only: str | None = None) -> None:
        """It computes again once both `weights` and `kv_cache` have their memory."""
        self.request("POST", f"/wake_up?tags={only}" if only else "/wake_up")

    def checksums(self) -> Checksums:
        return self.request("POST", "/weight_checker", {"action": "checksum"})["checksums"]

    def zero_weights(self) -> None:
        self.request("POST", "/weight_checker", {"action": "reset"})

    def read_weights(self, path: str) -> None:
        """`path` is as the server sees it."""
        self.request("POST", "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}})
        # Reloading drops the encoded images but not the scheduler's record of them, and the engine dies on the next.
        self.request("POST", "/reset_encoder_cache")
        deadline = time.monotonic() + 60
        # It reports failure, with status 200, while any request still holds a block.
        while not (self.request("POST", "/reset_prefix_cache?reset_running_requests=true") or {}).get("success", True):
            if time.monotonic() > deadline:
                raise ServerFault(f"{self.name} cannot empty its prefix cache. Is another client using it?")
            time.sleep(0.5)

    def use_adapter(self, adapter: ModelFolder | None, path: str | None = None) -> None:
        """Or none. Each gets a name that no other has had, because the prefix cache goes by the name."""
        before, self._adapter, self._has_lost_adapter = self._adapter, None, False
        if before:
            with suppress(InputError):  # a restart has lost it
                self.request("POST", "/v1/unload_lora_adapter", {"lora_name": before[0]})
        if adapter:
            name = f"ratchet-{uuid.uuid4().hex}"
            self.request("POST", "/v1/load_lora_adapter", {"lora_name": name, "lora_path": path or str(adapter.path)})
            self._adapter = name, adapter

    def workers(self) -> int:
        """The processes that hold a part of the model. 0 unless it has been given weights, and is up."""
        with suppress(ServerFault):
            return self.request("GET", "/get_world_size")["world_size"] if self.weights and self.is_healthy() else 0
        return 0

    def connect(self, init_info: Row) -> None:
        self.request("POST", "/shutdown_weight_transfer_engine", timeout=SECONDS_FOR_A_BUCKET)  # of an earlier trainer
        self.request("POST", "/init_weight_transfer_engine", {"init_info": init_info}, SECONDS_FOR_A_BUCKET)

    def begin_update(self) -> None:
        self.weights = None
        self._pause()
        self.request("POST", "/start_weight_update")

    def receive_bucket(self, update_info: Row) -> None:
        self.request("POST", "/update_weights", {"update_info": update_info}, SECONDS_FOR_A_BUCKET)

    def finish_update(self, version: str) -> None:
        self.request("POST", "/finish_weight_update", {"weight_version": version})
        self._resume()
        self.weights = Sent(version)

    def _pause(self) -> None:
        self.request("POST", "/pause?mode=abort&clear_cache=true")

    def _resume(self) -> None:
        self.request("POST", "/resume")

    def _lost(self) -> TransientError:
        return TransientError(f"{self.name} has lost the weights that the trainer sent it.")
