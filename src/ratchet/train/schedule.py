"""The learning rate of each step."""

import logging
import math
from dataclasses import dataclass

from ratchet.errors import InputError
from ratchet.recipe.train import Train

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Schedule:
    """The rate of step n, counted from 1, is `learning_rate` times min(1, n / W) times d(x), for W warm-up steps.

    x = max(n - 1 - W, 0) / (T - W) for T steps in all, and d is 1, or 1 - x, or (1 + cos πx) / 2. After the warm-up
    these are transformers' rates. Its warm-up is one step behind, and begins with a step at rate 0.
    """

    settings: Train
    total: int | None
    """None for a constant rate, which has no end."""
    earlier: int = 0
    """The steps of earlier optimizers. A fresh one warms up again, and the decay goes on."""

    @classmethod
    def of_stage(cls, settings: Train, steps: int, steps_before: int, earlier: int) -> "Schedule":
        """Without `total_steps`, this stage of so many `steps` is all the training that there is."""
        if settings.schedule == "constant":
            return cls(settings, None)
        taken = earlier + steps_before
        if settings.total_steps is None and taken:
            raise InputError(
                f"The {settings.schedule} schedule has no train.total_steps, and {taken:,} steps are already taken. "
                "Set it in a rerun."
            )
        if settings.total_steps and taken >= settings.total_steps:
            raise InputError(
                f"The {settings.schedule} schedule ends at step {settings.total_steps:,}, and {taken:,} steps are "
                "already taken. Raise train.total_steps in a rerun."
            )
        return cls(settings, settings.total_steps or steps, earlier)

    def steps_left(self, steps_before: int) -> int | None:
        return None if self.total is None else self.total - self.earlier - steps_before

    def warn(self, steps_before: int, steps_cut: int) -> None:
        """Of what a stage does not get to."""
        if steps_cut:
            log.warning(
                "Training ends at train.total_steps, %d. The examples would have made %d more.", self.total, steps_cut
            )
        if self.total and self.total <= self.settings.warmup_steps and not steps_before:
            log.warning("All %d steps are within train.warmup_steps, so the rate never falls.", self.total)

    def rate(self, step: int) -> float:
        """`step` counts those of the present optimizer."""
        warmup = self.settings.warmup_steps
        rate = self.settings.learning_rate * min(1.0, step / max(warmup, 1))
        if self.total is None:
            return rate
        elapsed = max(self.earlier + step - 1 - warmup, 0) / max(self.total - warmup, 1)
        return rate * (1 - elapsed if self.settings.schedule == "linear" else (1 + math.cos(math.pi * elapsed)) / 2)
