"""The worker that trains: one on each rank, and every rank gets every call."""

import logging
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from ratchet import progress
from ratchet.calls import Episode
from ratchet.engines.transformers.engine import TransformersEngine
from ratchet.errors import InputError, RatchetError, TransientError
from ratchet.generate.episodes import Episodes
from ratchet.generate.stage import skipped
from ratchet.models.chat import ChatFormat
from ratchet.models.device import choose_placement, out_of_memory_advice, release_memory
from ratchet.models.hybrid import warn_of_missing_kernels
from ratchet.models.load import load_weights, require_language_model
from ratchet.models.locate import ModelFolder
from ratchet.models.machine import Device, Shape
from ratchet.models.reward_checkpoint import is_classifier
from ratchet.models.shape import described, shape_of
from ratchet.models.unshown import unshown
from ratchet.progress import tally
from ratchet.recipe import Recipe
from ratchet.recipe.base import is_code
from ratchet.recipe.weight_sync import direct_sync
from ratchet.records import Assessed, Draw, Drop, Example, Outcome, Place, Preview, Prompt, Row, Sample, Step, Workload
from ratchet.roles.sampler import BaseSampler
from ratchet.store.entries import File
from ratchet.store.objects import Store
from ratchet.train import assess, export, lora, send, state
from ratchet.train.backend import SHARD_MORE, Backend
from ratchet.train.choose_backend import backend_class
from ratchet.train.divergence import Diverged, blame_reward, require_finite, with_huge_reward
from ratchet.train.examples import to_examples
from ratchet.train.logprobs import compute_logprobs, recompute_activations
from ratchet.train.loop import SMALLER_MICRO_BATCHES, TrainingLoop
from ratchet.train.losses import built_in_loss
from ratchet.train.losses.base import Needs
from ratchet.train.losses.user import UserLoss
from ratchet.train.marked import marked
from ratchet.train.model import for_training
from ratchet.train.ranks import join_ranks
from ratchet.train.reference import ReferenceModel
from ratchet.train.reward_model import RewardTraining
from ratchet.train.scores import compute_scores
from ratchet.train.shared_copy import shared_copy
from ratchet.train.sizes import PART_BYTES
from ratchet.train.upload import StateUpload

log = logging.getLogger(__name__)


class Trainer:
    _loop: TrainingLoop
    _skeleton: export.Skeleton
    _upload: StateUpload | None = None
    _sender: send.Sender | None = None
    _buckets: Iterator[send.Bucket]

    def __init__(self, recipe: Recipe, start: ModelFolder, scratch: Path) -> None:
        self._recipe = recipe
        self._start = start
        self._scratch = scratch
        self._chat = ChatFormat(start, recipe)
        self._episodes = Episodes(self._chat) if recipe.generate.plays_episodes else None
        self._placement = choose_placement(recipe)
        self._backend_class = backend_class(recipe.train.backend, self._placement)
        self._loss = UserLoss(recipe.train) if is_code(recipe.train.loss) else built_in_loss(recipe.train)
        self._needs = Needs.model_validate(self._loss)
        self._reward = RewardTraining(self._chat) if self._needs.trains_reward_model else None
        if not self._reward:
            require_language_model(start, self._chat.config)

    def check(self, given_gpus: bool) -> None:
        self._placement.warn_if_unplanned(given_gpus)
        warn_of_missing_kernels(self._start.name, self._chat.config)
        if isinstance(self._loss, UserLoss):
            self._loss.try_out(self._placement.device)
        if self._recipe.train.lora:
            with torch.device("meta"):
                for_training(self._empty_model(), self._chat, self._recipe)

    def device(self) -> Device:
        return described(self._placement)

    def shape(self, model: ModelFolder, writes: bool) -> Shape | None:
        return shape_of(model, writes, self._recipe.trust_remote_code)

    def notices(self, prompts: Sequence[Prompt]) -> list[str]:
        """Of what the model would not be shown."""
        return unshown(prompts, self._chat)

    def skipped(self, draws: Sequence[Draw]) -> dict[int, str]:
        """By number, the draws that the model could not be asked, and why."""
        return skipped(draws, self._chat, self._recipe.generate)

    def tokenize(self, samples: Sequence[Sample]) -> Outcome[Sample]:
        """Gives responses that came as text the ids that they will be trained on."""
        examples, left_out = to_examples(samples, self._chat)
        by_place, outcome = {sample.place: sample for sample in samples}, Outcome[Sample]()
        for each in examples:
            assert each.place
            ids = Episode(each.prompt_token_ids, each.token_ids, list(each.calls))
            outcome.kept.append(replace(by_place[each.place], **ids._asdict()))
        for reason, places in left_out.items():
            outcome.dropped += [Drop(by_place[place].prompt_id, place.draw, place.k, reason) for place in places]
        return outcome

    @out_of_memory_advice(SHARD_MORE)
    def reset(self, model: ModelFolder) -> None:
        """Take this model's weights, and a fresh optimizer."""
        self._before_changing_weights()
        if "_backend" in vars(self) or model != self._start:
            state.reset(self._backend, self._weights_of(model))
        _ = self._backend

    @out_of_memory_advice(SHARD_MORE)
    def restore(self, store: Store, files: Sequence[File], steps: int) -> None:
        self._before_changing_weights()
        ranks = self._backend.ranks
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            if mine := files[ranks.rank :: ranks.size]:
                store.download_folder(mine, Path(folder))
            state.load(self._backend, Path(folder), steps)

    def begin(self, samples: Sequence[Sample], seed: int, steps_before: int, earlier_steps: int = 0) -> Workload:
        """Take a stage's samples. `steps_before` are this optimizer's, and `earlier_steps` those of any before it."""
        examples, left_out = self._to_examples(samples, refusals := dict[str, str]())
        self._suspect = with_huge_reward(samples) if self._needs.trains_on == "advantages" else None
        sampling = self._recipe.generate
        loop = self._loop = TrainingLoop(
            examples, self._loss, self._backend, seed, steps_before, sampling, earlier_steps
        )
        unpaired = set(examples) - set(loop.examples) - loop.unreached
        for reason, unused in (("lost_its_pair", unpaired), ("past_total_steps", loop.unreached)):
            if unused:
                left_out[reason] = sorted(each.place for each in unused if each.place)
        if not self._backend.ranks.rank:
            loop.schedule.warn(steps_before, loop.steps_cut)
        to_measure = len(loop.examples) if loop.needs_old or self._needs.needs_reference else 0
        work = Workload(len(loop.batches), len(loop.items), to_measure, left_out)
        if not work.steps:
            none = f"{self._start.name} can be trained on none of the rows: {tally(work.dropped)}."
            raise InputError(" ".join([none, *refusals.values()]))
        return work

    @out_of_memory_advice(SMALLER_MICRO_BATCHES)
    def measure(self, span: range, at_start: bool = False) -> list[Row]:
        """Before the first step: the `old` and `reference` log-probs of some of the answers, where they are needed.

        `at_start` says that the weights are the starting model's, which saves loading it again.
        """
        loop, settings = self._loop, self._recipe.train
        examples = loop.examples[span.start : span.stop]
        is_own = self._needs.needs_reference and (settings.reference == "previous" or at_start)
        own, reference = {}, {}
        if loop.needs_old or is_own:
            own = compute_logprobs(self._backend.forward, self._backend, examples, loop.temperature)
        if is_own:
            reference = own
        elif self._needs.needs_reference:
            with self._reference.on_device() as forward:
                reference = compute_logprobs(forward, self._backend, examples, loop.temperature)
        progress.advance(len(examples))
        if self._backend.ranks.rank:
            return []  # the flow reads every rank's reply, and uses the first
        return [{"old": own[each] if loop.needs_old else None, "reference": reference.get(each)} for each in examples]

    def recall(self, start: int, measured: Sequence[Row]) -> bool:
        """Take what `measure` gave, in this attempt or an earlier one. False if that was for other tokens."""
        examples = self._loop.examples[start : start + len(measured)]
        if [len(row["old"] or row["reference"]) for row in measured] != [len(each.token_ids) for each in examples]:
            return False
        for example, row in zip(examples, measured, strict=True):
            example.old_logprobs, example.reference_logprobs = row["old"], row["reference"]
        return True

    def survey(self, samples: Sequence[Sample]) -> Preview:
        """How the responses that some rows hold would reach the model."""
        examples, left_out = self._to_examples(samples, refusals := dict[str, str]())
        reasons = {reason: len({place.draw for place in places}) for reason, places in left_out.items()}
        if not examples:
            none = f"{self._start.name} can take none of the first rows of '{samples[0].source}': {tally(reasons)}."
            raise InputError(" ".join([none, *refusals.values()]))
        first, rows = self._chat.decode(examples[0].prompt_token_ids), len({each.draw for each in samples})
        skipped = len({place.draw for places in left_out.values() for place in places})
        warnings = [*self.notices(samples), *refusals.values()]
        shown = None if self._reward else marked(samples, self._chat)
        most = max(length for each in examples for length in each.row_lengths)
        return Preview(first, fmean(map(len, examples)), rows, skipped, warnings, shown, most)

    @out_of_memory_advice(SMALLER_MICRO_BATCHES)
    def assess(self, samples: Sequence[Sample], at_start: bool = False) -> list[Assessed]:
        """Each held-out response's loss, or each pair's margin. What could not be trained on is absent.

        A language model's margins are DPO's, against the starting model. `at_start` says that it has those weights.
        """
        examples, backend = self._to_examples(samples)[0], self._backend
        if not examples:
            return []
        # A new head's luck is no baseline: a start without one cannot be exported as a reward model.
        if self._needs.trains_on == "pairs" and at_start and not is_classifier(self._chat.config):
            return list(assess.margins(examples, dict.fromkeys(examples, 0.0)))
        if self._reward:
            return list(assess.margins(examples, compute_scores(backend, examples)))
        own = compute_logprobs(backend.forward, backend, examples, 1.0)
        if self._needs.trains_on != "pairs":
            return list(assess.losses(examples, own))
        with self._reference.on_device() as forward:
            start = compute_logprobs(forward, backend, examples, 1.0)
        return list(assess.margins(examples, assess.implicit_rewards(own, start, self._recipe.train.dpo)))

    def step(self, index: int) -> Step:
        self._before_changing_weights()
        try:
            return self._loop.step(index)
        except Diverged:
            if self._suspect:
                raise blame_reward(self._suspect) from None
            require_finite(self._start)
            raise

    @out_of_memory_advice(SHARD_MORE)
    def save_model(self, folder: Path, seal: bool = True) -> str:
        """Write a plain Hugging Face folder from the first rank. To `seal` it is to check it and hash its tensors."""
        if (model := self._gathered()) is None:
            return ""
        if self._recipe.train.lora:
            lora.save(model, folder / "adapter", self._start.name)
            model = lora.merge(model)
        if self._reward:
            self._reward.prepare_export(model)
        export.save(model, self._chat, folder)
        try:
            return export.seal(folder) if seal else ""
        except RatchetError:
            require_finite(self._start)
            raise

    @out_of_memory_advice(SHARD_MORE)
    def save_adapter(self, folder: Path) -> None:
        if (model := self._gathered()) is not None:
            lora.save(model, folder, self._start.name)

    def save_decoy(self, folder: Path) -> None:
        """As `save_model`, with a random adapter that is strong enough for any log-prob to show it."""
        if not self._backend.ranks.rank:
            lora.randomize(model := for_training(self._skeleton.copy(), self._chat, self._recipe))
            lora.save(model, folder / "adapter", self._start.name)
            export.save(lora.merge(model), self._chat, folder)

    def connect(self, servers: Mapping[str, int], beside: Sequence[int]) -> dict[str, Row]:
        """Opens the recipe's direct path to vLLM. See `Sender.connect`."""
        self.disconnect()
        self._sender = send.SENDERS[self._recipe.generate.vllm.weight_sync](self._backend)
        self._sender.require_device(self._placement.device)
        return self._sender.connect(servers, beside)

    def begin_sending(self, perturbed: bool) -> None:
        if direct_sync(self._recipe) == "ipc":
            release_memory()  # vLLM's weights have just woken on the same GPU, and it needs room for a bucket
        self._buckets = send.buckets(self._backend, self._skeleton.copy(), perturbed)

    @out_of_memory_advice(SHARD_MORE)
    def send_bucket(self) -> Row | None:
        """What the servers must be asked in order to take the next. None after the last."""
        assert self._sender
        self._sender.wait()
        bucket = next(self._buckets, None)
        return None if bucket is None else self._sender.send(bucket)

    def finish_sending(self) -> None:
        assert self._sender
        self._sender.release()

    def disconnect(self) -> None:
        if self._sender:
            self._sender.close()
        self._sender, self._buckets = None, iter(())

    def upload_model(self, folder: Path, store: Store, prefix: str) -> list[File]:
        return [] if self._backend.ranks.rank else store.upload_folder(folder, prefix)

    @out_of_memory_advice(SHARD_MORE)
    def save_state(self, store: Store, prefix: str, model: ModelFolder | None = None) -> list[File]:
        """Each rank uploads its own share. Returns the files of all. The weights are made to round to `model`'s."""
        uploads = self._backend.ranks.gather(self._start_upload(store, prefix, PART_BYTES, model).finish())
        return sorted((file for files in uploads for file in files), key=lambda file: file.key)

    @out_of_memory_advice(SHARD_MORE)
    def start_saving_state(self, store: Store, prefix: str) -> None:
        """As `save_state`, but returns once what is left to upload fits into host memory. Each rank adds a receipt."""
        self._upload = self._start_upload(store, prefix, state.room_in_memory(self._backend))
        self._upload.add_receipt(self._backend.ranks)

    def finish_saving_state(self) -> None:
        if upload := self._upload:
            self._upload = None
            try:
                upload.finish()
            except TransientError as error:  # with no receipt, the state before it stays, and can rebuild it
                log.warning("The last checkpoint's resume state was not stored. %s", error)
            self._backend.ranks.wait_for_all()

    def park(self) -> None:
        if "_backend" in vars(self):
            self._backend.park()
            release_memory()

    @out_of_memory_advice(SHARD_MORE)
    def unpark(self) -> None:
        if "_backend" in vars(self):
            self._backend.unpark()

    @cached_property
    def _backend(self) -> Backend:
        """Built once, from the starting model. Other weights are written into it."""
        skeleton = export.Skeleton(model := self._load_plain(self._start))
        model = for_training(model, self._chat, self._recipe)
        skeleton.drop_trained()
        if self._recipe.train.gradient_checkpointing:
            recompute_activations(model)
        with send.interface_for_nccl(self._recipe):
            ranks = join_ranks(self._recipe.train, self._placement, self._scratch)
        if not (ranks.rank and self._recipe.train.lora):  # there it would be the whole model, and never used
            self._skeleton = skeleton
        return self._backend_class(model, self._placement, self._recipe.train, ranks)

    @cached_property
    def _reference(self) -> ReferenceModel:
        return ReferenceModel(self._backend, lambda: self._load(self._start))

    def _to_examples(
        self, samples: Sequence[Sample], refusals: dict[str, str] | None = None
    ) -> tuple[list[Example], dict[str, list[Place]]]:
        if self._reward:
            return self._reward.to_examples(samples, refusals)
        return to_examples(samples, self._chat, refusals)

    def _load(self, folder: ModelFolder) -> Any:
        """On the CPU, with a fresh adapter if the recipe asks for one."""
        return for_training(self._load_plain(folder), self._chat, self._recipe)

    def _weights_of(self, model: ModelFolder) -> dict[str, torch.Tensor]:
        has_adapter = self._recipe.train.lora and model != self._start
        loaded = lora.load(self._load(self._start), model.path / "adapter") if has_adapter else self._load(model)
        return dict(loaded.named_parameters())

    def _load_plain(self, folder: ModelFolder) -> Any:
        dtype, trusted = self._placement.dtype, self._recipe.trust_remote_code
        if folder == self._start:
            folder = shared_copy(folder, self._chat, dtype, self._scratch, trusted)
        if self._reward:
            return self._reward.load(folder, dtype)
        return load_weights(self._chat.auto_class, folder, dtype, trusted)

    def _gathered(self) -> Any:
        """On the first rank, the model as it has been trained, in host memory. None on the others."""
        trained = export.gather(self._backend, torch.float32 if self._recipe.train.lora else self._placement.dtype)
        if self._backend.ranks.rank:
            return None
        export.replace_weights(model := for_training(self._skeleton.copy(), self._chat, self._recipe), trained)
        return model

    def _start_upload(self, store: Store, prefix: str, room: int, model: ModelFolder | None = None) -> StateUpload:
        self.finish_saving_state()
        upload = StateUpload(store, prefix, self._scratch, room)
        for name, tensors in state.parts(self._backend, self._weights_of(model) if model else None):
            if tensors:
                upload.add(name, tensors)
            self._backend.ranks.wait_for_all()  # one may have had to wait for its uploads
        return upload

    def _before_changing_weights(self) -> None:
        if self._placement.device.type == "cpu":  # there the upload reads the live tensors, which spares a copy
            self.finish_saving_state()

    def _empty_model(self) -> Any:
        if self._reward:
            return self._reward.empty_model()
        return self._chat.auto_class.from_config(self._chat.config, trust_remote_code=self._recipe.trust_remote_code)


class SamplingTrainer(Trainer, BaseSampler):
    """On one device the transformers engine samples from the trainer's own model, so there is nothing to hand over."""

    def _engine_to_sample(self) -> TransformersEngine:
        return TransformersEngine(self._backend.model, self._chat, self._placement, self._recipe)
