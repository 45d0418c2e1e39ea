"""Evaluation prompts from a training source, for a recipe that names no others."""

import hashlib
import heapq
import json
import math

from ratchet.blend.pool import Pool
from ratchet.files.columns import identity
from ratchet.files.instruction import without_instruction
from ratchet.files.spool import Spool


def hold_out(pool: Pool, share: float, at_most: int) -> Pool:
    """Keep only the prompts with the lowest hashes, each once, and never all of them.

    So neither the seed nor the order of the rows matters, and adding a few rows changes few of those held out.
    """
    places: dict[bytes, int] = {}
    enough = math.ceil(at_most / share) + 1  # more prompts than this change nothing, so the highest can be forgotten
    for place, prompt in enumerate(pool.prompts):
        places.setdefault(identity(without_instruction(prompt, pool.source), loosely=True), place)
        if len(places) > 2 * enough:
            places = dict(heapq.nsmallest(enough, places.items()))
    lowest = heapq.nsmallest(min(max(round(share * len(places)), 1), at_most, len(places) - 1), places)
    pool.prompts = Spool(pool.prompts[place] for place in sorted(places[key] for key in lowest))
    held = [(identity(prompt).hex(), prompt.answer) for prompt in pool.prompts]
    said = [(each.response, each.transcript) for prompt in pool.prompts for each in pool.responses(prompt)]
    pool.digest = hashlib.sha256(json.dumps([*held, *said], default=str).encode()).hexdigest()
    pool.answered = sum(answer is not None for _, answer in held)
    pool.dropped.clear()
    return pool
