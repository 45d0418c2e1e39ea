"""A selector from a user's file, whose decisions are checked before they count."""

import math
import pickle
import re
from collections.abc import Sequence
from dataclasses import fields, replace
from numbers import Real
from random import Random

from ratchet.errors import InputError
from ratchet.functions import UserClass
from ratchet.recipe.select import Select
from ratchet.records import Sample
from ratchet.select.selector import AFTER_SELECTION, Decision, Selector, Traits

# Not the row or the log-probs, in which a NaN would differ from itself.
_UNCHANGED = [each.name for each in fields(Sample) if each.name not in ("advantage", "beats", "row", "logprobs")]


class Misfit(InputError):
    """What a selector returned is wrong, whatever the group."""


class UserSelector(Selector):
    def __init__(self, settings: Select) -> None:
        self._class = UserClass("select.method", settings.method, Selector, settings.method_args, settings)
        self.traits = self._class.declarations(Traits)
        vars(self).update(self.traits)

    def select(self, group: Sequence[Sample], rng: Random) -> Sequence[Decision]:
        place = f" for {group[0].prompt_id}"
        with self._class.blamed(place):
            # A copy, since the lists in a sample could be changed in place.
            returned = self._class.instance.select(pickle.loads(pickle.dumps(list(group))), rng)
        with self._class.blamed(place, raises=Misfit):
            if not isinstance(returned, list | tuple) or len(returned) != len(group):
                raise InputError(
                    f"select must return a list with a decision for each of the {len(group)} samples, and it "
                    f"returned {len(returned) if isinstance(returned, list | tuple) else _shown(returned)}"
                )
            decisions = list(map(self._decision, group, returned))
            if self.gives == "pairs":
                _require_pairs([each for each in decisions if isinstance(each, Sample)])
        return decisions

    def _decision(self, sample: Sample, returned: object) -> Decision:
        if isinstance(returned, str):
            if not re.fullmatch(r"[a-z][a-z0-9_]{0,39}", returned):
                raise InputError(f"a reason to drop a sample is a word such as too_short, and not {returned!r:.60}")
            # Reports tell by the reason which stage dropped a sample.
            return f"selector_{returned}" if returned in ("unscored", *AFTER_SELECTION) else str(returned)
        if not isinstance(returned, Sample):
            raise InputError(f"a decision is the sample, or the reason to drop it, and not {_shown(returned)}")
        if returned.k != sample.k:
            raise InputError("its decisions must be in the order of the group")
        for name in (name for name in _UNCHANGED if getattr(returned, name) != getattr(sample, name)):
            raise InputError(f"it changed a sample's {name}. It may set only advantage or beats")
        if returned.beats and self.gives != "pairs":
            raise InputError('it set beats, so it must declare gives = "pairs"')
        if self.gives != "advantages":
            if returned.advantage is not None:
                raise InputError('it set an advantage, so it must declare gives = "advantages"')
            return replace(sample, beats=list(returned.beats))
        if not (isinstance(returned.advantage, Real) and math.isfinite(returned.advantage)):
            raise InputError(
                f"a kept sample needs a finite number as its advantage, and not {returned.advantage!r:.60}"
            )
        return replace(sample, advantage=float(returned.advantage))


def _require_pairs(kept: Sequence[Sample]) -> None:
    ks = [sample.k for sample in kept]
    for sample in kept:
        others = [k for k in ks if k != sample.k and k in sample.beats]
        if len(others) != len(sample.beats) or not all(type(k) is int for k in sample.beats):
            raise InputError("beats must list the k of other samples that it keeps, each once")
    if {*ks} != {k for sample in kept if sample.beats for k in (sample.k, *sample.beats)}:
        raise InputError("it keeps a sample that is in no pair. Set beats on each chosen one, and drop the unpaired")


def _shown(value: object) -> str:
    return "None" if value is None else f"a value of type {type(value).__name__}"
