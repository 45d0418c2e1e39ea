"""What all runs share: a tiny model and its task, a Prefect server, and an S3 server behind a faulty proxy."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

import yaml

from ratchet.flows.server import start_server
from ratchet.workers.lifetime import scratch_folder
from tests.support import s3
from tests.support.processes import free_ports
from tests.support.proxy import FaultyProxy

STUCK_AFTER_MINUTES = 0.5

# It notes the time of each call. The right digit varies with the prompt, so that there is always something to learn.
REWARD = """
import os, time

def reward(response, answer):
    with open(os.environ["CAMPAIGN_CALLS"], "a") as calls:
        calls.write(f"{time.time()}\\n")
    time.sleep(0.001)
    return float(response == answer)
"""


class Site:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.folder = folder
        self.recipe = folder / "campaign.yaml"
        self._stack = stack
        for name in [name for name in os.environ if name.startswith(("PREFECT_", "AWS_"))]:
            del os.environ[name]
        os.environ |= {
            "PREFECT_HOME": str(stack.enter_context(scratch_folder())),
            "DO_NOT_TRACK": "1",
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            "VLLM_CPU_KVCACHE_SPACE": "1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": "http://127.0.0.1:1",
            "AWS_ACCESS_KEY_ID": s3.KEY,
            "AWS_SECRET_ACCESS_KEY": s3.SECRET,
            "AWS_CONFIG_FILE": os.devnull,
        }
        if not self.recipe.exists():
            self._write_task()
        [self._port] = free_ports(1)
        self._prefect_home = stack.enter_context(scratch_folder())
        self.prefect = None
        stack.callback(lambda: self.prefect and self.prefect.stop())

    @cached_property
    def proxy(self) -> FaultyProxy:
        """Runs go through it. The campaign itself reads the server directly."""
        os.environ["AWS_ENDPOINT_URL"] = self._stack.enter_context(s3.seaweedfs())
        proxy = FaultyProxy(os.environ["AWS_ENDPOINT_URL"])
        self._stack.callback(proxy.close)
        return proxy

    def prefect_url(self) -> str:
        """Starts the server if it is down, on the database that it was killed with."""
        if self.prefect and self.prefect.process.poll() is not None:
            self.prefect.stop()
            self.prefect = None
        self.prefect = self.prefect or start_server(self._prefect_home, self._port, ui=False)
        return f"http://127.0.0.1:{self._port}/api"

    def _write_task(self) -> None:
        build = "import sys; from tests.support import models; models.save(models.guesser(), sys.argv[1])"
        subprocess.run([sys.executable, "-c", build, self.folder / "model"], check=True, capture_output=True)
        for name, numbers in {"train": range(100, 400), "valid": range(500, 524)}.items():
            rows = [{"prompt": f"Pick {number}", "answer": str(1 + number % 3)} for number in numbers]
            (self.folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (self.folder / "reward.py").write_text(REWARD)
        recipe = {
            "model": str(self.folder / "model"),
            "device": "cpu",
            "stuck_after_minutes": STUCK_AFTER_MINUTES,
            "data": {"sources": [{"path": "train.jsonl"}], "prompts_per_iteration": 16},
            "generate": {"n": 4, "max_new_tokens": 6, "shard_size": 16},
            "score": {"rewards": [{"kind": "python", "function": "reward.py:reward", "timeout": 10}]},
            "select": {"min_reward": 1},
            "train": {"learning_rate": 3e-4, "epochs": 2},
            # Sampled answers make the gate accept some candidates and reject others.
            "evaluate": {"sources": [{"path": "valid.jsonl"}], "temperature": 1, "gate": "improve"},
        }
        self.recipe.write_text(yaml.safe_dump(recipe))
