"""`ratchet run` as a real process with real workers, killed at chosen points."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from ratchet import open_run, run_recipe
from ratchet.store.journal import Journal
from ratchet.store.location import open_store
from tests.support.data import ONLINE, write_recipe
from tests.support.processes import running, wait_for

pytestmark = pytest.mark.slow

# The command itself, but it waits to be killed when the named work is uploaded and not yet committed.
PAUSING = """
import pathlib, sys, time
from ratchet.cli import main
from ratchet.store.journal import Journal

append, pause_at = Journal.append, sys.argv.pop(1)

def pausing(journal, entry, writer):
    what = f"{entry.table} {entry.start}" if entry.kind == "shard" else entry.kind
    if f"{getattr(entry, 'iteration', None)} {what}" == pause_at:
        assert "torch" not in sys.modules
        pathlib.Path("paused").touch()
        time.sleep(600)
    append(journal, entry, writer)

Journal.append = pausing
main()
"""
ONE_IN_EACH_STAGE = ["1 samples 4", "1 scores 8", "1 examples 4", "1 eval_samples 0", "2 prompts 0", "2 trained"]


def start(recipe, store, pause_at, *options):
    Path("paused").unlink(missing_ok=True)
    command = [sys.executable, "-c", PAUSING, pause_at, "run", recipe, "--store", store, *options]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    wait_for(lambda: Path("paused").exists() or process.poll() is not None)
    assert process.poll() is None, process.stderr.read()
    return process, psutil.Process(process.pid).children(recursive=True)


def finish(recipe, store):
    subprocess.run([sys.executable, "-m", "ratchet", "run", recipe, "--store", store], check=True)
    return open_run("demo", store)


def result(run):
    return [iteration["weights"] for iteration in run.status()["iterations"]], run.table("scores")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, tiny_model, prefect_server):
    folder = tmp_path_factory.mktemp("unbroken")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PREFECT_API_URL", prefect_server)
        return result(finish(write_recipe(folder, tiny_model), folder))


def test_killed_in_each_stage_a_run_ends_with_the_unbroken_runs_weights(recipe, store_url, prefect, unbroken):
    for point in ONE_IN_EACH_STAGE[:: 5 if store_url.startswith("s3") else 1]:  # on S3, a shard and a checkpoint
        process, family = start(recipe, store_url, point)
        process.kill()
        process.communicate()
        wait_for(lambda: not running(family), seconds=10)  # noqa: B023
        assert open_run("demo", store_url).status()["state"] == "interrupted"
    assert result(finish(recipe, store_url)) == unbroken
    shards = [entry for entry in Journal(open_store(store_url) / "demo").entries if entry.kind == "shard"]
    first, second, _ = [shard for shard in shards if (shard.iteration, shard.table) == (1, "samples")]
    assert first.writer_id != second.writer_id


def test_killed_between_checkpoints_an_online_run_ends_with_the_unbroken_runs_weights(recipe, prefect, inline):
    overrides = [*ONLINE, "iterations=6"]
    for point in ("3 trained", "5 updated"):  # with two updates on the starting model, and with one on a checkpoint
        process, _ = start(recipe, "runs", point, *(f"--set={each}" for each in overrides))
        process.kill()
        log = process.communicate()[1]
    assert "Training again on the examples of iteration 1, 2" in log
    assert result(run_recipe(recipe, overrides=overrides)) == result(
        run_recipe(recipe, name="other", overrides=overrides)
    )


@pytest.mark.parametrize(("sent", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, -15), (signal.SIGKILL, -9)])
def test_no_signal_leaves_a_worker_a_server_or_scratch_behind(recipe, tmp_path, monkeypatch, sent, code):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    Path("r.py").write_text("import subprocess\nsubprocess.Popen(['sleep', '600'])\ndef reward(): return 1")
    process, family = start(
        recipe, "runs", "1 samples 4", "--set=score.rewards=[{kind: python, function: r.py:reward}]"
    )
    assert "sleep" in [member.name() for member in running(family)]  # a grandchild
    listening = [each.laddr.ip for member in family for each in member.net_connections() if each.status == "LISTEN"]
    assert listening == ["127.0.0.1"]
    process.send_signal(sent)
    _, errors = process.communicate(timeout=60)
    assert process.returncode == code and "Traceback" not in errors, errors
    wait_for(lambda: not running(family) and not list((tmp_path / "scratch").glob("ratchet-*")), seconds=10)
    assert open_run("demo").status()["state"] == "interrupted"


def test_a_killed_worker_is_replaced_and_the_run_ends_the_same(recipe, prefect, unbroken):
    command = [sys.executable, "-m", "ratchet", "run", recipe]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "iteration 1 select" in line)
        workers = [each for each in psutil.Process(process.pid).children() if "ratchet.workers.child" in each.cmdline()]
        os.kill(max(workers, key=lambda worker: worker.memory_info().rss).pid, signal.SIGKILL)
        assert "was killed" in process.stderr.read()
    assert process.returncode == 0
    assert result(open_run("demo")) == unbroken
