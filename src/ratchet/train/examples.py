"""From samples to token ids."""

from collections import Counter
from collections.abc import Iterable

from ratchet.errors import InputError
from ratchet.models.chat import ChatFormat, Unrenderable
from ratchet.records import Example, Sample


def to_examples(samples: Iterable[Sample], chat: ChatFormat) -> tuple[list[Example], Counter[str]]:
    """Examples, and counts of those dropped. The engine's own ids are used as they are, where a sample has them."""
    examples, dropped = [], Counter[str]()
    for sample in samples:
        if sample.prompt_token_ids and sample.token_ids:
            example = Example(sample.prompt_token_ids, sample.token_ids)
            _require_same_vocabulary(example, sample, chat)
        else:
            try:
                example = Example(chat.prompt_ids(sample), chat.answer_ids(sample.response, sample.finished))
            except Unrenderable:
                dropped["prompt_unrenderable"] += 1
                continue
        if chat.context and len(example) > chat.context:
            dropped["too_long"] += 1
        elif not example.token_ids:
            dropped["empty"] += 1
        else:
            examples.append(example)
    return examples, dropped


def _require_same_vocabulary(example: Example, sample: Sample, chat: ChatFormat) -> None:
    ids = [*example.prompt_token_ids, *example.token_ids]
    known = min(ids) >= 0 and max(ids) < chat.config.get_text_config().vocab_size
    if not known or not chat.continuation(example.prompt_token_ids, example.token_ids).startswith(sample.response):
        raise InputError(
            f"The token ids of an answer to {sample.prompt_id} do not spell its response: they are another model's, "
            "or the text was edited. Remove the token_ids column to train on the text."
        )
