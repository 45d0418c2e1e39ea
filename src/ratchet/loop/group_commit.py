"""Sizes shards for the engine.

vLLM works on thousands of responses at once, so many shards end together. To commit each alone would take hundreds
of requests in a row, while the GPUs wait. So neighbours that are ready at the same time are committed as one shard.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice

from ratchet.announcing import Listener
from ratchet.recipe.generate import Generate
from ratchet.records import Outcome, Sample
from ratchet.runtime.sampler_client import SamplerClient, SamplingJob

MOST_RESPONSES = 2048
"""In a joined shard, and waiting in memory for the next."""

Sampled = tuple[range, Outcome[Sample]]


@contextmanager
def sampled_shards(
    sampler: SamplerClient, job: SamplingJob, spans: Sequence[range], settings: Generate, meanwhile: Listener
) -> Iterator[tuple[Iterator[Sampled], Callable[[], bool]]]:
    """The job's shards in order, and a function that says whether another is ready.

    While the next shard is awaited, `meanwhile` gets the responses that have ended and are in no shard yet.
    """
    if settings.engine == "transformers":  # its bits are the same in every run, and so must its shards be
        yield zip(spans, sampler.sample(job), strict=True), lambda: False
        return
    most = max(MOST_RESPONSES // max(settings.shard_size, job.sampling.n), 1)
    given: set[int] = set()

    def hear(samples: Sequence[Sample]) -> None:
        if new := [each for each in samples if each.draw not in given]:
            meanwhile(new)

    def shards() -> Iterator[Sampled]:
        upcoming = iter(spans)
        for outcomes in ready:
            for span, outcome in joined(zip(islice(upcoming, len(outcomes)), outcomes, strict=True)):
                given.update(each.draw for each in outcome.kept)
                yield span, outcome

    with closing(sampler.read_ahead(job, most, hear)) as ready:
        yield shards(), lambda: ready.has_more_ready


def joined(shards: Iterable[Sampled]) -> list[Sampled]:
    """Never across a gap, in which an earlier attempt may have committed a shard."""
    found: list[Sampled] = []
    for span, outcome in shards:
        if not found or found[-1][0].stop != span.start:
            found.append((span, Outcome()))
        before, whole = found.pop()
        whole.kept += outcome.kept
        whole.dropped += outcome.dropped
        found.append((range(before.start, span.stop), whole))
    return found
