"""From samples to token ids."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import groupby

from ratchet.calls import Episode, from_calls, to_calls, to_rows
from ratchet.errors import InputError
from ratchet.models.chat import ChatFormat, Rendered
from ratchet.models.conversation import Turn, assistant_turns
from ratchet.models.exchange import exchange
from ratchet.models.parts import Unrenderable
from ratchet.models.vocabulary import UnknownToken
from ratchet.records import Example, Place, Sample


def to_examples(
    samples: Iterable[Sample],
    chat: ChatFormat,
    refusals: dict[str, str] | None = None,
    convert: Callable[[Sample, int, ChatFormat], Example | str] | None = None,
) -> tuple[list[Example], dict[str, list[Place]]]:
    """Examples, and by reason the samples that give none. `samples` holds each group in one stretch.

    `refusals` gets the first explanation of each reason that has one. `convert` stands in for `_to_example`.
    """
    refusals = {} if refusals is None else refusals
    examples, left_out = [], dict[str, list[Place]]()
    for number, (_, members) in enumerate(groupby(samples, key=lambda sample: (sample.group, sample.origin))):
        usable: list[tuple[Sample, Example]] = []
        for sample in members:
            try:
                example = (convert or _to_example)(sample, number, chat)
            except Unrenderable as error:
                refusals.setdefault(example := error.reason, str(error))
            if isinstance(example, str):
                left_out.setdefault(example, []).append(sample.place)
            else:
                usable.append((sample, example))
        by_k = {sample.k: example for sample, example in usable}
        for sample, example in usable:
            example.beats = [by_k[k] for k in sample.beats if k in by_k]
            examples.append(example)
    return examples, left_out


def _to_example(sample: Sample, group: int, chat: ChatFormat) -> Example | str:
    """The example, or the reason to drop it."""
    rendered, turns = None, []
    for turn in _turns(sample, chat):
        if len(turn.seen) + len(turn.written) > chat.context:
            return "too_long"
        if sample.images and not (rendered and rendered.images == turn.rendered.images):
            rendered, with_images = turn.rendered, turn.seen
        turns.append((turn.seen, turn.written))
    if not any(written for _, written in turns):
        return "empty"
    episode = from_calls(turns)
    example = Example(**episode._asdict(), group=group, advantage=sample.advantage or 0.0, place=sample.place)
    example.sampler_logprobs, example.teacher_logprobs = sample.logprobs, sample.teacher_logprobs
    if rendered and rendered.images:
        example.images = partial(chat.process, rendered)
        if sample.origin != "sampled" and sample.prompt_token_ids and example.images().token_ids != with_images:
            raise _not_its_ids(sample)
        if not _all_rows_hold_the_images(episode, with_images, chat):
            return "images_rewritten"
    if sample.token_ids and sample.origin not in ("sampled", "teacher"):
        _require_ids_to_spell_the_text(example, sample, chat)
    added = (id for call in episode.calls for id in call.added)
    return example if chat.vocabulary.knows([*episode.token_ids, *added]) else UnknownToken.reason


def _turns(sample: Sample, chat: ChatFormat) -> Iterator[Turn]:
    """The engine's own ids are used as they are, where a sample has them."""
    prompt, own = sample.prompt_token_ids, sample.token_ids
    if sample.transcript and not own:
        yield from assistant_turns(chat, sample)
    elif prompt:
        rendered = chat.render(sample) if sample.images else Rendered("", [])
        own = own or chat.answer_ids(sample.response, sample.finished, prompt)
        yield from (Turn(rendered, *call) for call in to_calls(prompt, own, sample.calls))
    else:
        rendered, own = (chat.render(sample), own) if own else exchange(chat, sample, sample.response, sample.finished)
        yield Turn(rendered, chat.ids_of(rendered), own)


def _all_rows_hold_the_images(episode: Episode, with_images: list[int], chat: ChatFormat) -> bool:
    """An example has one set of images, which stand at the same places in each of its rows."""
    end = max((place + 1 for place, id in enumerate(with_images) if id == chat.config.image_token_id), default=0)
    return all(row.ids[:end] == with_images[:end] for row in to_rows(*episode))


def _require_ids_to_spell_the_text(example: Example, sample: Sample, chat: ChatFormat) -> None:
    ids = [*example.prompt_token_ids, *example.token_ids, *(id for call in example.calls for id in call.added)]
    if min(ids) >= 0 and max(ids) < chat.vocabulary.size:
        prompt = "".join(chat.decode(example.prompt_token_ids).split())
        responses = [chat.response(example.prompt_token_ids, example.token_ids, (), skip) for skip in (False, True)]
        ends_on_stop_text = sample.finished and example.token_ids[-1] not in chat.end_ids
        same_response = any(
            text.startswith(sample.response) if ends_on_stop_text else text == sample.response for text in responses
        )
        if sample.transcript:  # its replies were parsed, so their text is a part of what was written
            written = "".join(chat.decode(example.token_ids).split())
            replies = [each["content"] for each in sample.transcript if each["role"] == "assistant"]
            same_response = all("".join(text.split()) in written for text in replies)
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
