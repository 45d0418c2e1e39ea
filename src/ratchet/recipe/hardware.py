"""Settings that say where the work runs. None of them shapes results."""

import os
import re
import shlex
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt, PrivateAttr, field_validator

from ratchet.errors import InputError
from ratchet.recipe.base import HOW_TO_RUN, LOCATION, Section
from ratchet.urls import refuse_credentials

Role = Literal["sampler", "trainer", "scorer", "teacher"]
Indices = Annotated[list[NonNegativeInt] | None, Field(min_length=1), HOW_TO_RUN]
VllmArguments = Annotated[
    list[str], BeforeValidator(lambda given: _words(given)), AfterValidator(lambda words: _arguments(words)), HOW_TO_RUN
]
Variable = Annotated[str, AfterValidator(lambda name: _variable(name)), HOW_TO_RUN]


class Gpus(Section):
    """Which GPUs each role gets, as indices into those that are visible. Roles that share a GPU take turns on it."""

    trainer: Indices = None
    """Defaults to the first `train.processes`."""
    sampler: Indices = None
    """Defaults to GPUs that the trainer leaves free if there are enough, else to the first ones."""
    scorer: Indices = None
    """For reward models and judges, which are spread over all that are named; a judge on `transformers` takes the
    first. Defaults to a GPU that is still free, else to the sampler's last."""
    teacher: Indices = None
    """On `vllm` it is spread over all of them. Defaults to a GPU that is still free, else to the sampler's last."""


class Endpoint(Section):
    url: Annotated[str | None, HOW_TO_RUN] = None
    """Use the vLLM server at this address instead of starting one."""
    api_key_variable: Variable = "VLLM_API_KEY"
    """The environment variable that holds the server's key. Recipes are stored, so they never hold it."""
    block: Annotated[str | None, HOW_TO_RUN] = None
    """The name of an inference-endpoint block in Prefect, which supplies the address and the key."""

    _api_key: str | None = PrivateAttr(None)

    @property
    def is_remote(self) -> bool:
        return bool(self.url or self.block)

    @property
    def api_key(self) -> str | None:
        key = (self._api_key or os.environ.get(self.api_key_variable, "")).strip()
        if not (key.isascii() and key.isprintable()):  # the HTTP client's own error would quote it
            raise InputError(f"The key for {self.url} holds characters that cannot be sent. Copy it again.")
        return key or None

    def attach(self, url: str, api_key: str | None) -> None:
        """Use this address and key. The key is in no dump of the recipe."""
        refuse_credentials(url)
        self.url, self._api_key = url, api_key

    @field_validator("url")
    @classmethod
    def _holds_no_secret(cls, url: str | None) -> str | None:
        if url and not url.startswith(("http://", "https://")):
            raise ValueError("it should start with http:// or https://")
        refuse_credentials(url or "")
        if url and not (urlsplit(url).port != 0 and urlsplit(url).hostname):  # a malformed port raises ValueError
            raise ValueError("it names no host")
        return url


class Vllm(Endpoint):
    command: Annotated[str | None, HOW_TO_RUN] = None
    """The `vllm` program to start, which may be another environment's. Defaults to `RATCHET_VLLM`, else `vllm`."""
    tensor_parallel_size: Annotated[PositiveInt, HOW_TO_RUN] = 1
    """GPUs for each server."""
    replicas: Annotated[PositiveInt | None, HOW_TO_RUN] = None
    """Servers that share the work. Defaults to as many as fill `gpus.sampler`, else 1."""
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1), HOW_TO_RUN] = 0.8
    """The share of each GPU's memory that a server takes while it is awake."""
    prefix_caching: Annotated[bool, HOW_TO_RUN] = True
    """Lets the responses to a prompt share its computation."""
    args: VllmArguments = []
    """More arguments for `vllm serve`. They come last, and so override Ratchet's."""
    start_timeout: Annotated[float, Field(gt=0), HOW_TO_RUN] = 1800
    """Seconds to wait for a server to start, or for an attached one to come back."""
    served_model: Annotated[str | None, HOW_TO_RUN] = None
    """The attached server's name for the model, if it is not the recipe's `model`."""
    weights_folder: Annotated[str | None, LOCATION, HOW_TO_RUN] = None
    """A folder that the attached server sees under the same path, through which new weights reach it."""
    weight_sync: Annotated[Literal["files", "nccl", "ipc"], HOW_TO_RUN] = "files"
    """How new weights reach the servers. `nccl` sends them straight from the trainer's GPUs to others, and `ipc` on
    GPUs that both share. `ratchet doctor` says which work here."""
    concurrency: Annotated[PositiveInt, HOW_TO_RUN] = 256
    """Requests in flight to each server."""
    request_timeout: Annotated[float, Field(gt=0), HOW_TO_RUN] = 1800
    """Seconds for one response, after which it is asked for again."""

    @property
    def is_on_this_machine(self) -> bool:
        return not self.url or urlsplit(self.url).hostname in ("127.0.0.1", "localhost", "::1")


def _arguments(words: list[str]) -> list[str]:
    for argument in words:
        if re.match(r"--(api.key|hf.token)", argument):
            raise InputError("vLLM's arguments cannot hold a key or token, because recipes are stored.")
        if re.match(r"--(host|port|uds|served.model.name)(=|$)", argument):
            raise ValueError(f"Ratchet sets {argument.partition('=')[0]} itself; remove it")
    return words


def _variable(name: str) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):  # not quoted, since it may be the key itself
        raise ValueError("give the name of an environment variable, in capitals, and put the key in that")
    return name


def _words(given: object) -> object:
    """Arguments may be one text, as in a shell."""
    if isinstance(given, str):
        return shlex.split(given)
    return [str(word) for word in given] if isinstance(given, list) else given
