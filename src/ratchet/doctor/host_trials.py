"""Trials of the sandbox and the store."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rich.filesize import decimal

from ratchet.doctor.bench import Bench, Passed
from ratchet.doctor.model_trials import timed
from ratchet.errors import RatchetError
from ratchet.sandbox.sandbox import Sandbox
from ratchet.store.location import open_store
from ratchet.store.objects import Store
from ratchet.workers.lifetime import scratch_folder

_FILE_BYTES, _FILES = 2**24, 4
_SLOW_BYTES_PER_SECOND = 50e6


def sandbox(bench: Bench) -> Passed:
    box = Sandbox(bench.recipe.sandbox)
    _, seconds = timed(lambda: box.run("pass", 30))
    if box.run("while True: pass", 0.3).limit != "time":
        raise RatchetError("An endless loop was not stopped at its time limit.")
    (secret := bench.options.scratch / "secret").touch()
    with socket.create_server(("127.0.0.1", 0)) as server:
        attempts = {
            "this machine's files": f"open({str(secret)!r})",
            "this machine's network": f"import socket; socket.create_connection({server.getsockname()}, 2)",
        }
        reached = " and ".join(what for what, source in attempts.items() if not box.run(source, 30).exit_code)
    if reached and bench.recipe.sandbox.wrapper == "bubblewrap":
        raise RatchetError(f"A program reached {reached}.")
    advice = [f"A model's programs can reach {reached}. Set sandbox.wrapper to bubblewrap."] if reached else []
    summary = f"a program starts in {seconds:.2f} s, and {'is not' if reached else 'is'} isolated"
    return Passed(summary, {"start_seconds": seconds}, advice)


def store(bench: Bench) -> Passed:
    root, prefix = _place(bench)
    try:
        with ThreadPoolExecutor(4) as writers:
            winners = sum(writers.map(lambda n: root.create(f"{prefix}/race", b"%d" % n), range(4)))
        if winners != 1:
            raise RatchetError(f"{winners} of four writers created the same key, so two runs could write one journal.")
        _, commits = timed(lambda: [root.create(f"{prefix}/{number}", b"entry") for number in range(5)])
        with scratch_folder() as folder:
            for number in range(_FILES):
                (folder / str(number)).write_bytes(os.urandom(_FILE_BYTES))
            files, up = timed(lambda: root.upload_folder(folder, f"{prefix}/files"))
            _, down = timed(lambda: root.download_folder(files, folder / "back"))
        if not {file.key for file in files} <= set(root.sizes(prefix)):
            raise RatchetError("A listing lacks files that were just written.")
    finally:
        clear_store(bench)
    up, down, commit = _FILES * _FILE_BYTES / up, _FILES * _FILE_BYTES / down, commits / 5
    advice = []
    if up < _SLOW_BYTES_PER_SECOND:
        advice = [
            f"At this rate a 7B checkpoint takes {14 * 7e9 / up / 60:.0f} minutes to upload. Use a nearer store, "
            "raise checkpoint_every, or set train.lora."
        ]
    return Passed(
        f"{root.url}: a commit in {1000 * commit:.0f} ms, {decimal(int(up))}/s up, {decimal(int(down))}/s down",
        {"commit_seconds": commit, "upload_bytes_per_second": up, "download_bytes_per_second": down},
        advice,
    )


def clear_store(bench: Bench) -> Passed:
    root, prefix = _place(bench)
    root.remove(list(root.sizes(prefix)))
    if root.sizes(prefix):
        raise RatchetError(f"{root.locate(prefix)} could not be deleted.")
    return Passed("cleared")


def _place(bench: Bench) -> tuple[Store, str]:
    """A store's folder that does not exist yet is not made: the nearest one above it is tried in its place."""
    root = open_store(bench.options.store)
    if not root.is_remote:
        root = open_store(next(each for each in (Path(root.url), *Path(root.url).parents) if each.is_dir()))
    return root, f".doctor-{bench.options.scratch.name}"
