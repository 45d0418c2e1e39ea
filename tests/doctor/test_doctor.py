"""`ratchet doctor` passes what works, catches what is wrong, and goes on after a path that fails or hangs."""

import json
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch

from ratchet.doctor import command, host_trials, model_trials
from ratchet.doctor.bench import Bench, Options
from ratchet.doctor.checks import Check, model_checks
from ratchet.engines.transformers.engine import TransformersEngine
from ratchet.errors import RatchetError
from ratchet.models.machine import Machine
from ratchet.recipe import load_settings
from ratchet.roles.probe import Probe
from ratchet.roles.trainer import Trainer
from ratchet.runtime.gpus import assign_gpus
from ratchet.store.disk import LocalStore
from ratchet.store.location import open_store
from ratchet.train.single import SingleBackend
from ratchet.workers.lifetime import is_running
from tests.support.workers import InlineWorker

CPU = Machine("2", "cpu", "float32", [], 0, 2, 1e11, None)
LORA = ["train.lora=true"]


@pytest.fixture
def trying(inline, monkeypatch, tmp_path):
    """Runs a trial in this process, on a narrower model."""
    monkeypatch.setattr("ratchet.doctor.bench.Worker", InlineWorker)
    bench = Bench(Options(["device=cpu"], str(tmp_path / "store"), tmp_path, 60))
    monkeypatch.setattr(Bench, "model", property(lambda self: self.make_model(128, 1)))
    monkeypatch.setattr(Bench, "response_tokens", 32)
    yield lambda trial, settings=(): bench.run(trial, settings, CPU)
    bench._stop_workers()


@pytest.mark.slow
def test_sound_paths_pass(trying):
    assert trying(model_trials.sampling).figures["logprob_gap"] < 1e-4
    assert trying(model_trials.training).figures["logprob_gap"] < 1e-4
    assert trying(model_trials.resuming).figures["bytes"] > 0
    assert trying(model_trials.arithmetic).figures["share_of_peak"] > 0
    synced = trying(model_trials.weight_sync, LORA).figures
    assert synced["logprob_gap"] < 1e-4 < 0.1 < synced["logprob_change"]


@pytest.mark.slow
def test_a_sampler_that_keeps_its_old_weights_is_caught(trying, monkeypatch):
    load = TransformersEngine.load
    monkeypatch.setattr(TransformersEngine, "load", lambda self, new: self._model is None and load(self, new))
    with pytest.raises(RatchetError, match="from the new weights"):
        trying(model_trials.weight_sync, LORA)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "method", "faulty", "trial", "said"),
    [
        (SingleBackend, "backward", lambda _, loss: (2 * loss).backward(), model_trials.training, "gradient's norm"),
        (SingleBackend, "set_learning_rate", lambda self, _: self.model.zero_grad(), model_trials.training, "change"),
        (Trainer, "restore", lambda *_: None, model_trials.resuming, "after a resume"),
        (Probe, "free_bytes", lambda _: 10**9, model_trials.trainer_turns, "It freed 0 bytes"),
        (Probe, "free_bytes", lambda _: 10**9, model_trials.sampler_turns, "It freed 0 bytes"),
        (Probe, "_logprobs", lambda *_: torch.zeros(32), model_trials.training, "Log-probs differ"),
    ],
)
def test_wrong_numbers_fail_a_trial(trying, monkeypatch, owner, method, faulty, trial, said):
    monkeypatch.setattr(owner, method, faulty)
    with pytest.raises(RatchetError, match=said):
        trying(trial, LORA if trial is model_trials.sampler_turns else ())


def test_a_store_that_lets_two_writers_win_fails_and_is_left_empty(trying, monkeypatch, tmp_path):
    monkeypatch.setattr(LocalStore, "create", lambda self, key, content: bool(self.write(key, content)))
    with pytest.raises(RatchetError, match="4 of four writers"):
        trying(host_trials.store)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_store_is_left_as_it_was(cli, store_url, tmp_path):
    [found] = json.loads(cli("doctor", "--only=store", "--json", "--store", store_url).out)["checks"]
    assert found["status"] == "ok" and found["figures"]["upload_bytes_per_second"] > 0
    # Files, since SeaweedFS goes on listing a folder that it has emptied.
    store = open_store(store_url)
    assert not any(map(store.sizes, store.names())) and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_failure_gives_exit_code_1_and_advice_and_the_rest_still_runs(cli):
    Path("file").touch()
    out = cli("doctor", "--only=store", "--only=sandbox", "--store=file", "--set=sandbox.wrapper=none", code=1).out
    assert "is not isolated" in out and "can reach this machine's files and this machine's network" in out
    assert "FAILED   store" in out and "is not a folder" in out and out.endswith("1 ok, 1 failed, 0 skipped.\n")


@pytest.mark.slow
def test_a_check_that_hangs_or_dies_stops_neither_the_others_nor_its_clean_up(tmp_path):
    class Trial:
        """Is unpickled as a function, in a process that cannot import the tests."""

        def __init__(self, source):
            self.source = source

        def __reduce__(self):
            return eval, (f"lambda bench: {self.source}",)

    hang = "__import__('os').system('echo $$ > pid; exec sleep 600')"
    checks = [
        Check("hangs", Trial(hang), clean_up=Trial("open('cleaned', 'w').close()")),
        Check("builds on it", host_trials.clear_store, after="hangs"),
        Check("dies", Trial("__import__('os')._exit(3)")),
        Check("raises", Trial("1 / 0"), if_broken="Do otherwise."),
        Check("works", host_trials.clear_store),
    ]
    examiner = command.Examiner(Options([], "store", tmp_path, 600))
    list(examiner.run(checks[-1:]))  # so that the short limit is not spent on starting
    examiner._options = replace(examiner._options, seconds=2)
    found = list(examiner.run(checks[:2]))
    examiner._options = replace(examiner._options, seconds=600)
    found += examiner.run(checks[2:])
    examiner.close()
    assert [each.status for each in found] == ["failed", "skipped", "failed", "failed", "ok"]
    assert "did not end in 2 s" in found[0].summary and "status 3" in found[2].summary
    assert (found[3].summary, found[3].advice) == ("ZeroDivisionError: division by zero", ["Do otherwise."])
    pid = int(Path("pid").read_text())
    assert Path("cleaned").exists() and not (psutil.pid_exists(pid) and is_running(psutil.Process(pid)))


@pytest.mark.parametrize("gpus", [0, 1, 2, 8])
def test_every_check_that_a_machine_has_can_be_placed_on_it(gpus):
    machine = replace(CPU, device="cuda" if gpus else "cpu", gpus=["H100"] * gpus, vllm="vllm")
    checks = list(model_checks(machine))
    names = [each.name for each in checks]
    assert len(set(names)) == len(names)
    for number, check in enumerate(checks):
        assert check.after in (None, *names[:number])
        assert gpus < 2 or not check.lacks or "not installed" in check.lacks
        if not check.lacks:
            placed = assign_gpus(load_settings({}, check.settings), ["sampler", "trainer"], [*map(str, range(gpus))])
            assert placed.ranks == (min(gpus or 2, 2) if "fsdp" in check.name or "deepspeed" in check.name else 1)


def test_what_is_not_installed_is_skipped_with_the_reason(monkeypatch):
    monkeypatch.setattr("ratchet.doctor.checks.find_spec", lambda _: None)
    absent = [each for each in model_checks(CPU) if "vllm" in each.name or "deepspeed" in each.name]
    found = list(command.Examiner(None).run(absent))
    assert found and all(each.status == "skipped" and "not installed" in each.summary for each in found)


@pytest.mark.parametrize(
    ("argument", "said"), [("--only=vlm", "No check's name holds 'vlm'"), ("--set=train.backend=fsdp", "themselves")]
)
def test_bad_arguments_are_refused(cli, argument, said):
    assert said in cli("doctor", argument, code=2).err


@pytest.mark.gpu
def test_every_path_of_a_gpu_machine_works(cli):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    checks = {each["name"]: each for each in json.loads(cli("doctor", "--json").out)["checks"]}
    assert checks["turns: single"]["status"] == checks["arithmetic: single"]["status"] == "ok"
