"""Hybrid models, such as Qwen3.5, have recurrent layers beside or in place of attention. They ask more of a GPU run."""

import inspect
import logging
import re
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from transformers import MODEL_MAPPING

log = logging.getLogger(__name__)

_RECURRENT = {"linear_attention", "mamba", "hybrid", "hybrid_sliding", "conv"}
_KERNELS = {"fla": "flash-linear-attention", "mamba_ssm": "mamba-ssm", "causal_conv1d": "causal-conv1d"}
"""By the name that is imported, the name that is installed."""


def is_hybrid(config: Any) -> bool:
    return not _RECURRENT.isdisjoint(getattr(config.get_text_config(), "layer_types", None) or ())


def warn_of_missing_kernels(name: str, config: Any) -> None:
    """For a model that transformers runs. Its source names the package that has each fast kernel."""
    kind = type(config.get_text_config())
    if not is_hybrid(config) or kind not in MODEL_MAPPING:
        return
    source = inspect.getsource(sys.modules[MODEL_MAPPING[kind].__module__])
    used = re.findall(r'_with_fallback\("\w+", "(\w+)"', source)
    if missing := [package for module, package in _KERNELS.items() if module in used and not find_spec(module)]:
        log.warning(
            "%s has recurrent layers, which transformers computes slowly on a GPU without their kernels. "
            "Install %s in Ratchet's environment there.",
            name,
            " and ".join(missing),
        )


def warn_of_unlimited_sequences(name: str, config: Any, arguments: Sequence[str], setting: str) -> None:
    """For a vLLM that Ratchet starts with these arguments, which come from `setting`."""
    if is_hybrid(config) and not any(re.match(r"--max.num.seqs\b", word) for word in arguments):
        log.warning(
            "%s has recurrent layers. On a GPU, vLLM does not start unless it has room for their state in as many "
            "sequences as --max-num-seqs allows, which is up to 1,024 by default. Add --max-num-seqs 256, or fewer, "
            "to %s.",
            name,
            setting,
        )
