"""A vLLM server that Ratchet starts, restarts and stops."""

import atexit
import json
import logging
import os
import re
import shlex
import shutil
import signal
import sys
import time
import uuid
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path

from ratchet.engines.http import spawn
from ratchet.engines.vllm.adapters import options_for
from ratchet.engines.vllm.reload import Reloader
from ratchet.engines.vllm.server import Sent, Server, ServerFault
from ratchet.engines.vllm.weight_files import laid_out_for_vllm
from ratchet.errors import InputError, RatchetError
from ratchet.models.device import LOOPBACK, Placement
from ratchet.models.locate import ModelFolder
from ratchet.progress import SECONDS_BETWEEN_LINES
from ratchet.recipe import Recipe
from ratchet.recipe.weight_sync import direct_sync, sends_adapters
from ratchet.workers.lifetime import OwnedProcess, scratch_folder

log = logging.getLogger(__name__)

_PREFIX = re.compile(r"^(\(\w+ pid=\d+\) )?(\w+ \d\d-\d\d [\d:]+ \[[^]]*\] )?")
_CAUSE = re.compile(r"^\s*[\w.]*(Error|Exception)\b|\berror:|^\s*Value error")


class ManagedServer(Server):
    """It listens on a socket in a private folder: no key guards the routes that replace weights."""

    def __init__(
        self,
        recipe: Recipe,
        start: ModelFolder,
        placement: Placement,
        scratch: Path,
        replica: int,
        sleeps: bool,
        gets_weights: bool = False,
        owner: str | None = None,
    ) -> None:
        settings = recipe.generate.vllm
        super().__init__(settings, "http://vllm", socket=str(scratch / f"{replica}.sock"))
        self.name = f"vLLM for {owner}" if owner else f"vLLM replica {replica}" if replica else "vLLM"
        self.model = "policy"
        self._start = start
        self._log = scratch / f"{replica}.log"
        self._process: OwnedProcess | None = None
        self._holds: ModelFolder | Sent | None = None
        self._is_ready = self._asleep = False
        self._weights_are_awake = False
        """While the rest sleeps on, so that a trainer on the same GPU can fill them."""
        self._gets_weights = gets_weights
        self._reloader = Reloader(self, self._read)
        # Weights that are about to be replaced need no copy. A reload restores neither a draft model nor all that
        # quantised kernels keep beside their weights.
        is_plain = not any(re.match(r"--spec|--quantization|-q\b|-sc\b", word) for word in settings.args)
        lora = recipe.train.lora if gets_weights and sends_adapters(recipe) else None
        direct = direct_sync(recipe) if gets_weights else None
        self._for_adapters = options_for(lora.rank) if lora else []
        self._keeps_weights = bool(self._for_adapters) or not (gets_weights and is_plain)
        on_gpu = placement.device.type == "cuda"
        self._on_cpu = not on_gpu
        options = {
            "uds": self._socket,
            "served-model-name": self.model,
            "dtype": str(placement.dtype).removeprefix("torch."),
            "load-format": "safetensors",  # or else it may fall back to pickles
            "generation-config": "vllm",
            "logprobs-mode": "processed_logprobs",
            "tensor-parallel-size": settings.tensor_parallel_size,
        } | ({"gpu-memory-utilization": settings.gpu_memory_utilization} if on_gpu else {})
        if recipe.image_processor:
            options["mm-processor-kwargs"] = json.dumps(recipe.image_processor)
        if direct:
            options["weight-transfer-config"] = json.dumps({"backend": direct})
        switches = {
            "enable-scale-out": any(start.path.glob("*processor_config.json")),  # for images beside token ids
            "enable-prefix-caching": settings.prefix_caching,
            "no-enable-prefix-caching": not settings.prefix_caching,
            "enable-sleep-mode": on_gpu and sleeps,
            "trust-remote-code": recipe.trust_remote_code,
            "disable-uvicorn-access-log": True,
            # On a CPU, compiling takes longer than it saves, and a seeded request dies in a chunked prefill.
            "enforce-eager": not on_gpu,
            "no-enable-chunked-prefill": not on_gpu,
        }
        self.command = [
            *find_program(settings.command),
            *("serve", str(start.path)),
            *(f"--{name}={value}" for name, value in options.items()),
            *(f"--{name}" for name, on in switches.items() if on),
            *self._for_adapters,
            *settings.args,
        ]
        self.environment = _environment(self.command[0], replica, settings.tensor_parallel_size)
        if self._for_adapters:
            self.environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        if direct == "ipc":  # handles travel as a pickle, and only this user can reach the socket
            self.environment["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"
        if direct == "nccl" and recipe.ray.address:  # the trainer may be on another node
            del self.environment["NCCL_SOCKET_IFNAME"]
            self.environment |= {name: os.environ[name] for name in ["NCCL_SOCKET_IFNAME"] if name in os.environ}
        if on_gpu and sleeps and self._keeps_weights:
            # torch would round each block of the copy up to a power of two, and never free it.
            self.environment.setdefault("PYTORCH_ALLOC_CONF", "pinned_max_cached_size_mb:16")
        if len(str(scratch)) < 64:  # its own sockets then go with the scratch folder, and their paths stay legal
            self.environment.setdefault("VLLM_RPC_BASE_PATH", str(scratch))

    def _launch(self) -> None:
        if self._process is None:
            log.info("Starting %s, which can take a few minutes.", self.name)
            Path(self._socket or "").unlink(missing_ok=True)
            with self._log.open("wb") as output:
                self._process = OwnedProcess(self.command, env=self.environment, stdout=output, stderr=output)
            self._holds, self._is_ready, self._asleep = None, False, False
            self._weights_are_awake, self._adapter, self.identity = False, None, uuid.uuid4().hex

    def load(self, weights: ModelFolder) -> None:
        self._start.require_unchanged()  # a restart reads it, and so may waking up
        self.weights = weights
        self._launch()
        if not self._is_ready:
            self._start_up()
            self._holds, self._is_ready = self._start, True
            if self._gets_weights:
                self._reloader.remember(self._start)
        self._wake()
        if self._holds != (whole := weights.base or weights):
            self._holds = None
            self.use_adapter(None)
            self._reloader.replace(whole)
            self._holds = whole
        adapter = weights if weights.base else None
        if self._has_lost_adapter or (self._adapter and self._adapter[1]) != adapter:
            self.use_adapter(adapter)

    def recover(self) -> None:
        if not self.is_healthy() or self._is_stuck():
            log.warning("%s has died or hangs, and will be restarted. %s", self.name, self._why())
            self.close()
        if isinstance(self.weights, ModelFolder):
            self.load(self.weights)
        elif self.weights and self._holds == self.weights:
            self._wake()
        else:
            raise self._lost()

    def begin_update(self) -> None:
        self._holds = None
        if self._asleep and not self._weights_are_awake:
            self.wake("weights")
            self._weights_are_awake = True
        super().begin_update()

    def finish_update(self, version: str) -> None:
        super().finish_update(version)
        self._holds = self.weights

    def park(self) -> None:
        if self._is_ready and not self._asleep:
            try:
                self.sleep(self._keeps_weights)
                self._holds, self._asleep = self._holds if self._keeps_weights else None, True
            except RatchetError as error:  # whatever is wrong with it, the GPU must be freed
                log.warning("%s It cannot sleep, so it is stopped until its next turn. %s", error, self._why())
                self.close()

    def unpark(self) -> None:
        """Without weights it sleeps on until `load` or `recover`, which know what to wake it with."""
        if self._keeps_weights or self._weights_are_awake:
            self._wake()

    def close(self) -> None:
        if self._process:
            self._process.stop()
        self._process, self._holds, self._is_ready = None, None, False

    def compute_anything(self, timeout: float) -> None:
        spawn(self.complete([0], max_tokens=1, timeout=timeout)).result()

    def _wake(self) -> None:
        if self._process and self._asleep:
            self.wake("kv_cache" if self._weights_are_awake else None)
            self._asleep = self._weights_are_awake = False

    def _pause(self) -> None:
        if not self._asleep:  # else it is paused, and has no cache
            super()._pause()

    def _resume(self) -> None:
        if not self._asleep:
            super()._resume()

    def _start_up(self) -> None:
        try:
            self._wait_until_ready()
        except RatchetError:
            if not (self._for_adapters and "lora" in self._why().lower()):
                raise
            log.info("%s takes no adapters for this model.", self.name)
            self.command = [word for word in self.command if word not in self._for_adapters]
            self._for_adapters = []
            self.close()
            self._launch()
            self._wait_until_ready()

    def _read(self, weights: ModelFolder) -> None:
        with laid_out_for_vllm(weights) if self._on_cpu else nullcontext(weights.path) as folder:
            self.read_weights(str(folder))

    def _is_stuck(self) -> bool:
        """Its health route answers even when its engine is frozen."""
        if not self._is_ready or self._asleep:
            return False
        if self._holds:  # else a load broke off
            with suppress(ServerFault):
                self.compute_anything(min(self.settings.request_timeout, 120))
                return False
        return True

    def _wait_until_ready(self) -> None:
        assert self._process
        started = last_line = time.monotonic()
        while not self.is_healthy():
            waited = time.monotonic() - started
            if self._process.process.poll() == -signal.SIGKILL:
                raise ServerFault(f"{self.name} was killed while starting, as the system does when memory runs out.")
            if self._process.process.poll() is not None:
                raise RatchetError(f"{self.name} did not start. {self._why()}\nThe command: {shlex.join(self.command)}")
            if waited > self.settings.start_timeout:
                raise RatchetError(f"{self.name} was not ready within generate.vllm.start_timeout. {self._why()}")
            if time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
                log.info("Waiting for %s (%.0f s): %.100s", self.name, waited, "".join(self._lines()[-1:]))
                last_line = time.monotonic()
            time.sleep(0.25)
        self.context = self.request("GET", "/v1/models")["data"][0].get("max_model_len")
        log.info("%s is ready.", self.name)

    def _lines(self) -> list[str]:
        lines = (_PREFIX.sub("", line).rstrip() for line in self._log.read_text(errors="replace").splitlines())
        return [line for line in lines if line]

    def _why(self) -> str:
        """The lines of the log that state an error, since its end only says that something else failed."""
        lines = self._lines()
        causes = list(dict.fromkeys(line for line in lines if _CAUSE.search(line)))[-6:]
        return "Its log says:" + "".join(f"\n  {line:.600}" for line in causes or lines[-3:] or ["nothing"])


def worker_scratch() -> Path:
    """A folder for as long as this process lives."""
    stack = ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(scratch_folder())


def find_program(given: str | None) -> list[str]:
    command = given or os.environ.get("RATCHET_VLLM") or "vllm"
    program, *arguments = [command] if Path(command).is_file() else shlex.split(command)
    # Ratchet's own environment may not be activated.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    if not (found := shutil.which(str(Path(program).expanduser()), path=path)):
        raise InputError(
            f"The vllm engine needs the program '{program}', which is not there. vLLM cannot share an environment "
            "with Ratchet, so give it its own: python3 -m venv ~/vllm && ~/vllm/bin/pip install vllm==0.32.0 && "
            "export RATCHET_VLLM=~/vllm/bin/vllm"
        )
    return [str(Path(found).absolute()), *arguments]


def _environment(program: str, replica: int, gpus_each: int) -> dict[str, str]:
    defaults = {
        "VLLM_CPU_KVCACHE_SPACE": "3",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_MAX_STOP_STRINGS": "1024",  # its own limit is 4
    }
    inherited = {name: value for name, value in os.environ.items() if name != "VLLM_API_KEY"}
    fixed = {
        "VLLM_SERVER_DEV_MODE": "1",  # the routes that replace weights and sleep
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        **LOOPBACK,
        "PATH": os.pathsep.join([str(Path(program).parent), os.environ.get("PATH", "")]),  # for its compilers
    }
    if gpus := os.environ.get("CUDA_VISIBLE_DEVICES"):
        fixed["CUDA_VISIBLE_DEVICES"] = ",".join(gpus.split(",")[replica * gpus_each :][:gpus_each])
    return defaults | inherited | fixed
