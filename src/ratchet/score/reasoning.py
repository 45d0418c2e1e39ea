"""Separates what a model says from the reasoning that it marks as such."""

import re
from collections.abc import Collection

_NAME = r"think|thought|reason|scratch|analysis|reflect|monologue|思考"
_AFFIX = r"[\w:|\uff5c▁/-]{0,30}"
_MARK = re.compile(
    # Channels have no closing tag of their own: they last until the answer's begins.
    r"(?P<channel><\|channel\|>\s?(?:analysis|commentary)|<\|channel>|<\|content_thinking\|>|to=self<\|message\|>"
    r"|Here(?: i|')s my thought process:|\Aanalysis(?=[A-Z])|\AThinking\.\.\.(?=(?s:.*)done thinking)"
    r"|Here are my reasoning steps:|<unused94>|<start_working_out>|<\|inner_prefix\|>|<\|im_start\|>think)"
    r"|(?P<answer><\|channel\|>\s?final|<channel\|>|<\|content_text\|>|to=user<\|message\|>"
    r"|Here(?: i|')s my response:|assistantfinal|\.\.\.done thinking\.|\[BEGIN FINAL RESPONSE\]"
    r"|<unused95>|<end_working_out>|<\|inner_suffix\|>|<\|im_start\|>answer)"
    r"|(?P<fenced>```(?:think|thought|reason)\w*\n(?s:.*?)(?:```|\Z)|<details type=.reasoning(?s:.*?)(?:</details>|\Z)"
    r"|\A[#*\s]{0,9}Th(?:inking|oughts?)[:*\n](?s:.*?)\n[#* ]{0,9}(?:Final )?Response[:*\n]+)"
    # <think>, </seed:think>, <|END_THINKING|>, <|begin_of_thought|>, [THINK] and their like.
    rf"|<\|(?:open|close)\|>think<\|sep\|>|[<◁] ?{_AFFIX}?(?ai:{_NAME}){_AFFIX}(?: \w+=[^<>\n]{{1,60}})? ?[>▷]"
    r"|\[(?ai:(?:/|begin[ _]|start[ _]|end[ _])?(?:think|thinking|thought|reasoning))\]"
)
_HINTS = ("<", "[", "◁", "```", " my ", "analysis", "assistantfinal", "done thinking", "Response")
_CLOSES = re.compile(r"/|end|close|stop")
_CONTROL_TOKEN = re.compile(
    r"<\|start\|>\w*|<\|(?:open|close)\|>\w*|<\|[\w▁:]{1,40}\|>|</s>|<end_of_turn>|<turn\|>|\[END FINAL RESPONSE\]"
)


def without_reasoning(text: str, quoted: Collection[str] = ()) -> str:
    """What is said outside the marks, or nothing if the text ends inside them.

    An opening mark that stands in a `quoted` text counts only at the very start: elsewhere it may be a quotation.
    """
    if not any(hint in text for hint in _HINTS):
        return text
    said: list[str] = []
    inside, position = None, 0
    for mark in _MARK.finditer(text):
        name = "channel" if mark.lastgroup else re.findall(_NAME, mark[0].casefold())[0]
        if mark["fenced"]:
            if inside is None:
                said.append(text[position : mark.start()])
                position = mark.end()
        elif mark["answer"] or (not mark["channel"] and _CLOSES.search(mark[0].lower())):
            if inside not in (None, name):
                continue
            if inside is None:  # the prompt's template opened it
                said.clear()
            inside, position = None, mark.end()
        elif inside is None and not (mark.start() > 2 and any(mark[0] in each for each in quoted)):
            said.append(text[position : mark.start()])
            inside = name
    return "" if inside else _CONTROL_TOKEN.sub("\n", "\n".join([*said, text[position:]]))
