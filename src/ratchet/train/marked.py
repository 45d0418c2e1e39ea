"""One example as text, to show which of its tokens get loss."""

from collections.abc import Sequence
from itertools import pairwise

from ratchet.calls import to_rows
from ratchet.models.chat import ChatFormat
from ratchet.records import Marked, Sample
from ratchet.train.examples import to_examples

_TRIED = 16


def marked(samples: Sequence[Sample], chat: ChatFormat) -> Marked | None:
    """The shortest of the first few that has several turns, or else of all those. None if none can be trained on."""
    learnt = [each for each in samples if each.beats] or samples  # of pairs, the chosen side
    usable = [(sample, example) for sample in learnt[:_TRIED] for example in to_examples([sample], chat)[0]]
    if not usable:
        return None
    sample, example = min(usable, key=lambda each: (not each[1].calls, len(each[1])))
    rows = []
    for ids, own in to_rows(example.prompt_token_ids, example.token_ids, example.calls):
        edges = [0, *(edge for span in own for edge in (span.start, span.stop))]
        rows.append([chat.continuation(ids[:start], ids[start:end]) for start, end in pairwise(edges)])
    return Marked(sample.prompt_id, rows, len(example.token_ids), len(example))
