"""The losses, one to a file. They use only tensors' methods, so that the flow can read what each declares."""

from ratchet.functions import Frozen
from ratchet.recipe.train import Train
from ratchet.train.losses.base import Loss, Needs
from ratchet.train.losses.cispo import CispoLoss
from ratchet.train.losses.distill import DistillLoss
from ratchet.train.losses.dpo import DpoLoss
from ratchet.train.losses.dr_grpo import DrGrpoLoss
from ratchet.train.losses.grpo import GrpoLoss
from ratchet.train.losses.gspo import GspoLoss
from ratchet.train.losses.reward import RewardLoss
from ratchet.train.losses.sft import SftLoss

LOSSES: dict[str, type[Loss]] = {
    "sft": SftLoss,
    "dpo": DpoLoss,
    "grpo": GrpoLoss,
    "dr_grpo": DrGrpoLoss,
    "gspo": GspoLoss,
    "cispo": CispoLoss,
    "reward": RewardLoss,
    "distill": DistillLoss,
}


def built_in_loss(settings: Train) -> Loss:
    loss = LOSSES[settings.loss]()
    loss.settings = settings
    return loss


def needs_of(settings: Train) -> Needs:
    """It imports no user's file. Such a class has been asked already, by `with_user_code`."""
    return (
        settings.loss.declared if isinstance(settings.loss, Frozen) else Needs.model_validate(built_in_loss(settings))
    )
