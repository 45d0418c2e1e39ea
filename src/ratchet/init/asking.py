"""How the model is asked, so that the reward can read its responses, and how long they may be."""

import json
import math
from collections.abc import Callable, Sequence

from ratchet.files.cells import Line, cell, has
from ratchet.files.structures import alternatives
from ratchet.init.draft import Draft
from ratchet.init.task import Task
from ratchet.models.locate import ModelFolder
from ratchet.recipe.instruction import PROMPT, escaped
from ratchet.score.json import as_reference

_PASSAGES = ("context", "passage", "article", "story", "paragraph", "table", "body", "input")
_SHORT_PROBLEM, _MOST_KEYS = 160, 30
_THINKING = 4096


def template_of(model: ModelFolder) -> str:
    """Its chat template's text, or nothing."""
    files = [path for path in model.files if path.name.startswith("chat_template.")]
    if files:
        return files[0].read_text(encoding="utf-8", errors="replace")
    config = model.path / "tokenizer_config.json"
    own = str(json.loads(config.read_bytes()).get("chat_template") or "") if config.is_file() else ""
    return own or (template_of(model.base) if model.base else "")


def choose_format(draft: Draft, task: Task, template: str) -> None:
    if not template and not draft.recipe.data.chat_template and draft.recipe.data.format == "auto":
        stop = {"generate.stop": ["\nQuestion:"]} if task.is_sampled else {}
        why = "The model has no chat template, so its prompts are plain text."
        draft.choose({"data.template": "Question: {prompt}\nAnswer:"} | stop, why)
    elif "enable_thinking" in template and task.is_sampled:
        why = "The model answers without a thinking block, which would take thousands of tokens."
        draft.choose({"data.chat_template_args": {"enable_thinking": False}}, why)


def choose_instruction(draft: Draft, task: Task, on_gpu: bool) -> None:
    lines = [Line("", each.row) for each in task.prompts]
    unread = task.pool.recognised["unread"]
    passages = [name for name in _PASSAGES if name in unread and all(has(line, name) for line in lines)]
    request = _request(task, on_gpu)
    if _is_brief(task, on_gpu):
        draft.choose({"data.system": "Answer briefly."}, "The problems are short, and so are the responses asked for.")
    whys = [f"{' and '.join(map(repr, passages))} is taken to be what each question is about."] * bool(passages)
    whys += ["The last line asks for what the reward reads."] * bool(request)
    if whys:
        parts = [*(f"{{{name}}}" for name in passages), f"{{{PROMPT}}}", *([escaped(request)] if request else ())]
        draft.choose({"data.instruction": "\n\n".join(parts)}, " ".join(whys))


def choose_length(
    draft: Draft, task: Task, on_gpu: bool, template: str, count: Callable[[str], int], room: int
) -> None:
    """`count` gives a text's tokens, and `room` is what the longest prompt leaves of the context."""
    references = [
        alternatives(each.answer)[0] if task.kind == "match" else each.answer for each in task.prompts if each.answer
    ]
    if "<think>" in template and "enable_thinking" not in template:
        tokens, why = _THINKING, "The model thinks before it answers."
    elif task.kind in ("match", "json") and references:
        longest = count(_a_long_one(references))
        tokens, why = 2 * longest + 24, f"In tokens, 19 in 20 references are no longer than about {longest}."
    elif _is_brief(task, on_gpu) or (task.kind == "choice" and not on_gpu):
        tokens, why = 48, "Room for a sentence or two."
    else:
        tokens, why = (1024, "Room to work a problem through.") if on_gpu else (256, "Room for a few steps.")
        if worked := _worked_solutions(task):
            longest = count(_a_long_one(worked))
            tokens, why = max(tokens, longest * 3 // 2), f"19 in 20 solutions have about {longest} tokens or fewer."
    if (tokens := math.ceil(tokens / 16) * 16) > room:
        tokens, why = room, "The prompts leave no more of the model's context."
    draft.choose({"generate.max_new_tokens": tokens}, f"{why} A response that is cut off scores 0.")


def _request(task: Task, on_gpu: bool) -> str | None:
    if task.kind == "math" and not _is_brief(task, on_gpu):
        has_its_own = all("\\boxed" in str(each.messages) for each in task.prompts)
        return None if has_its_own else "Solve this step by step, and put the final answer in \\boxed{}."
    if task.kind == "choice":
        return (
            'Think it through, and end with "Answer:" and your choice.'
            if on_gpu
            else "Answer with the one right option."
        )
    if task.kind == "match":
        return f"Answer with one of: {', '.join(task.classes)}." if task.classes else "Answer in a few words."
    if task.kind == "json":
        return f"Reply with JSON alone{_keys(task)}."
    return "Reply with the Python code in one code block." if task.kind == "code" else None


def _keys(task: Task) -> str:
    values = [as_reference(each.answer or "") for each in task.prompts if each.answer]
    keys = dict.fromkeys(key for each in values if isinstance(each, dict) for key in each)
    are_shared = 0 < len(keys) <= _MOST_KEYS and all(
        isinstance(each, dict) and 2 * len(each) >= len(keys) for each in values
    )
    return (
        f": an object with the keys {', '.join(json.dumps(key, ensure_ascii=False) for key in keys)}"
        if are_shared
        else ""
    )


def _is_brief(task: Task, on_gpu: bool) -> bool:
    if task.kind != "math" or on_gpu or _worked_solutions(task):
        return False
    return len(_a_long_one([each.question for each in task.prompts])) <= _SHORT_PROBLEM


def _worked_solutions(task: Task) -> list[str]:
    cells = (cell(Line("", each.row), name) for each in task.prompts for name in ("answer", "solution"))
    return [each for each in cells if isinstance(each, str) and len(each.split()) > 10]


def _a_long_one(texts: Sequence[str]) -> str:
    return sorted(texts, key=lambda text: len(text.encode()))[(len(texts) * 19 - 1) // 20]
