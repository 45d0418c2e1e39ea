"""A loss from a user's file, whose mistakes each get an error that names them."""

from collections.abc import Sequence
from dataclasses import fields

import torch

from ratchet.errors import InputError
from ratchet.functions import UserClass
from ratchet.models.device import is_out_of_memory
from ratchet.recipe.train import Train
from ratchet.records import Example, Step
from ratchet.train.losses.base import Batch, Loss, Needs, Response

_COLUMNS = {"iteration", "entropy", *(each.name for each in fields(Step))}


class UserLoss(Loss):
    def __init__(self, settings: Train) -> None:
        self._class = UserClass("train.loss", settings.loss, Loss, settings.loss_args, settings)
        self.needs = self._class.declarations(Needs)
        vars(self).update(self.needs)
        if self.trains_reward_model and (self.trains_on != "pairs" or self.needs_reference or self.needs_teacher):
            raise InputError(
                f'train.loss: {settings.loss} trains a reward model, so it must set trains_on = "pairs", and can have '
                "no reference and no teacher."
            )

    def compute(self, responses: Sequence[Response], batch: Batch) -> torch.Tensor:
        loss = self._checked(responses, batch)
        # A constant is fine for some responses, but every rank must still make its backward pass.
        outputs = (each.score if self.trains_reward_model else each.logprobs.sum() for each in responses)
        return loss if loss.requires_grad else loss + 0 * sum(outputs)

    def try_out(self, device: torch.device) -> None:
        """On two made-up responses, so that a mistake shows before anything is sampled."""
        responses = []
        for length, advantage in ((5, 1.0), (3, -1.0)):
            logprobs = torch.linspace(-2.0, -0.5, length, device=device, requires_grad=True)
            example = Example([1], list(range(length)), advantage=advantage)
            example.old_logprobs = example.sampler_logprobs = example.reference_logprobs = [-1.2] * length
            example.teacher_logprobs = [-0.8] * length
            of_tokens = torch.empty(0) if self.trains_reward_model else logprobs
            responses.append(Response(example, self.needs, of_tokens, -of_tokens, logprobs.sum()))
        items = [responses] if self.trains_on == "pairs" else [[each] for each in responses]
        batch = Batch(step=1, size=len(items), tokens=sum(len(item[0].token_ids) for item in items), max_new_tokens=8)
        loss = torch.stack([self._checked(item, batch).to(device) for item in items]).sum()
        with self._class.blamed():
            if not loss.requires_grad:
                source = "scores" if self.trains_reward_model else "logprobs"
                raise InputError(f"its result has no gradient. Compute it from {source}, without detaching them")
            loss.backward()

    def _checked(self, responses: Sequence[Response], batch: Batch) -> torch.Tensor:
        with self._class.blamed(unless=is_out_of_memory):
            loss = self._class.instance.compute(responses, batch)
            if not (isinstance(loss, torch.Tensor) and loss.ndim == 0 and loss.is_floating_point()):
                raise InputError(f"compute must return a tensor that is one float, and it returned {_shown(loss)}")
            for name, values in batch.metrics:
                if not (isinstance(name, str) and name.isidentifier()) or name in _COLUMNS:
                    raise InputError(f"it logs {name!r}. Use one word, and none of {', '.join(sorted(_COLUMNS))}")
                if not isinstance(values, torch.Tensor):
                    raise InputError(f"batch.log takes a tensor, and for '{name}' it was given {_shown(values)}")
        return loss


def _shown(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"one of {value.dtype} with the shape {list(value.shape)}"
    return "None" if value is None else f"a value of type {type(value).__name__}"
