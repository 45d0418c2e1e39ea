"""Settings that say where the work runs. None of them shapes results."""

import os
import re
import shlex
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, PrivateAttr, model_validator

from ratchet.errors import InputError
from ratchet.recipe.base import HOW_TO_RUN, LOCATION, Section
from ratchet.urls import refuse_credentials

Role = Literal["sampler", "trainer", "scorer"]
Indices = Annotated[list[NonNegativeInt] | None, Field(min_length=1), HOW_TO_RUN]


class Gpus(Section):
    """Which GPUs each role gets, as indices into those that are visible. Roles that share a GPU take turns on it."""

    trainer: Indices = None
    """Defaults to the first `train.processes`."""
    sampler: Indices = None
    """Defaults to GPUs that the trainer leaves free if there are enough, else to the first ones."""
    scorer: Indices = None
    """For reward models. Defaults to a GPU that is still free, else to the sampler's last."""


class Vllm(Section):
    command: Annotated[str | None, HOW_TO_RUN] = None
    """The `vllm` program to start, which may be another environment's. Defaults to `RATCHET_VLLM`, else `vllm`."""
    tensor_parallel_size: Annotated[PositiveInt, HOW_TO_RUN] = 1
    """GPUs for each server."""
    replicas: Annotated[PositiveInt | None, HOW_TO_RUN] = None
    """Servers that share the work. Defaults to as many as fill `gpus.sampler`, else 1."""
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1), HOW_TO_RUN] = 0.8
    """The share of each GPU's memory that a server takes while it is awake."""
    prefix_caching: Annotated[bool, HOW_TO_RUN] = True
    """Lets the answers to a prompt share its computation."""
    args: Annotated[list[str], BeforeValidator(lambda given: _words(given)), HOW_TO_RUN] = []
    """More arguments for `vllm serve`. They come last, and so override Ratchet's."""
    start_timeout: Annotated[float, Field(gt=0), HOW_TO_RUN] = 1800
    """Seconds to wait for a server to start, or for an attached one to come back."""
    url: Annotated[str | None, HOW_TO_RUN] = None
    """Attach to the server at this address instead of starting one."""
    api_key_variable: Annotated[str, Field(pattern=r"^[A-Z_][A-Z0-9_]*$"), HOW_TO_RUN] = "VLLM_API_KEY"
    """The environment variable that holds the attached server's key. Recipes are stored, so they never hold it."""
    block: Annotated[str | None, HOW_TO_RUN] = None
    """The name of an inference-endpoint block in Prefect, which supplies the address and the key."""
    served_model: Annotated[str | None, HOW_TO_RUN] = None
    """The attached server's name for the model, if it is not the recipe's `model`."""
    weights_folder: Annotated[str | None, LOCATION, HOW_TO_RUN] = None
    """A folder that the attached server sees under the same path, through which new weights reach it."""
    concurrency: Annotated[PositiveInt, HOW_TO_RUN] = 256
    """Requests in flight to each server."""
    request_timeout: Annotated[float, Field(gt=0), HOW_TO_RUN] = 1800
    """Seconds for one answer, after which it is asked for again."""

    _api_key: str | None = PrivateAttr(None)

    @property
    def api_key(self) -> str | None:
        key = (self._api_key or os.environ.get(self.api_key_variable, "")).strip()
        if not (key.isascii() and key.isprintable()):  # the HTTP client's own error would quote it
            raise InputError("The vLLM server's key holds characters that cannot be sent. Copy it again.")
        return key or None

    def attach(self, url: str, api_key: str | None) -> None:
        """Use this address and key. The key is in no dump of the recipe."""
        refuse_credentials(url)
        self.url, self._api_key = url, api_key

    @model_validator(mode="after")
    def _holds_no_secret(self) -> Self:
        if self.url and not self.url.startswith(("http://", "https://")):
            raise ValueError("the url should start with http:// or https://")
        refuse_credentials(self.url or "")
        for argument in self.args:
            if re.match(r"--(api.key|hf.token)", argument):
                raise InputError("generate.vllm.args cannot hold a key or token, because recipes are stored.")
            if re.match(r"--(host|port|uds|served.model.name)(=|$)", argument):
                raise ValueError(f"Ratchet sets {argument.partition('=')[0]} itself; remove it from args")
        return self


def _words(given: object) -> object:
    """Arguments may be one text, as in a shell."""
    if isinstance(given, str):
        return shlex.split(given)
    return [str(word) for word in given] if isinstance(given, list) else given
