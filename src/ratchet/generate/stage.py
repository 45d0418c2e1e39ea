"""Renders draws, asks an engine for answers, and turns what comes back into samples."""

from collections.abc import Iterator, Sequence
from itertools import tee
from statistics import fmean

from ratchet import progress
from ratchet.engine import Engine, Request
from ratchet.errors import InputError
from ratchet.models.chat import ChatFormat, Unrenderable
from ratchet.recipe.sections import Sampling
from ratchet.records import Draw, Drop, Outcome, Preview, Prompt, Sample
from ratchet.seeds import derive_seed


def generate(
    shards: Sequence[Sequence[Draw]], engine: Engine, chat: ChatFormat, sampling: Sampling, seed: int
) -> Iterator[Outcome[Sample]]:
    """One outcome for each shard, in order, with `sampling.n` samples or drops for each draw."""
    prepared, for_engine = tee(_prepare(shard, chat, sampling, seed) for shard in shards)
    answers = engine.complete(([request for _, request in asked] for asked, _ in for_engine), sampling)
    for (asked, dropped), groups in zip(prepared, answers, strict=True):
        progress.advance(len(dropped))
        samples = [
            Sample(
                **vars(draw),
                **vars(completion),
                k=k,
                seed=request.seeds[k],
                prompt_token_ids=request.token_ids,
                response=chat.response(request.token_ids, completion.token_ids, sampling.stop),
            )
            for (draw, request), group in zip(asked, groups, strict=True)
            for k, completion in enumerate(group)
        ]
        yield Outcome(samples, dropped)


def preview(prompts: Sequence[Prompt], chat: ChatFormat, sampling: Sampling) -> Preview:
    """What the model would be shown. Raises `InputError` if it could take none of the prompts."""
    limit = _prompt_limit(chat, sampling)
    rendered, refusal = [], None
    for prompt in prompts:
        try:
            rendered.append(chat.prompt_ids(prompt))
        except Unrenderable as error:
            refusal = error
    if refusal and not rendered:
        raise refusal
    fitting = [ids for ids in rendered if len(ids) <= limit]
    if not fitting:
        raise InputError(
            f"The prompts of '{prompts[0].source}' are too long: the shortest has {min(map(len, rendered))} tokens, "
            f"and the limit is {limit}. Raise generate.max_prompt_tokens, or lower generate.max_new_tokens."
        )
    return Preview(chat.decode(fitting[0]), fmean(map(len, fitting)), len(prompts), len(prompts) - len(fitting))


def _prompt_limit(chat: ChatFormat, sampling: Sampling) -> int:
    """The most tokens that a prompt may have."""
    room = chat.context - sampling.max_new_tokens if chat.context else 2**31
    if room < 1:
        raise InputError(
            f"max_new_tokens is {sampling.max_new_tokens}, which leaves no room for a prompt in the model's context "
            f"of {chat.context} tokens. Lower generate.max_new_tokens."
        )
    return min(room, sampling.max_prompt_tokens or room)


def _prepare(
    shard: Sequence[Draw], chat: ChatFormat, sampling: Sampling, seed: int
) -> tuple[list[tuple[Draw, Request]], list[Drop]]:
    asked, dropped = [], []
    for draw in shard:
        try:
            ids = chat.prompt_ids(draw)
            reason = "prompt_too_long" if len(ids) > _prompt_limit(chat, sampling) else None
        except Unrenderable:
            reason = "prompt_unrenderable"
        if reason:
            dropped += [Drop(draw.prompt_id, draw.draw, k, reason) for k in range(sampling.n)]
        else:
            seeds = [derive_seed(seed, "sample", draw.iteration, draw.draw, k) for k in range(sampling.n)]
            asked.append((draw, Request(ids, seeds)))
    return asked, dropped
