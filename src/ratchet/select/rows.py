"""Under `generate.by: data` no selector chooses. A row is kept or dropped whole, by its rewards."""

from collections.abc import Sequence
from itertools import groupby

from ratchet.recipe.select import Select
from ratchet.records import Drop, Outcome, Sample
from ratchet.select.selector import reward


def select_rows(samples: Sequence[Sample], settings: Select) -> Outcome[Sample]:
    """A row is one response, or a chosen and a rejected one."""
    outcome = Outcome[Sample]()
    for _, members in groupby(samples, key=lambda sample: sample.draw):
        row = list(members)
        if reason := _why_dropped(row, settings):
            outcome.dropped += [Drop(each.prompt_id, each.draw, each.k, reason) for each in row]
        else:
            outcome.kept += row
    return outcome


def _why_dropped(row: Sequence[Sample], settings: Select) -> str | None:
    chosen, rejected = row[0], row[1:] if settings.min_margin else []
    has_rewards = chosen.reward is not None or chosen.unscored
    if not has_rewards or (settings.min_reward is None and not rejected):
        return None
    if any(each.reward is None for each in (chosen, *rejected)):
        return "unscored"
    if settings.min_reward is not None and reward(chosen) < settings.min_reward:
        return "below_min_reward"
    return "below_min_margin" if any(reward(chosen) - reward(each) < settings.min_margin for each in rejected) else None
