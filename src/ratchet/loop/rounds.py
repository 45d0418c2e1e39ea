"""Under `generate.adaptive`, a draw's answers lie in the shards of several rounds. This brings them together."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from ratchet.loop.shards import Draft, StoredRun, read
from ratchet.loop.writer import RunWriter
from ratchet.records import Outcome, Sample
from ratchet.select.stage import SelectSamples
from ratchet.store.entries import Shard


def whole_groups(run: StoredRun, first: Shard) -> tuple[list[Sample], list[Shard]]:
    """The scored answers to the draws of a shard of the first round, and the shards that hold them."""
    shards = [first, *run.state.later_rounds(first)]
    samples = (sample for sample in read(run, shards) if sample.draw in first.draws)
    return sorted(samples, key=lambda sample: (sample.draw, sample.k)), shards


def scored_draft(run: RunWriter, sampled: Shard, samples: list[Sample], select: SelectSamples | None) -> Draft:
    """The scores of a shard of samples, with what they add to the earlier rounds'."""
    recipe, draws, earlier = run.recipe, {sample.draw for sample in samples}, []
    if sampled.first_k:
        scores = run.state.shards(sampled.iteration, "scores")
        shards = [each for each in scores if each.first_k < sampled.first_k and each.overlaps(sampled)]
        earlier = [each for each in read(run, shards) if each.draw in draws]
    groups = sorted([*earlier, *samples], key=lambda sample: (sample.draw, sample.k))
    counts = _verdicts(groups, recipe.evaluate.pass_reward)
    counts.subtract(_verdicts(earlier, recipe.evaluate.pass_reward))  # so that the shards' sum counts a group once
    wanting = sorted(draws - {each.draw for each in select(groups).kept}) if select else []
    return Draft(
        sampled.draws, Outcome(samples), [sampled.number], first_k=sampled.first_k, wanting=wanting, counts=counts
    )


def _verdicts(samples: Sequence[Sample], pass_reward: float) -> Counter[str]:
    verdicts = defaultdict(set)
    for sample in samples:
        if sample.reward is not None:
            verdicts[sample.draw].add(sample.reward >= pass_reward)
    return Counter(
        "mixed" if len(each) > 1 else "all_right" if True in each else "all_wrong" for each in verdicts.values()
    )
