"""From samples to token ids."""

from collections.abc import Iterable
from functools import partial
from itertools import groupby

from ratchet.errors import InputError
from ratchet.models.chat import ChatFormat
from ratchet.models.exchange import exchange
from ratchet.models.parts import Unrenderable
from ratchet.models.vocabulary import UnknownToken
from ratchet.records import Example, Place, Sample


def to_examples(samples: Iterable[Sample], chat: ChatFormat) -> tuple[list[Example], dict[str, list[Place]]]:
    """Examples, and by reason the samples that give none. `samples` holds each group in one stretch."""
    examples, left_out = [], dict[str, list[Place]]()
    for number, (_, members) in enumerate(groupby(samples, key=lambda sample: (sample.group, sample.origin))):
        usable: list[tuple[Sample, Example]] = []
        for sample in members:
            if isinstance(example := _to_example(sample, number, chat), str):
                left_out.setdefault(example, []).append(sample.place)
            else:
                usable.append((sample, example))
        by_k = {sample.k: example for sample, example in usable}
        for sample, example in usable:
            example.beats = [by_k[k] for k in sample.beats if k in by_k]
            examples.append(example)
    return examples, left_out


def _to_example(sample: Sample, group: int, chat: ChatFormat) -> Example | str:
    """The example, or the reason to drop it. The engine's own ids are used as they are, where a sample has them."""
    try:
        if prompt := sample.prompt_token_ids:
            rendered = chat.render(sample) if sample.images else None
            answer = sample.token_ids or chat.answer_ids(sample.response, sample.finished, prompt)
        else:
            rendered, answer = (
                (chat.render(sample), sample.token_ids)
                if sample.token_ids
                else exchange(chat, sample, sample.response, sample.finished)
            )
            prompt = chat.ids_of(rendered)
        example = Example(prompt, answer, group, advantage=sample.advantage or 0.0, calls=sample.calls)
        if max(example.row_lengths) > chat.context:
            return "too_long"
        images = partial(chat.process, rendered) if rendered and sample.images else None
        if images and sample.origin != "sampled" and images().token_ids != prompt:
            raise _not_its_ids(sample)
    except Unrenderable as error:
        return error.reason
    example.images, example.place, example.sampler_logprobs = images, sample.place, sample.logprobs
    if sample.token_ids and sample.origin != "sampled":
        _require_ids_to_spell_the_text(example, sample, chat)
    if not chat.vocabulary.knows([*answer, *(id for call in example.calls for id in call.added)]):
        return UnknownToken.reason
    if images and any(chat.config.image_token_id in prompt[call.kept :] for call in example.calls):
        return "images_rewritten"
    return example if answer else "empty"


def _require_ids_to_spell_the_text(example: Example, sample: Sample, chat: ChatFormat) -> None:
    ids = [*example.prompt_token_ids, *example.token_ids]
    if min(ids) >= 0 and max(ids) < chat.vocabulary.size:
        prompt = "".join(chat.decode(example.prompt_token_ids).split())
        responses = [chat.response(example.prompt_token_ids, example.token_ids, (), skip) for skip in (False, True)]
        ends_on_stop_text = sample.finished and example.token_ids[-1] not in chat.end_ids
        same_response = any(
            text.startswith(sample.response) if ends_on_stop_text else text == sample.response for text in responses
        )
        asked = [message["content"] for message in sample.messages if message["role"] in ("system", "user")]
        asked = [] if sample.images else asked  # their ids have been compared whole
        if same_response and all("".join(chat.decode(chat.encode(text)).split()) in prompt for text in asked):
            return
    raise _not_its_ids(sample)


def _not_its_ids(sample: Sample) -> InputError:
    return InputError(
        f"The token ids of a response to {sample.prompt_id} do not spell its prompt and response: they are another "
        "model's, or the text was edited. Remove the token_ids column to train on the text."
    )
