"""From scored answers to the rows of the scripts' post-processors, by the ordinary selectors."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ratchet.files.spool import Spool
from ratchet.offline.select import group_key, groups
from ratchet.recipe.select import Select
from ratchet.records import Row, Sample
from ratchet.select.conditional import with_reward
from ratchet.select.selector import reward
from ratchet.select.stage import select


def scored_only(samples: Iterable[Sample], dropped: Counter[str]) -> Iterator[Sample]:
    for sample in samples:
        if sample.reward is None:
            dropped["unscored"] += 1
        else:
            yield sample


def conditioned(samples: Iterable[Sample], template: str) -> Iterator[Sample]:
    settings = Select(reward_template=template.replace("{input}", "{prompt}"))
    return (with_reward(sample, reward(sample), settings) for sample in samples)


def best(table: Spool[Sample], dropped: Counter[str], min_reward: float | None = None) -> Iterator[Sample]:
    return (kept[0] for kept in _selected(table, Select(min_reward=min_reward), dropped))


def pair_rows(table: Spool[Sample], dropped: Counter[str]) -> Iterator[Row]:
    for kept in _selected(table, Select(method="pairs"), dropped):
        rejected, chosen = sorted(kept, key=reward)
        row: Row = {"prompt": chosen.prompt, "chosen": chosen.response, "chosen_reward": chosen.reward}
        yield row | {"rejected": rejected.response, "rejected_reward": rejected.reward}


def _selected(table: Spool[Sample], settings: Select, dropped: Counter[str]) -> Iterator[list[Sample]]:
    """The scripts' files have no ids, so equal prompts form the groups."""
    for group in groups(b"".join(group_key(sample.prompt) for sample in table)):
        outcome = select([replace(table[index], draw=group[0], k=index) for index in group], settings)
        dropped += outcome.drop_counts
        if outcome.kept:
            yield outcome.kept
