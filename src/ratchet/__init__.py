"""Iterative post-training of language models. The names in `__all__` are its public Python API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ratchet.errors import InputError, RatchetError

if TYPE_CHECKING:
    from ratchet.flows.launch import rerun, run_recipe
    from ratchet.preflight.fit import load_recipe
    from ratchet.recipe import Recipe
    from ratchet.report.run import Job, Run, open_run
    from ratchet.select.selector import Selector
    from ratchet.train.losses.base import Loss
    from ratchet.train.losses.policy import PolicyLoss

__all__ = [
    "InputError",
    "Job",
    "Loss",
    "PolicyLoss",
    "RatchetError",
    "Recipe",
    "Run",
    "Selector",
    "load_recipe",
    "open_run",
    "rerun",
    "run_recipe",
]

# Imported on first use: `ratchet --help` and the workers must not pay for Prefect.
_HOMES = {
    "Recipe": "ratchet.recipe",
    "load_recipe": "ratchet.preflight.fit",
    "Loss": "ratchet.train.losses.base",
    "PolicyLoss": "ratchet.train.losses.policy",
    "Selector": "ratchet.select.selector",
    "Job": "ratchet.report.run",
    "Run": "ratchet.report.run",
    "open_run": "ratchet.report.run",
    "rerun": "ratchet.flows.launch",
    "run_recipe": "ratchet.flows.launch",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ratchet' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
