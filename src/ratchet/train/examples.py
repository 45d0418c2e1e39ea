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
            if sample.weights_from is None:  # from a user's file
                _require_ids_to_spell_the_text(example, sample, chat)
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


def _require_ids_to_spell_the_text(example: Example, sample: Sample, chat: ChatFormat) -> None:
    ids = [*example.prompt_token_ids, *example.token_ids]
    if min(ids) >= 0 and max(ids) < chat.config.get_text_config().vocab_size:
        prompt = "".join(chat.decode(example.prompt_token_ids).split())
        response = chat.response(example.prompt_token_ids, example.token_ids)
        ends_on_stop_text = sample.finished and example.token_ids[-1] not in chat.end_ids
        same_response = response.startswith(sample.response) if ends_on_stop_text else response == sample.response
        asked = [message["content"] for message in sample.messages if message["role"] in ("system", "user")]
        if same_response and all("".join(chat.decode(chat.encode(text)).split()) in prompt for text in asked):
            return
    raise InputError(
        f"The token ids of an answer to {sample.prompt_id} do not spell its prompt and response: they are another "
        "model's, or the text was edited. Remove the token_ids column to train on the text."
    )
