"""Renders draws, asks an engine for answers, and turns what comes back into samples."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import tee
from statistics import fmean
from typing import NamedTuple

from ratchet import announcing, progress
from ratchet.engines.protocol import Completion, Request, TokenEngine
from ratchet.engines.shards import run_shards
from ratchet.errors import InputError
from ratchet.models.chat import ChatFormat, Rendered
from ratchet.models.parts import Unrenderable
from ratchet.models.unshown import unshown
from ratchet.models.vocabulary import UnknownToken
from ratchet.recipe.generate import Sampling
from ratchet.records import Draw, Drop, Outcome, Preview, Prompt, Sample
from ratchet.seeds import derive_seed


class _Asked(NamedTuple):
    draw: Draw
    k: int
    request: Request
    text: str
    truncated: bool


def generate(
    shards: Sequence[Sequence[Draw]],
    engine: TokenEngine,
    chat: ChatFormat,
    sampling: Sampling,
    seed: int,
    first_k: int = 0,
    same_seeds: bool = False,
) -> Iterator[Outcome[Sample]]:
    """One outcome for each shard, in order, with `sampling.n` samples or drops for each draw.

    With `same_seeds`, a draw gets those that it has in iteration 0.
    """
    ks = range(first_k, first_k + sampling.n)
    prepared, for_engine = tee(_prepare(shard, chat, sampling, seed, ks, same_seeds) for shard in shards)
    waiting: dict[int, _Asked] = {}
    ended: dict[int, Sample] = {}

    def requests(asked: list[_Asked]) -> list[Request]:
        waiting.update((id(each.request), each) for each in asked)
        return [each.request for each in asked]

    def decode(request: Request, completion: Completion) -> None:
        """As each one ends. Shards wait for their longest responses, and then the GPUs would wait for all of this."""
        asked, stop, skips = waiting.pop(id(request)), sampling.stop, sampling.skip_special_tokens
        sample = ended[id(request)] = Sample(
            **vars(asked.draw),
            **vars(completion),
            origin="sampled",
            k=asked.k,
            seed=request.seed,
            rendered=asked.text,
            prompt_truncated=asked.truncated,
            prompt_token_ids=request.token_ids,
            response=chat.response(request.token_ids, completion.token_ids, stop, skips),
        )
        if engine.lookahead and not sample.images:
            announcing.announce([sample.without_tokens()])

    with closing(run_shards(engine, (requests(asked) for asked, _ in for_engine), progress.advance, decode)) as results:
        for (asked, dropped), _ in zip(prepared, results, strict=True):
            chat.model.require_unchanged()
            progress.advance(len(dropped))
            yield Outcome([ended.pop(id(each.request)) for each in asked], dropped)


def skipped(draws: Sequence[Draw], chat: ChatFormat, sampling: Sampling) -> dict[int, str]:
    """By number, the draws that the model cannot take whole, and why."""
    whole = sampling.model_copy(update={"truncate_prompts": False})
    return {drop.draw: drop.reason for drop in _prepare(draws, chat, whole, 0, range(1), False)[1]}


def preview(prompts: Sequence[Prompt], chat: ChatFormat, sampling: Sampling) -> Preview:
    """What the model would be shown. Raises `InputError` if it could take none of the prompts."""
    limit = prompt_limit(chat, sampling)
    encoded, refusals = [], dict[str, Unrenderable]()
    for prompt in prompts:
        try:
            encoded.append((rendered := chat.render(prompt), chat.ids_of(rendered)))
        except Unrenderable as error:
            refusals[error.reason] = error
    if refusals and not encoded:
        raise next(iter(refusals.values()))
    fitting = [(each, ids[:limit]) for each, ids in encoded if len(ids) <= limit or _may_truncate(each, sampling)]
    if not fitting:
        shortest = min(len(ids) for _, ids in encoded)
        length = shortest if shortest <= chat.context else f"more than {chat.context}"  # the rest may not be counted
        raise InputError(
            f"The prompts of '{prompts[0].source}' are too long: the shortest has {length} tokens, "
            f"and the limit is {limit}. Raise generate.max_prompt_tokens, or lower generate.max_new_tokens."
        )
    first, mean = chat.decode(chat.text_ids(fitting[0][0])[:limit]), fmean(len(ids) for _, ids in fitting)
    warnings = unshown(prompts, chat) + [str(each) for each in refusals.values() if isinstance(each, UnknownToken)]
    most = max(len(ids) for _, ids in fitting)
    return Preview(first, mean, len(prompts), len(prompts) - len(fitting), warnings, most_tokens=most)


def sample_seed(seed: int, iteration: int, draw: Draw, k: int) -> int:
    return derive_seed(seed, "sample", iteration, draw.draw, k)


def _may_truncate(rendered: Rendered, sampling: Sampling) -> bool:
    return sampling.truncate_prompts and not rendered.images


def prompt_limit(chat: ChatFormat, sampling: Sampling) -> int:
    """The most tokens that a prompt may have."""
    room = chat.context - sampling.max_new_tokens
    if total := sampling.max_total_tokens:
        room = min(total, chat.context) - 1
    if room < 1:
        raise InputError(
            f"max_new_tokens is {sampling.max_new_tokens}, which leaves no room for a prompt in the model's context "
            f"of {chat.context} tokens. Lower generate.max_new_tokens, or evaluate.max_new_tokens if that is set."
        )
    return min(room, sampling.max_prompt_tokens or room)


def _prepare(
    shard: Sequence[Draw], chat: ChatFormat, sampling: Sampling, seed: int, ks: range, same_seeds: bool
) -> tuple[list[_Asked], list[Drop]]:
    asked, dropped, limit = [], [], prompt_limit(chat, sampling)
    limit_of_both = sampling.max_total_tokens and min(sampling.max_total_tokens, chat.context)
    for draw in shard:
        progress.pulse()
        try:
            ids = chat.ids_of(rendered := chat.render(draw))
            reason = None if len(ids) <= limit or _may_truncate(rendered, sampling) else "prompt_too_long"
        except Unrenderable as error:
            reason = error.reason
        if reason:
            dropped += [Drop(draw.prompt_id, draw.draw, k, reason) for k in ks]
            continue
        seeds = [sample_seed(seed, 0 if same_seeds else draw.iteration, draw, k) for k in ks]
        ids, truncated = ids[:limit], len(ids) > limit
        most = min(sampling.max_new_tokens, limit_of_both - len(ids)) if limit_of_both else None
        for k, own_seed in zip(ks, seeds, strict=True):
            request = Request(ids, own_seed, sampling, rendered if rendered.images else None, most, group=seeds[0])
            asked.append(_Asked(draw, k, request, rendered.text, truncated))
    return asked, dropped
