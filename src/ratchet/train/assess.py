"""How a model does on held-out examples, with no sampling."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from ratchet.recipe.train import Dpo
from ratchet.records import Assessed, Example

Logprobs = Mapping[Example, Sequence[float]]


def losses(examples: Sequence[Example], logprobs: Logprobs) -> Iterator[Assessed]:
    for each in examples:
        assert each.place
        yield Assessed(each.place, None, -fmean(logprobs[each]), len(each.token_ids))


def margins(examples: Sequence[Example], rewards: Mapping[Example, float]) -> Iterator[Assessed]:
    for chosen in examples:
        for rejected in chosen.beats:
            assert chosen.place and rejected.place
            yield Assessed(chosen.place, rejected.place.k, rewards[chosen] - rewards[rejected], len(chosen.token_ids))


def implicit_rewards(own: Logprobs, start: Logprobs, settings: Dpo) -> dict[Example, float]:
    """DPO's."""
    return {
        each: settings.beta * (sum(own[each]) - sum(start[each])) / (len(own[each]) if settings.length_normalize else 1)
        for each in own
    }
