"""Reads the score out of what a judge wrote."""

import re
from collections.abc import Collection

from ratchet.engines.chat.replies import Reply
from ratchet.recipe.rewards import JudgeReward
from ratchet.score.reasoning import without_reasoning
from ratchet.score.reward import Score

_NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)"
_SCORE = re.compile(rf"[\s*`$]*({_NUMBER})(?:\s*(?:/|out of)\s*({_NUMBER}))?[\s*`$]*")


def read_verdict(reply: Reply, settings: JudgeReward, shown: Collection[str]) -> Score:
    """The number in the last tag outside the judge's marked reasoning.

    A tag that also stands in a `shown` text may be a quotation, and is passed over.
    """
    (low, high), tag = settings.scale, settings.tag
    if reply.failure:
        return Score(None, reply.failure)
    if reply.cut_off:  # any score so far may be a draft
        return Score(None, f"verdict_cut_off: the judge needs more than its max_new_tokens, {settings.max_new_tokens}")
    written = _tags(without_reasoning(reply.text, quoted=shown), tag, high)
    if not written:
        return Score(None, f"no_verdict: the judge wrote {f'no <{tag}> tag' if reply.text.strip() else 'nothing'}")
    planted = {content for text in shown for content in _tags(text, tag, high)}
    own = [content for content in written if content not in planted]
    if not own:
        return Score(None, f"quoted_verdict: the judge's only <{tag}> tag also stands in the text that it judged")
    if isinstance(own[-1], str):
        return Score(None, f"no_verdict: the judge's last <{tag}> tag holds {own[-1]!r:.60}, which is not a number")
    if not low <= own[-1] <= high:
        return Score(None, f"out_of_scale: the judge gave {own[-1]:g} on a scale from {low:g} to {high:g}")
    return Score(own[-1])


def _tags(text: str, tag: str, high: float) -> list[float | str]:
    """What each tag holds: a number, alone or as `7/10` of the scale's top, or else its text."""
    name = re.escape(tag)
    contents: list[float | str] = []
    for content in re.findall(rf"<\s*{name}\s*>([^<]*)<\s*/\s*{name}\s*>", text, re.IGNORECASE):
        match = _SCORE.fullmatch(content)
        contents.append(float(match[1]) if match and float(match[2] or high) == high else content.strip())
    return contents
