"""The `choice` reward: whether the one option that a response chooses, by its label or its text, is the right one."""

import re

from ratchet.records import Sample
from ratchet.score.math import hedges, labels
from ratchet.score.math.final_answer import final_answer, tail
from ratchet.score.math.mentions import Mention, in_lists, sentences
from ratchet.score.reasoning import without_reasoning
from ratchet.score.reward import Reward, Score
from ratchet.score.words.options import options_of, right_option
from ratchet.score.words.tokens import occurrences, prepared, spelling, tokens

_LONGEST_SENTENCE, _MOST_LABELS = 2000, 200
_LISTED = re.compile(r"(?:^ *\(?\w[).:] ?[^\n]*(?:\n+|\Z)){2,}", re.MULTILINE)
_VERDICT = re.compile(r"(?<!not )(?<!n't )\b(?:correct|right answer)\b|[✓✔✅]", re.IGNORECASE)
_NEGATION = re.compile(r"\b(?:not|never|cannot)\b|n't|では(?:ない|あり)|아니|아닙|नहीं|^ ?不是")
_WITHOUT = re.compile(r"\b(?:no |non-?|without )$", re.IGNORECASE)
_GOES_ON = re.compile(r" (?!(?:or|and|is|was|are|does|cannot)(?:n't)?\b)[a-z]")
_BETWEEN_LABEL_AND_TEXT = re.compile(r"[ .:)(\x02\x03-]*(?:(?:the|an?) )?", re.IGNORECASE)


class ChoiceVerifier(Reward):
    def score_one(self, sample: Sample) -> Score:
        if sample.answer is None:
            return Score(None, "no_reference")
        options = options_of(sample)
        if (right := right_option(sample.answer, options)) is None:
            return Score(None, f"bad_reference: that of {sample.prompt_id} names no one option of its prompt")
        said = tail(without_reasoning(sample.response, [sample.question])) if sample.finished else ""
        chosen = _Reader(options).chosen(said, tail(sample.question))
        return Score(float(chosen == {right}), final_answer=",".join(sorted(chosen)))


class _Reader:
    def __init__(self, options: dict[str, str]) -> None:
        self._labels = "".join(label for label in options if len(label) == 1)
        self._texts = {label: spelling(tokens(prepared(text))) for label, text in options.items()}

    def chosen(self, said: str, question: str) -> set[str]:
        """It never sees which option is right."""
        # "B. The liver" is one sentence. "1." would be read as the number of a step, and "A:" as "Answer:".
        label = rf"(?<![\w.])([{self._labels or '#'}])(?:\.|(?<=A):)(?:\*\*)? ?(?=\w)"
        said = re.sub(label, self._joined, said, count=_MOST_LABELS)
        said = _LISTED.sub(self._verdicts, said)
        text = prepared(re.sub(r"(?m)^(\d)\) ", r"(\1) ", said))
        named = self._named(text)
        # "The liver makes bile" chooses, if it names no other option. A letter in passing, as in "vitamin C", does not.
        is_plain = len(named) == 1 and not self._label_mentions(text)
        answer = final_answer(text, self._find, lambda _: 0, is_label=not is_plain)
        # "The liver does not make bile" does not, unless the question asks which does not.
        is_negated = is_plain and _NEGATION.search("".join(named.values())) and not _NEGATION.search(question.lower())
        return set(answer.key) if answer and not is_negated else set()

    def _named(self, text: str) -> dict[frozenset[str], str]:
        """The options that it names and does not deny, each with the rest of its first clause."""
        found: dict[frozenset[str], str] = {}
        for sentence in sentences(text, self._find):
            for each in sentence.mentions:
                before, after = sentence.around(each)
                if each.key not in found and not hedges.is_denied(before, after):
                    found[each.key] = re.split("[,;(]| because ", after)[0]
        return found

    def _joined(self, label: re.Match[str]) -> str:
        following = spelling(tokens(prepared(label.string[label.end() : label.end() + 300])))
        is_quoted = any(text and following.startswith(text) for text in self._texts.values())
        return f"{label[1]}) " if is_quoted else label[0]

    def _verdicts(self, listed: re.Match[str]) -> str:
        """A list that goes through the options chooses those that it calls right."""
        lines = [each.strip("( ") for each in listed[0].split("\n")]
        if not all(each[0].upper() in self._labels for each in lines if each):
            return listed[0]
        approved = [each[0] for each in lines if _VERDICT.search(each) and not hedges.is_hedged("", each[-30:].lower())]
        return f"({'), ('.join(approved)}) is correct.\n" if approved else ""

    def _find(self, sentence: str) -> list[Mention]:
        """Labels and texts, as their options. "B) The liver" is one mention, of two options if the parts differ."""
        sentence = sentence[:_LONGEST_SENTENCE]
        texts = self._text_mentions(sentence)
        letters = [each for each in self._label_mentions(sentence) if not any(_overlap(each, text) for text in texts)]
        found: list[Mention] = []
        for each in sorted([*letters, *texts]):
            is_pair = found and (found[-1] in letters) != (each in letters) and found[-1] in (*letters, *texts)
            if is_pair and _BETWEEN_LABEL_AND_TEXT.fullmatch(sentence[found[-1].end : each.start]):
                end = each.end + (sentence.startswith(")", each.end) and each in texts)
                end = found[-1].end if each in texts and _GOES_ON.match(sentence, end) else end
                found[-1] = found[-1]._replace(end=end, key=found[-1].key | each.key)
            else:
                found.append(each)
        return in_lists(sentence, found)

    def _text_mentions(self, sentence: str) -> list[Mention]:
        """The longest first, so that "red wine" does not also name "wine". "A" or "2" alone is a label if it can be."""
        words, found = tokens(sentence), list[Mention]()
        truths = labels.find_truths(sentence)
        for label, text in sorted(self._texts.items(), key=lambda each: -len(each[1])):
            is_shared = [*self._texts.values()].count(text) > 1  # by options that differ only in punctuation
            for first, last in () if is_shared or text.upper() in set(self._labels) else occurrences(text, words):
                if text == "no" and not any(each.start <= words[first].start < each.end for each in truths):
                    continue  # "I have no idea"
                if _WITHOUT.search(sentence, max(words[first].start - 8, 0), words[first].start):
                    continue
                article = re.search(r"\b(?:[Tt]he|an?|An) $", sentence[: words[first].start][-5:])
                start = words[first].start - (len(article[0]) if article else 0)
                mention = labels.mention(sentence, start, words[last].end, label)
                found += [] if any(_overlap(mention, each) for each in found) else [mention]
        return found

    def _label_mentions(self, sentence: str) -> list[Mention]:
        found = [each for each in labels.letters_in(sentence) if each.terms[0].text in self._labels]
        if others := re.sub("[A-J]", "", self._labels):
            # Some of these letters are also words.
            alone = (
                rf"\(([{others}{others.lower()}])\)|(?<![^\W是选为は])(?<!\d[.,])([{others}])"
                rf"(?![.,]\d|\w| (?!{hedges.OR.pattern}|is\b|and\b)\w)\)?"
            )
            marks = re.finditer(alone, sentence)
            found += [labels.mention(sentence, *each.span(), (each[1] or each[2]).upper()) for each in marks]
        return found


def _overlap(one: Mention, other: Mention) -> bool:
    return one.start < other.end and other.start < one.end
