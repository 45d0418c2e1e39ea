"""What a script's task is here: a recipe made from the flags, and a function that runs stages under it."""

import logging
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from ratchet.dropin.engines import choose_engine
from ratchet.dropin.flags import Flags
from ratchet.dropin.rows import sources
from ratchet.files.write import Output
from ratchet.offline.result import Result
from ratchet.preflight.references import fetched
from ratchet.preflight.unused import Command, warn_of_unused
from ratchet.recipe import Recipe, load_settings
from ratchet.recipe.limits import require_workable_sizes

log = logging.getLogger(__name__)

AnyFlags = TypeVar("AnyFlags", bound=Flags)

_ALWAYS_USED = {"eval_task", "task", "pretrain", "output_path", "seed", "trust_remote_code", "set"}
_ALWAYS_USED |= {"dataset", "dataset_probs", "dataset_split", "max_samples"}


@dataclass(frozen=True)
class Task(Generic[AnyFlags]):
    settings: dict[str, Any]
    """The recipe, but for its sources."""
    stages: Callable[[AnyFlags, Recipe, Output], Result]
    uses: Collection[str]
    """The flags that mean something to it, beside those that always do."""
    prefers_vllm: bool = False
    reads: str = ""
    """Keys of the recipe that it reads, and other tasks of its kind do not."""

    def run(self, flags: AnyFlags, attach_endpoints: Callable[[Recipe], Recipe]) -> Result:
        shared = {"seed": flags.seed, "trust_remote_code": flags.trust_remote_code}
        data = self.settings.get("data", {}) | {"sources": sources(flags)}
        with fetched(load_settings(self.settings | shared | {"data": data}, flags.set), None) as (recipe, _):
            return self._run(flags, attach_endpoints(recipe))

    def _run(self, flags: AnyFlags, recipe: Recipe) -> Result:
        require_workable_sizes(recipe, is_loop=False)
        output = Output(Path(flags.output_path).expanduser(), recipe.data.sources, any_ending=True)
        for_vllm = choose_engine(flags, recipe) if self.prefers_vllm else ()
        if unused := flags.model_fields_set.difference(_ALWAYS_USED, self.uses, for_vllm):
            log.info("These flags have no effect here: %s.", ", ".join(map(flags.flag, sorted(unused))))
        command: Command = "drop-in generate" if "model" in self.settings else "drop-in score"
        warn_of_unused(recipe, command, ["data.sources", *flags.set], reads=self.reads)
        return self.stages(flags, recipe, output)


def is_a_further_rank() -> bool:
    """A launcher such as `deepspeed` starts the command once for each GPU, and the first does all the work."""
    return "LOCAL_RANK" in os.environ and os.environ.get("RANK", os.environ["LOCAL_RANK"]) not in ("0", "-1")
