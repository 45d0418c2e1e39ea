"""How the common families write a tool call, as response templates for transformers' `parse_response`.

None is tied to a model's name. `models/tool_calls.py` takes the first that reads back what a chat template writes.
"""

import re
from collections.abc import Iterator, Sequence

from ratchet.records import THINK, THINK_END, Row

_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_LISTED = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}
_THOUGHT = {"open": THINK, "close": THINK_END}


def candidates(anchors: Sequence[str], ends: Sequence[str]) -> Iterator[Row]:
    """`anchors` are the texts after which a reply begins, and `ends` the tokens that finish it."""
    end = "|".join([*map(re.escape, ends), r"\Z"])
    for family in _families(end):
        fields: Row = {
            "reasoning_content": _THOUGHT,
            "content": {"close_pattern": end, "repeats": True, "join": ""},
        }
        fields |= family
        opener = fields["reasoning_content"]["open"]  # a prompt that ends in it has begun the reasoning
        starts = [start for each in anchors if (start := each.partition(opener)[0])]
        yield {"defaults": {"role": "assistant"}, "start_anchor": starts, "fields": fields}


def _families(end: str) -> Iterator[Row]:
    def calls(opening: str, closing: str, transform: Row = _NAMED, content: str = "json", **arguments: object) -> Row:
        field = {"open_pattern": opening, "close_pattern": closing, "content": content, "content_args": arguments}
        count = {"transform_each": True} if transform is _LISTED else {"repeats": True}
        return {"tool_calls": field | {"transform": transform} | count}

    # The plain format, Hermes, Qwen2.5 and Qwen3
    yield calls("<tool_call>", "</tool_call>", {"type": "function", "function": "{content}"})
    # Qwen3-Coder, Qwen3.5 and Nemotron
    pair = r"<parameter=(?P<key>[^>]*)>\n?(?P<value>.*?)\n?</parameter>"
    opening = r"<tool_call>\s*(?:<function=)?(?P<name>[^<>\s]*)>?"
    yield calls(opening, "</tool_call>", content="xml-inline", tag_pattern=pair)
    # GLM
    pair = r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"
    yield calls(r"<tool_call>(?P<name>[^<\s]*)", "</tool_call>", content="xml-inline", tag_pattern=pair)
    # Llama 3, whose call is the whole reply
    renamed = {"type": "function", "function": {"name": "{content.name}", "arguments": "{content.parameters}"}}
    yield calls(r'\A\s*(?:<\|python_tag\|>)?(?=\{\s*"(?:name|type)")', end, renamed)
    # Mistral, since its tokenizer's version 11 and before it
    yield calls(r"\[TOOL_CALLS\](?P<name>[^\[]*)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?", rf"(?=\[TOOL_CALLS\])|{end}")
    yield calls(r"\[TOOL_CALLS\]", end, _LISTED)
    # LFM2
    yield calls(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", _LISTED, "python-call-list")
    # Gemma 4
    quoted = calls(
        r"<\|tool_call>(?:call:)?(?P<name>[^{<]*)", r"<tool_call\|>", unquoted_keys=True, string_delims=[['<|"|>'] * 2]
    )
    yield quoted | {"reasoning_content": {"open": "<|channel>thought", "close": "<channel|>"}}
    # gpt-oss
    yield calls(r"to=functions\.(?P<name>[^<\s]*).*?<\|message\|>", end) | {
        "reasoning_content": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
        "content": {"open": "<|channel|>final<|message|>", "close_pattern": end},
    }
