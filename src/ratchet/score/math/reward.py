"""The `math` reward: whether a response's final answer equals the reference."""

import re
from decimal import Decimal

from ratchet.recipe.rewards import MathReward
from ratchet.records import Sample
from ratchet.score.math import labels
from ratchet.score.math.algebra import warm_up
from ratchet.score.math.final_answer import TAIL, final_answer, tail
from ratchet.score.math.mentions import Finder, Mention, sentences
from ratchet.score.math.normalise import normalise
from ratchet.score.math.numerals import as_number
from ratchet.score.math.references import Reference, read_reference
from ratchet.score.reasoning import without_reasoning
from ratchet.score.reward import Reward, Score

_OPTION = re.compile(r"^\(?([A-J])[:.)] (.{1,500})$", re.MULTILINE)


class MathVerifier(Reward):
    def __init__(self, settings: MathReward) -> None:
        warm_up()  # which should not count against a row's timeout

    def score_one(self, sample: Sample) -> Score:
        if sample.answer is None:
            return Score(None, "no_reference")
        if not sample.finished:
            return Score(0.0, final_answer="")
        reference, reply = read_reference(tail(sample.answer)), _Reply(sample)
        if reference.find is labels.find_choices:
            letters = reply.choices()
            is_right = letters == {term.text for term in reference.terms}
            return Score(float(is_right), final_answer=",".join(sorted(letters)))
        if (given := reply.answer(reference.find)) is None:
            return Score(0.0, final_answer="")
        return Score(float(reference.matches(given)), final_answer=_ballot(given, reference))


class _Reply:
    def __init__(self, sample: Sample) -> None:
        self._said = tail(without_reasoning(sample.response))
        self._question = sample.question[-TAIL:]
        self._text = normalise(self._said)
        self._answers: dict[Finder, Mention | None] = {}
        self._keys: dict[tuple[str, Finder], set[frozenset[str]]] = {}

    def answer(self, find: Finder) -> Mention | None:
        if find not in self._answers:
            text = labels.without_options(self._text) if find is labels.find_choices else self._text
            is_label = find in (labels.find_choices, labels.find_truths)
            self._answers[find] = final_answer(text, find, lambda each: self._preference(each, find), is_label)
        return self._answers[find]

    def choices(self) -> set[str]:
        """The letters that it chooses. If the question lists the options, it may give one's text instead."""
        options = {letter: read_reference(text) for letter, text in _OPTION.findall(self._question)}
        if not (chosen := self.answer(labels.find_choices)):
            named = {
                letter
                for letter, option in options.items()
                if (given := self.answer(option.find)) and option.matches(given)
            }
            return named if len(named) == 1 else set()
        letter = chosen.terms[0].text
        for quoted in re.findall(rf"\b{letter}[:.)] (.{{1,500}})", self._text)[-1:]:  # "C: 5" where 5 is option B
            if options.get(letter) != (option := read_reference(quoted.rstrip(".\x03"))) and option in options.values():
                return set()
        return set(chosen.key)

    def _preference(self, mention: Mention, find: Finder) -> int:
        """Of several values in one sentence, a bold one is the answer, and one that the question gives is not."""
        if mention.key in self._keys_in("".join(re.findall(r"\*\*([^*\n]+)\*\*", self._said[-500:])[-1:]), find):
            return 1
        return -(mention.key in self._keys_in(self._question, find))

    def _keys_in(self, text: str, find: Finder) -> set[frozenset[str]]:
        if (text, find) not in self._keys:
            self._keys[text, find] = {each.key for part in sentences(normalise(text), find) for each in part.mentions}
        return self._keys[text, find]


def _ballot(given: Mention, reference: Reference) -> str:
    """One spelling for equal answers, so that they vote together. A unit counts where the reference has one."""
    has_unit = any(term.unit for term in reference.terms)
    spellings = []
    for term in given.terms:
        text = re.sub(r"^[a-z] ?= ?", "", term.text)
        if (number := as_number(text)) is not None:
            is_decimal = number.denominator > 1 and 10**20 % number.denominator == 0
            text = f"{Decimal(number.numerator) / number.denominator:f}" if is_decimal else str(number)
        spellings.append("".join(text.replace(r"\fact", "!").split()) + (term.unit if has_unit else ""))
    return ",".join(dict.fromkeys(spellings))
