"""A trainer that tells how much of the GPU its process holds, whatever others hold."""

import torch

from ratchet.roles.trainer import Trainer


class MeasuredTrainer(Trainer):
    def gpu_bytes(self):
        return torch.cuda.memory_reserved()
