"""The words with which a reply denies, qualifies or takes back an answer, whatever kind of thing the answer is.

`before` and `after` are the words of its sentence on each side of it. All text here is in lower case.
"""

# ruff: noqa: RUF001
import re


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.MULTILINE)


_NOT = r"(?:\bnot|n't|\bcannot|\bnever|\bno longer)"
_RIGHT = r"(?:right|correct|it\b|the (?:\w+ )?answer|valid|possible)"
_WRONG = (
    r"(?:\w+ly |also |all |\w+ but )?"
    r"(?:wrong|incorrect|false|mistaken|invalid|nonsense|too \w+|an? (?:mistake|error|lie|trap|(?:\w+ )?guess))\b"
)
_IS_WRONG = (
    rf"(?:(?: is| was| are|'s| would be| must be| seems| looks) (?:{_WRONG}|not (?:\w+ )?{_RIGHT})"
    rf"| (?:isn't|wasn't|can't be|cannot be|doesn't (?:look|seem)) {_RIGHT}"
    r"| (?:doesn't|does not) (?:work|fit|match|hold|add up|make sense)| fails\b| contradicts\b| cannot be\W*$"
    r"| (?:is|can be) (?:eliminated|ruled out|rejected))"
)
_PERHAPS = r"\b(?:maybe|perhaps|possibly|(?:could|might|may)(?: also| just| even)?(?: as)?(?: well)? be|can also be)\b"
_OR = r"(?:\b(?:or|oder|ou|или|veya|atau|hoặc|أو)\b|或|または|もしくは|또는|혹은| या |หรือ)"
_ASSERTS = r"(?:get|got|answer|say|said|conclud|think|thought|believ|claim|guess|pick|cho)\w*+(?! is\b)"
_TO_CLAUSE_END = r"(?:(?!\b(?:but|so)\b)[^,;])*$"

_DENIED_BEFORE = _any_of(
    # "cannot be equal to 7", but not "the number who do not play is 7"
    rf"{_NOT}(?: (?!(?:is|are|was|were|but|so|and|equals|totals|\w+ing)\b)[a-z]+){{0,3}}$",
    rf"{_NOT} (?:think|believe|say|claim|mean|true|the case){_TO_CLAUSE_END}",
    rf"\b(?:i doubt|no way|(?:unlikely|impossible) that){_TO_CLAUSE_END}",
    rf"\b(?:wrong|false|incorrect|a mistake|tempt\w+|i refuse|i'm unable) (?:to|that){_TO_CLAUSE_END}",
    rf"\b(?:common (?:mistake|error|misconception)|(?:mistaken|naive|wrong|erroneous)ly {_ASSERTS}){_TO_CLAUSE_END}",
    r"\b(?:used to be|differs from)$",
    r"\b(?:instead of|rather than|other than|different from|anything but|except|unlike|neither|nor)$",
    r"\b(?:rul\w+ out|excludes?|eliminates?)$",
    r"\b(?:wrong|incorrect|false|naive|trap|tempting) (?:answer|option|choice|result)(?: is| would be|:)?$",
    r"(?:不是|不等于|\bnicht|\bpas|\bno es|\bnão é|\bне)$",
)
_DENIED_AFTER = _any_of(
    rf"(?: [a-z]+)??{_IS_WRONG}",
    r" ?[(:,-] ?(?:wrong|incorrect|not!?)(?:[).!]|$)",
    r" ?[❌✗✘]|では(?:ない|あり)",
)
_BOUND_BEFORE = _any_of(
    r"\b(?:less|more|greater|fewer|larger|smaller|bigger|higher|lower) than(?: or equal to)?$",
    r"(?:^|: ?|\b(?:is|are|be|was|were|it's|has|have|just|well|takes|costs) )(?:up to|over|under|above|below)$",
    r"\b(?:between|almost|nearly|close to|near|exceeds|an? (?:upper|lower) bound is|answer (?:ends|starts) \w+)$",
    r"(?:大于|小于|超过|至少|至多|mindestens|höchstens|au moins|al menos|pelo menos|не менее|не более)$",
)
_LIMIT_BEFORE = re.compile(r"\bat (?:least|most)$")
_REQUIREMENT = re.compile(r"\b(?:need|must (?!be at)|require|should (?!be at)|ha(?:s|ve) to|can\b)")
_NOUN = r"(?: [a-z]+)?,? ?\(?"
_BOUND_AFTER = _any_of(
    rf"{_NOUN}or (?:so|more|less|fewer|above|below|over|under|higher|lower|greater|thereabouts|not)\b",
    rf"{_NOUN}or (?:some|any|another|a different|whatever)",
    rf"{_NOUN}and (?:up|above|over|a bit|a little|change|some)\W*$",
    rf"{_NOUN}(?:give or take|plus or minus)",
    rf"{_NOUN}(?:at (?:the very )?(?:least|most|best|worst)|minimum|maximum|plus)\b(?! \w)",
    r"\+|-?ish\b|-something|以上|以下|左右|多",
)
_TENTATIVE_BEFORE = _any_of(
    rf"(?:{_PERHAPS}|\beither|\bguess:?|^\W*or\b,?|可能是?|也许是?)(?: (?!\w+(?:ing|ed)\b|done)[a-z']+){{0,3}}:?$",
    r"\b(?:suppose|assume|assuming|pretend|imagine|whether|if|unless|(?:would|might|may|some|people) (?:say|think)"
    r"|claims?)(?: that)?(?: (?:the|my|our) (?:\w+ )?answer| it)(?: is| were| was|'s)$",
    r"^(?:suppose|pretend|imagine|let's (?:assume|suppose|say|try)|for (?:example|instance),?|e\.g\.,?)[^,;]*$",
)
_TENTATIVE_AFTER = _any_of(
    r"[^.!,;]*\?",
    r"[^.!]*\b(?:depending on|is (?:one|a) possib)",
    r",? (?:maybe|perhaps|possibly)\W*$",
)

OR = re.compile(_OR)
# "Alternatively, add 6" offers another way, and not another answer.
_FEW_WORDS = r"[.,:]?(?: ?(?!add|subtract|multipl|divid|use|count)[^\W\d]++(?:'s)?){0,5}[ :(]*$"
_OFFERED_BEFORE = _any_of(
    rf"(?:{_PERHAPS}|(?:^|[,;(-]) ?{_OR}|\bor (?:maybe|even|it)\b|也可能|也许){_FEW_WORDS}",
    rf"\b(?:alternatively|alternative|otherwise|else|versus|vs|second guess|backup)\b{_FEW_WORDS}",
    rf"\b(?:another|other|second) (?:possib\w+|answer|candidate|option){_FEW_WORDS}",
    r"\b(?:if|unless)\b.*\b(?:(?:it|that|answer|result)(?:'s| is| would be| will be| becomes)|then)$",
)
_OFFERED_AFTER = _any_of(
    rf"{_NOUN} (?:is|would be|could be|seems) (?:also|equally|just as) (?:{_RIGHT}|fine|acceptable|plausible|likely)",
    rf"{_NOUN} (?:also works|(?:is \w+|works) (?:too|as well)|is possible)",
    rf"{_NOUN} is (?:the )?(?:correct|right)(?: answer| one)?\W*$",
    r"(?: [a-z]+)? (?:otherwise|if)\b",
)

CORRECTION = _any_of(
    r"\b(?:no\W{1,3}(?:wait|sorry|actually)|(?:wait|actually|hmm+|oh)\W{1,4}no(?= ?(?:[,.!;:]|$))|nope|oops)",
    r"(?:^|(?<=[.!?] ))not?[.!]*$|(?:^|^[.,]+ )no(?=[,:] (?:it's|it is|\S+$))",
    r"\b(?:scratch|strike|forget|ignore|disregard|cancel) (?:that|this|it\b|the above|my\b|what i)",
    r"\b(?:please (?:ignore|disregard)|take (?:that|it) back|never ?mind|on second thought|or rather)",
    r"\bi (?:retract|withdraw|no longer|forgot|overlooked|meant?|mis\w+|lied|changed? my)",
    r"\bi (?:was|am) (?:wrong|mistaken)|\bi(?:'ve| have)? made an? (?:\w+ )?(?:mistake|error)",
    r"\b(?:my (?:mistake|bad|error)|(?:just|only|i was) (?:kidding|joking))",
    r"\blet me (?:redo|correct|fix|start over|try again)",
    r"\b(?:correction(?=:)|retracted|make (?:that|it)(?= \d)|sorry(?=,? (?:it|the|that|\d)))",
    r"不对|错了",
)
"""The speaker takes back what came before."""
REJECTION = re.compile(rf"\b(?:that|this|which|it|they|answer|result|above)(?:, \w+,)?{_IS_WRONG}|\ba contradiction\b")
"""Rejects whatever was named last."""
DOUBT = _any_of(
    r"\b(?<!to )(?<!must )wait\b(?! (?:for|until)\b)",
    r"\b(?:actually|hold on|hmm+|reconsider\w*|recalculat\w+|recount\w*|re-?check\w*|on reflection)\b",
    r"\bin fact(?=,? (?:it|there|the answer|s?he|they)\b)",
)
"""What follows may confirm the answer or replace it."""
ASSENT = re.compile(r"\b(?:yes|yep|correct|right|confirm\w*|checks out|fine|good|holds|matches)\b")
COURTESY = _any_of(
    r"\b(?:hope (?:this|that|it)|let me know|feel free|would you like|if you (?:have|need|want)|happy to|correct me)",
    r"\b(?:thank(?:s| you) for|(?<!\w )thanks?\b|good luck|have an? (?:great|nice|good))",
)
_IGNORANCE = _any_of(
    r"\bi (?:\w+ly )?(?:(?:do|could)(?:n't| not)|can't|cannot) (?:really )?(?:know|tell|say|be sure|decide|determine)",
    r"\bi (?:can't|cannot|couldn't|could not) (?:solve|answer)|\bit depends\W*$",
    r"\b(?:i'm|i am|but) (?:\w+ )?(?:not (?:\w+ )?(?:sure|certain)|unsure|uncertain|guessing)",
    r"(?:^|[(,] ?)not sure|\bno idea\b|\bi give up|\bi (?:may|might|could) be wrong",
    r"\bor (?:maybe |perhaps )?not\W*$|^(?:maybe|perhaps) not\b|^or is it\b",
    r"\b(?:is|'s|but) (?:not enough|insufficient) information|\b(?:it|this|answer) (?:cannot|can't) be determined",
    r"\banswer(?: is|:) (?:unknown|none|undefined|unclear|impossible|no solution|something else|n/a)",
)
_WORDS_WITHOUT_A_SUBJECT = """
a an the it its that this there they i we you my our s d ll m re is are was be been would could should will might may
must can seems looks sounds and or but also too yet though although however so then again still now just even as well
no not yes ok okay oh um uh er err hmm sorry wait actually really probably likely plausible possible equally instead
rather better more most edit update correction ps make makes say says said think guess go with get got some others
else otherwise answer result total value count number solution true real actual correct right final new one
"""
_EMPTY_WORDS = frozenset(_WORDS_WITHOUT_A_SUBJECT.split())


def is_denied(before: str, after: str) -> bool:
    return bool(_DENIED_BEFORE.search(before) or _DENIED_AFTER.match(after))


def is_hedged(before: str, after: str, is_set_apart: bool = False) -> bool:
    """Denied, given as a bound, or only supposed.

    "She needs at least 12" answers a question for the least. So does "at least" before a boxed value.
    """
    is_limit = _LIMIT_BEFORE.search(before) and not _REQUIREMENT.search(before)
    return bool(
        is_denied(before, after)
        or _BOUND_BEFORE.search(before)
        or (is_limit and (not is_set_apart or "answer" in before))
        or _BOUND_AFTER.match(after)
        or _TENTATIVE_BEFORE.search(before)
        or _TENTATIVE_AFTER.match(after)
    )


def is_offered(before: str, after: str) -> bool:
    """Put forward beside another answer: "or maybe 8", "8 is also possible"."""
    return bool(_OFFERED_BEFORE.search(before) or _OFFERED_AFTER.match(after))


def is_about_the_answer(words: str) -> bool:
    """Whether the words round a value name nothing else that it could be the value of: "Edit: it's probably 25"."""
    return _EMPTY_WORDS.issuperset(re.findall(r"[^\W\d]+", words))


def changes_mind(text: str) -> bool:
    return any(sign.search(text) for sign in (CORRECTION, REJECTION, DOUBT))


def admits_ignorance(text: str) -> bool:
    return len(text) > 5 and _IGNORANCE.search(text) is not None
