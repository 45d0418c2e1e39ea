"""A teacher's log-probs teach something of every response, so distillation keeps what a selector would drop."""

from collections.abc import Sequence
from dataclasses import replace

from ratchet.recipe.select import Select
from ratchet.records import Drop, Outcome, Sample
from ratchet.select.stage import SelectSamples


def adds_rewards(settings: Select) -> bool:
    """Under the default method no selector runs, and the teacher alone is learnt from."""
    return settings.method != "best_of_n"


def select_to_distil(samples: Sequence[Sample], settings: Select, select: SelectSamples) -> Outcome[Sample]:
    """A response that the selector drops, as in a tied group, has an advantage of 0."""
    advantages = {each.place: each.advantage for each in select(samples).kept} if adds_rewards(settings) else {}
    outcome = Outcome[Sample]()
    for each in samples:
        if each.teacher_logprobs is None:
            outcome.dropped.append(
                Drop(each.prompt_id, each.draw, each.k, "teacher_too_long" if each.token_ids else "empty")
            )
        else:
            outcome.kept.append(replace(each, advantage=advantages.get(each.place, 0.0)))
    return outcome
