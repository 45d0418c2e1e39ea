"""Direct weight sync and adapters, from a real trainer into the real server that test_attached.py starts."""

from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import httpx
import pytest
from safetensors.torch import load_file, save_file

from ratchet import InputError, run_recipe
from ratchet.engines.vllm.server import Server
from ratchet.errors import TransientError
from ratchet.recipe.generate import Sampling
from ratchet.roles.trainer import Trainer
from ratchet.roles.trainer_weights import TrainerWeights
from ratchet.runtime.sampler_client import SamplingJob
from ratchet.runtime.weights import Weights
from ratchet.runtime.workers import start_workers
from ratchet.train import lora, send
from tests.support import transfer, vllm
from tests.support.data import draw, settings

DRAWS = [draw(prompt, number) for number, prompt in enumerate(["Pick 100", "Pick 123 " * 18])]
"""The last is longer than a block of the prefix cache."""
LORA = {"checkpoint_every": 2, "train": {"lora": {"rank": 4}}}


def sampled(workers, iteration):
    job = SamplingJob([DRAWS], Sampling(n=2, max_new_tokens=4), 0, Weights(iteration))
    return [each for outcome in workers.sampler.sample(job) for each in outcome.kept]


def train(workers, iteration, samples):
    """One large step on samples. Returns how far the sampler's log-probs of them were from the trainer's."""
    trainer = workers.weights.load_trainer(Weights(iteration - 1), to_change=True)
    trainer.begin([replace(each, advantage=-1.0) for each in samples], 0, iteration - 1)
    gap = trainer.step(0).figures["sampler_gap"]
    workers.weights.trained(iteration)
    return gap


def assert_follows_the_trainer(workers):
    first = sampled(workers, 0)
    gaps = [train(workers, 1, first), train(workers, 2, sampled(workers, 1)), train(workers, 3, sampled(workers, 2))]
    assert max(gaps) < 1e-3 < 0.05 < train(workers, 4, first)


class WeightSyncTests:
    @pytest.fixture
    def routes(self, monkeypatch):
        """Those that have been asked. `answers` has made-up replies."""
        seen, real = SimpleNamespace(asked=[], answers={}), Server.send

        async def watched(server, method, route, *arguments):
            seen.asked.append(route)
            return seen.answers[route]() if route in seen.answers else await real(server, method, route, *arguments)

        monkeypatch.setattr(Server, "send", watched)
        return seen

    @pytest.fixture(autouse=True)
    def _without_gpus(self, monkeypatch):
        monkeypatch.setenv("VLLM_API_KEY", vllm.KEY)
        monkeypatch.setattr("ratchet.runtime.workers.require_gpus_to_fit", lambda *_: None)
        transfer.install(monkeypatch)

    @pytest.fixture
    def start(self, server, served):
        def start(path="files", train=None, **more):
            generate = {"engine": "vllm", "vllm": {"url": server, "weight_sync": path}}
            train = {"loss": "grpo", "learning_rate": 0.02, **(train or {})}
            recipe = settings(model=served.name, device="cpu", generate=generate, train=train, **more)
            workers = stack.enter_context(start_workers(recipe, {served.name: served}, ["sampler", "trainer"]))
            workers.weights.prove(recipe)
            return workers

        with ExitStack() as stack:
            yield start

    @pytest.mark.parametrize("path", ["nccl", "ipc"])
    def test_weights_arrive_in_buckets_and_no_file_is_written(self, start, routes, monkeypatch, path):
        workers = start(path)
        monkeypatch.delattr(TrainerWeights, "save_model")
        routes.asked.clear()
        assert_follows_the_trainer(workers)
        assert routes.asked.count("/update_weights") >= 3 * routes.asked.count("/finish_weight_update") == 6
        assert "/init_weight_transfer_engine" not in routes.asked

    @pytest.mark.parametrize(
        ("harm", "sign"),
        [
            (lambda bucket: bucket.pop("model.norm.weight", None), r"left the checksum of model\.norm\.weight"),
            (lambda bucket: bucket.update({name: 2 * each for name, each in bucket.items()}), "not the one that files"),
        ],
        ids=["left out", "changed"],
    )
    def test_a_path_that_spoils_a_tensor_is_refused_at_the_start(self, start, monkeypatch, harm, sign):
        whole = send.buckets
        monkeypatch.setattr(send, "buckets", lambda *given: ((harm(each), each)[1] for each in whole(*given)))
        with pytest.raises(InputError, match=f"{sign}.*weight_sync to files"):
            start("ipc")

    def test_a_server_that_loses_sent_weights_never_answers_from_others(self, start, server):
        workers = start("nccl")
        train(workers, 1, sampled(workers, 0))
        before = sampled(workers, 1)
        start().sampler.load(Weights())  # as a restart would, this puts the starting model back
        with pytest.raises(TransientError, match="has lost the weights"):
            sampled(workers, 1)
        workers.pool.sampler.stop()  # as a worker's process is after an error
        assert train(workers, 2, again := sampled(workers, 1)) < 1e-3
        assert [each.token_ids for each in again] == [each.token_ids for each in before]

    def test_a_transfer_that_breaks_off_is_made_again_from_its_start(self, start, server, monkeypatch):
        workers, real, sent = start("ipc"), Trainer.send_bucket, []

        def dies_once(trainer):
            if len(sent.append(1) or sent) == 3:
                raise TransientError("The trainer was killed.")
            return real(trainer)

        train(workers, 1, sampled(workers, 0))
        monkeypatch.setattr(Trainer, "send_bucket", dies_once)
        with pytest.raises(TransientError):
            sampled(workers, 1)
        assert httpx.get(f"{server}/is_paused").json()["is_paused"]
        assert train(workers, 2, sampled(workers, 1)) < 1e-3

    def test_each_adapter_travels_alone_under_a_new_name_and_again_after_a_restart(self, start, routes, server):
        def adapters():
            cards = httpx.get(f"{server}/v1/models", headers={"Authorization": f"Bearer {vllm.KEY}"}).json()["data"]
            return {card["id"] for card in cards if card["parent"]}

        workers, others = start(**LORA), adapters()
        workers.sampler.load(Weights())
        routes.asked.clear()
        assert_follows_the_trainer(workers)
        assert routes.asked.count("/v1/load_lora_adapter") == 2 and "/collective_rpc" not in routes.asked
        [name] = adapters() - others
        workers.sampler.load(Weights(4))
        [next_name] = adapters() - others
        assert next_name != name
        key = {"Authorization": f"Bearer {vllm.KEY}"}
        httpx.post(f"{server}/v1/unload_lora_adapter", json={"lora_name": next_name}, headers=key).raise_for_status()
        assert train(workers, 5, sampled(workers, 4)) < 1e-3

    def test_a_server_that_skips_part_of_an_adapter_gets_the_merged_model(self, start, routes, monkeypatch, caplog):
        def without_feed_forward(model, folder, name, save=lora.save):
            save(model, folder, name)
            tensors = load_file(path := folder / "adapter_model.safetensors")
            save_file({key: each.clone() for key, each in tensors.items() if ".mlp." not in key}, path)

        monkeypatch.setattr(lora, "save", without_feed_forward)
        workers = start(**LORA)
        assert "does not answer as the merged model does" in caplog.text
        routes.asked.clear()
        train(workers, 1, sampled(workers, 0))
        assert train(workers, 2, sampled(workers, 1)) < 1e-3 and "/v1/load_lora_adapter" not in routes.asked

    @pytest.mark.parametrize(
        ("overrides", "route"),
        [
            (["generate.vllm.weight_sync=nccl", "generate.ahead=1"], "/update_weights"),
            (["train.lora=true"], "/v1/load_lora_adapter"),
        ],
        ids=["nccl ahead", "adapter"],
    )
    def test_a_run_samples_what_it_would_through_files(self, server, served, recipe, bare, routes, overrides, route):
        online = ["iterations=3", "checkpoint_every=3", "select={method: groups}", "train.loss=grpo", "generate.n=4"]
        online += [f"model={served.name}", "generate.engine=vllm", f"generate.vllm.url={server}"]
        online += ["data.prompts_per_iteration=3", "evaluate.sources.0.limit=2", "evaluate.gate='off'", *overrides]
        run = run_recipe(recipe, overrides=online)
        used = routes.asked.count(route)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("ratchet.runtime.weights.WeightSync.prove", lambda *_: None)
            plain = run_recipe(recipe, name="files", overrides=online)
        assert routes.asked.count(route) == used > 1
        for table in ("samples", "eval_samples"):
            for ours, theirs in zip(run.table(table).to_pylist(), plain.table(table).to_pylist(), strict=True):
                assert ours["logprobs"] == pytest.approx(theirs["logprobs"], abs=1e-3)
