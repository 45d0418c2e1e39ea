"""A real S3 server on loopback."""

import json
import shutil
from contextlib import contextmanager, suppress

import s3fs

from ratchet.workers.lifetime import OwnedProcess, scratch_folder
from tests.support.processes import free_ports, unavailable, wait_for

KEY, SECRET, BUCKET = "test-key", "test-secret-4f9a", "runs"
OTHER_KEY = "other-key"


@contextmanager
def seaweedfs():
    """Yields the endpoint's URL."""
    if not shutil.which("weed"):
        unavailable("SeaweedFS is not on PATH; `make test-slow` installs it")
    names = [f"{part}.port{suffix}" for part in ("s3", "master", "volume", "filer") for suffix in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    keys = [{"accessKey": key, "secretKey": SECRET} for key in (KEY, OTHER_KEY)]
    identity = {"name": "test", "credentials": keys, "actions": ["Admin"]}
    with scratch_folder() as folder, (folder / "log").open("wb") as log:
        (folder / "identities.json").write_text(json.dumps({"identities": [identity]}))
        options = ports | {
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 0,
            "filer.localSocket": folder / "f.sock",
            "s3": "true",
            "s3.ip.bind": "127.0.0.1",
            "s3.port.iceberg": 0,
            "s3.config": folder / "identities.json",
            "s3.localSocket": folder / "s.sock",
        }
        command = ["weed", "server", *(f"-{name}={value}" for name, value in options.items())]
        server = OwnedProcess(command, stdout=log, stderr=log)
        endpoint = f"http://127.0.0.1:{ports['s3.port']}"
        client = s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=endpoint)

        def takes_writes():
            assert server.process.poll() is None, (folder / "log").read_text()
            with suppress(Exception):
                client.makedirs(BUCKET, exist_ok=True)
                client.pipe_file(f"{BUCKET}/ready", b"yes")
                return True

        try:
            wait_for(takes_writes)
            yield endpoint
        finally:
            server.stop()
