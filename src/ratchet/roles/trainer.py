"""The worker that trains: one on each rank, and every rank gets every call."""

from collections.abc import Sequence
from functools import cached_property

from ratchet import progress
from ratchet.engines.transformers.engine import TransformersEngine
from ratchet.errors import InputError
from ratchet.models.device import out_of_memory_advice
from ratchet.models.reward_checkpoint import is_classifier
from ratchet.progress import tally
from ratchet.records import Assessed, Row, Sample, Step, Workload
from ratchet.roles.sampler import BaseSampler
from ratchet.roles.trainer_weights import TrainerWeights
from ratchet.train import assess
from ratchet.train.divergence import Diverged, blame_reward, require_finite, with_huge_reward
from ratchet.train.logprobs import compute_logprobs
from ratchet.train.loop import SMALLER_MICRO_BATCHES, TrainingLoop
from ratchet.train.reference import ReferenceModel
from ratchet.train.scores import compute_scores


class Trainer(TrainerWeights):
    _loop: TrainingLoop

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

    def step(self, index: int) -> Step:
        self._before_changing_weights()
        try:
            return self._loop.step(index)
        except Diverged:
            if self._suspect:
                raise blame_reward(self._suspect) from None
            require_finite(self._start)
            raise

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

    @cached_property
    def _reference(self) -> ReferenceModel:
        return ReferenceModel(self._backend, lambda: self._load(self._start))


class SamplingTrainer(Trainer, BaseSampler):
    """On one device the transformers engine samples from the trainer's own model, so there is nothing to hand over."""

    def _engine_to_sample(self) -> TransformersEngine:
        return TransformersEngine(self._backend.model, self._chat, self._placement, self._recipe)
