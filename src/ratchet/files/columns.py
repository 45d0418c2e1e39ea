"""A user's row as a prompt or a sample."""

import hashlib
import json
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError

from ratchet.errors import InputError
from ratchet.files import run_rows
from ratchet.files.attachments import attach
from ratchet.files.cells import Line, brief, cell, has, number
from ratchet.files.choices import choice_columns
from ratchet.files.images import image_columns, images_column, place_images, unread_media
from ratchet.files.instruction import instructed, shows
from ratchet.files.layouts import find_prompt, find_response, no_column, unread, with_an_example, with_choices
from ratchet.files.messages import Conversation, after_reasoning, as_messages, as_turns, is_turn, tool_definitions
from ratchet.files.references import find_reference
from ratchet.recipe.sources import Columns, Source
from ratchet.records import IMAGE_MARK, AnyPrompt, Call, FinishReason, Message, Prompt, Row, Sample

NAMED_ROLES = ("images", "system", "history", "tools")
"""Their columns may be missing from some rows, but one that is named must be in some."""
Recognised = defaultdict[str, set[str]]
"""For each role, the columns that have filled it. Under `unread`, those that might have been in the prompt; under
`media`, those that might hold images; under `marks`, the first row that marks an image and has none; under `rendered`,
the first whose text is under a template; under `roles`, the unknown ones, and under `last_roles` those that prompts
end with; under `references`, what is doubtful about those."""
_CALLS = TypeAdapter(list[Call])
_ROLES = ("system", "user", "assistant", "tool", "ipython")
_ROWS_SEARCHED = 100
_IN_THE_PROMPT = "are shown to the model, because the instruction names their column."
_STRETCH = re.compile(r".{1,65536}\S*", re.DOTALL)
_dump = json.JSONEncoder(sort_keys=True, default=str).encode
_RENDERED = re.compile(r"\s*(Human: (?s:.*)\nAssistant:\s*\Z|<\|\w+\|>|(<s> ?)?\[INST\]|(<bos>)?<start_of_turn>)")


def to_prompt(line: Line, source: Source, index: int, recognised: Recognised | None = None) -> Prompt:
    """The prompt in a source's row."""
    return Prompt(**_prompt_fields(line, source, index, recognised))


def _prompt_fields(line: Line, source: Source, index: int, recognised: Recognised | None = None) -> dict[str, Any]:
    named = source.columns
    if index == 0:
        _require_named_columns(line, named)
    given = line.row
    line = run_rows.readable(line, named) if named.rules > 1 else line
    line = line._replace(row=attach(line, image_columns(line, named)))
    own = {name: given[name] for name in ("prompt", "final_answer") if name in given and run_rows.is_from_run(given)}
    asked, reference = with_an_example(line, named, find_prompt(line, named)), find_reference(line, named)
    shows_choices = reference.choices and shows(source, *reference.choices.columns)
    if shows_choices:
        asked = instructed(line, source, asked, reference.choices)
    if reference.choices and (lettered := with_choices(line, named, asked, reference.choices)):
        asked, labels = lettered, list(reference.choices.shown)
        answer = reference.text if reference.place is None else labels[reference.place]
    else:
        answer = reference.given(asked.conversation.messages[-1]["content"])
    asked = asked if shows_choices else instructed(line, source, asked)
    images, with_images = place_images(line, named, asked.conversation)
    with_tools = named.tools or ("tools" if cell(line, "tools") else "functions")
    tools = tool_definitions(given, line) if (given := cell(line, with_tools)) and named.wants("tools") else None
    messages = asked.conversation.messages
    if recognised is not None:
        recognised["prompt"].add(" + ".join(asked.columns))
        recognised["answer"].update([reference.column] if reference.column and answer is not None else ())
        recognised["references"].update([reference.doubt] if reference.doubt else ())
        recognised["references"].update([_IN_THE_PROMPT] if shows(source, reference.column) else ())
        recognised["images"].update(with_images)
        if not (images or recognised["marks"]) and named.images is None:
            recognised["marks"].update(line.place for turn in messages if IMAGE_MARK.search(turn["content"]))
        recognised["tools"].update([with_tools] if tools else ())
        recognised["present"].update(role for role in NAMED_ROLES if (name := getattr(named, role)) and has(line, name))
        recognised["unread"].update(() if named.prompt else unread(line, named, asked))
        if not (images or recognised["images"]) and named.images is None and index < _ROWS_SEARCHED:
            recognised["media"].update(unread_media(line.row))
        if messages[-1]["role"] not in _ROLES:
            recognised["last_roles"].add(messages[-1]["role"])
        recognised["roles"].update(turn["role"] for turn in messages if turn["role"] not in _ROLES)
        if asked.is_text and not recognised["rendered"] and _RENDERED.match(messages[0]["content"]):
            recognised["rendered"].add(line.place)
    return {
        "prompt_id": f"{source.name}:{index}",
        "source": source.name,
        "prompt": messages[0]["content"] if asked.is_text else messages,
        "images": images,
        "tools": tools,
        "answer": answer,
        "row": line.row | own if own else line.row,
        "row_digest": hashlib.blake2b(_dump(line.row).encode(), digest_size=16).hexdigest()
        if source._whole_rows
        else None,
    }


def _require_named_columns(line: Line, named: Columns) -> None:
    # A row with no reference has no `answers.text.0`, but an empty list in `answers.text`.
    if named.answer and not has(line, named.answer) and cell(line, named.answer.rpartition(".")[0]) != []:
        raise no_column(line, "answer", f"column '{named.answer}'")
    for name in choice_columns(line, named) if named.choices else ():
        if not has(line, name):
            raise no_column(line, "choices", f"column '{name}'")


def doubts(source: Source, recognised: Recognised, format: str = "plain") -> list[str]:
    """Warnings of what the rows held, and their prompts may lack, or get twice under this `data.format`."""
    found = [
        f"{place} marks an image, but has none. If a column holds it, name that in the source's columns.images."
        for place in recognised["marks"]
    ]
    if (names := sorted(recognised["media"])) and not (recognised["images"] or found):
        found.append(
            f"The prompts of '{source.name}' are text alone, without the files in {' and '.join(names)}. Name a column "
            "of images in the source's columns.images, or set that to false."
        )
    if roles := sorted(recognised["last_roles"]):
        found.append(
            f"Prompts of '{source.name}' end with a turn of {brief(roles)}. If that is the response, give it the role "
            "'assistant'."
        )
    if roles := sorted(recognised["roles"] - recognised["last_roles"]):
        found.append(
            f"Rows of '{source.name}' have turns of {brief(roles)}, which never get loss. If those are the model's, "
            "give them the role 'assistant'."
        )
    found += [
        f"The prompt in {place} is already under a template, and a chat template would wrap it again. Set data.format "
        "to plain to use it as it is, or to chat to wrap it."
        for place in recognised["rendered"]
        if format == "auto"
    ]
    if names := sorted(recognised["unread"]):
        found.append(
            f"The prompts of '{source.name}' come from {' or '.join(sorted(recognised['prompt']))}, without "
            f"{' and '.join(names)}. To join several columns, list them in the source's columns.prompt."
        )
    return found + [f"The references of '{source.name}' {doubt}" for doubt in sorted(recognised["references"])]


def to_labelled_prompt(line: Line, source: Source, index: int, recognised: Recognised | None = None) -> Prompt:
    """Like `to_prompt`, but the row keeps a `prompt_id` and `source` of its own, as an earlier stage wrote them."""
    return Prompt(**_prompt_fields(line, source, index, recognised) | _labels(line))


def _labels(line: Line) -> Row:
    return {name: str(value) for name in ("prompt_id", "source") if (value := cell(line, name)) is not None}


def to_sample(line: Line, source: Source, index: int) -> Sample:
    """The answer in a row that an earlier stage, or the user, wrote, without reasoning that is kept apart."""
    return Sample(**sample_fields(line, source, index, with_reasoning=False))


def sample_fields(line: Line, source: Source, index: int, with_reasoning: bool = True) -> dict[str, Any]:
    prompt = _prompt_fields(line, source, index) | _labels(line) | {"draw": index}
    return prompt | answer_fields(line, source, with_reasoning=with_reasoning) | _from_its_environment(line)


def _from_its_environment(line: Line) -> Row:
    if not has(line, "finish_reason"):
        return {}
    fields: Row = {"fault": str(cell(line, "fault") or "broken")} if finish_reason(line, None) == "broken" else {}
    if cell(line, "environment_reward") is not None:
        fields["environment_reward"] = number(line, "environment_reward", "")
    return fields


def answer_fields(line: Line, source: Source, side: str | None = None, with_reasoning: bool = True) -> dict[str, Any]:
    """What a sample takes from a row's response, or from the `chosen` or `rejected` side of its pair."""
    prefix, transcript = f"{side}_" if side else "", own_transcript(line, side)
    if transcript and cell(line, side or "completion") == cell(line, f"{prefix}transcript"):  # an exported episode
        response = transcript[-1]["content"]
    else:
        response = find_response(line, source.columns, side, with_reasoning)
    if with_reasoning and not (side or has(line, "finish_reason")):  # once sampled, the column is another response's
        response = after_reasoning([cell(line, "reasoning_content")], response, line)
    ids = {"prompt_token_ids": cell(line, "prompt_token_ids"), "token_ids": cell(line, f"{prefix}token_ids")}
    if not all(isinstance(value, list) and value and all(type(id) is int for id in value) for value in ids.values()):
        ids = {}
    episode = {"calls": _calls(line, prefix)} if ids and cell(line, f"{prefix}calls") else {}
    if transcript:
        is_whole = episode or sum(each["role"] == "assistant" for each in transcript) == 1
        return {"response": response, "finish_reason": finish_reason(line, side), "transcript": transcript} | (
            ids | episode if is_whole else {}
        )
    return {"response": response, "finish_reason": finish_reason(line, side), **ids, **episode}


def finish_reason(line: Line, side: str | None) -> FinishReason:
    given = cell(line, f"{side}_finish_reason" if side else "finish_reason")
    return next((each for each in get_args(FinishReason) if each == str(given).strip().lower()), "stop")


def own_transcript(line: Line, side: str | None = None) -> list[Message] | None:
    """The messages of an episode that Ratchet wrote. In other files a column of this name may hold anything."""
    prefix = f"{side}_" if side else ""
    given = as_turns(cell(line, f"{prefix}transcript"), line) if has(line, f"{prefix}finish_reason") else None
    return as_messages(given, Conversation(), line) if given and all(map(is_turn, given)) else None


def _calls(line: Line, prefix: str) -> list[Call]:
    given, own = cell(line, f"{prefix}calls"), len(cell(line, f"{prefix}token_ids"))
    with suppress(ValidationError):
        calls = _CALLS.validate_python(given)
        starts = [0, *(call.start for call in calls), own]
        if starts == sorted(starts) and all(call.kept >= 0 and (call.kept or call.added) for call in calls):
            return calls
    raise InputError(f"{line.place}: '{prefix}calls' should be as Ratchet wrote it, not {brief(given)}.")


def asked_columns(prompt: Prompt) -> Row:
    """`prompt` for an output, with `images` and `tools` where the row's own columns would not give them again."""
    has_own_tools = tool_definitions(cell(line := Line("", prompt.row), "tools"), line) if prompt.tools else None
    tools = {"tools": prompt.tools} if prompt.tools != has_own_tools else {}
    return {"prompt": prompt.prompt, **images_column(prompt), **tools}


def identity(prompt: Prompt, loosely: bool = False) -> bytes:
    """Equal for prompts with the same messages, images and tools; `loosely`, whatever their spacing and system."""
    turns = (
        _words(turn) if loosely else _dump(turn) for turn in prompt.messages if not loosely or turn["role"] != "system"
    )
    whole = f"[[{', '.join(turns)}], {_dump([image.sha256 for image in prompt.images])}, {_dump(prompt.tools)}]"
    return hashlib.blake2b((whole + (prompt.row_digest or "")).encode(), digest_size=16).digest()


def _words(turn: Message) -> str:
    """A JSON list of its words and tool calls. Split all at once, a huge text would take thirty times its size."""
    lists = chain(map(str.split, _STRETCH.findall(turn["content"])), [list(turn.get("tool_calls", ()))])
    return f"[{', '.join(_dump(each)[1:-1] for each in lists if each)}]"


def with_system(prompt: AnyPrompt, system: str | None) -> AnyPrompt:
    if system is None or prompt.messages[0]["role"] == "system":
        return prompt
    return replace(prompt, prompt=[{"role": "system", "content": system}, *prompt.messages])
