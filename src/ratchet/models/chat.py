"""Between text and a model's token ids. The chat template is applied here and nowhere else."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from ratchet.errors import InputError
from ratchet.models.load import context_length, load_config, load_tokenizer
from ratchet.models.locate import ModelFolder
from ratchet.recipe import Recipe
from ratchet.records import Prompt

_GENERATION_CONFIG = "generation_config.json"


class Unrenderable(InputError):
    """A conversation that the model's format cannot express."""


class ChatFormat:
    def __init__(self, model: ModelFolder, recipe: Recipe) -> None:
        self.config = load_config(model, recipe.trust_remote_code)
        self.tokenizer = load_tokenizer(model, recipe.trust_remote_code)
        self.context = context_length(self.config)
        self.uses_template = recipe.data.format != "plain" and bool(self.tokenizer.chat_template)
        if recipe.data.format == "chat" and not self.uses_template:
            raise InputError(f"{model.name} has no chat template. Set data.format to plain.")
        defaults = model.path / _GENERATION_CONFIG
        try:
            self._generation_config = dict(json.loads(defaults.read_bytes())) if defaults.exists() else {}
        except (ValueError, TypeError) as error:
            raise InputError(f"{defaults} is not a JSON object: {error}. Mend or remove it.") from None
        declared = [
            self._end_of_turn(),
            self.tokenizer.eos_token_id,
            self._generation_config.get("eos_token_id"),
            getattr(self.config.get_text_config(), "eos_token_id", None),
        ]
        flat = [id for ids in declared for id in (ids if isinstance(ids, list) else [ids]) if id is not None]
        self.end_ids: list[int] = list(dict.fromkeys(flat))
        """Every token that finishes an answer, the usual one first."""

    def prompt_ids(self, prompt: Prompt) -> list[int]:
        if self.uses_template:
            try:
                text = self.tokenizer.apply_chat_template(prompt.messages, add_generation_prompt=True, tokenize=False)
            except jinja2.TemplateError as error:
                raise Unrenderable(f"The model's chat template refuses {prompt.prompt_id}: {error}.") from None
            return self.encode(text)
        if [message["role"] for message in prompt.messages] not in (["user"], ["system", "user"]):
            raise Unrenderable(f"{prompt.prompt_id} has several turns, which need a model with a chat template.")
        return self._with_start_token("\n\n".join(message["content"] for message in prompt.messages))

    def answer_ids(self, response: str, finished: bool) -> list[int]:
        """For an answer that came as text. It bypasses the template, which might strip its reasoning."""
        ids = self.encode(response)
        already_ended = bool(ids) and ids[-1] in self.end_ids
        return ids + self.end_ids[:1] if finished and not already_ended else ids

    def response(self, prompt_ids: Sequence[int], ids: Sequence[int], stop: Sequence[str] = ()) -> str:
        """The generated text, up to its end token or first stop text."""
        if ids and ids[-1] in self.end_ids:
            ids = ids[:-1]
        text = self.continuation(prompt_ids, ids)
        return text[: min((text.index(each) for each in stop if each in text), default=None)]

    def continuation(self, before: Sequence[int], ids: Sequence[int]) -> str:
        """The text that `ids` add. Decoded alone, SentencePiece tokens would lose their leading space."""
        lead = self.decode(before[-4:])
        whole = self.decode([*before[-4:], *ids])
        return whole[len(lead) :] if whole.startswith(lead) else self.decode(ids)

    def probe(self) -> list[int]:
        """A fixed text, whose log-probs tell one set of weights from another."""
        return self.encode("Seven herons waited by the weir at 6:45, and so the answer is 128 + 19 = 147.")[:32]

    def save(self, folder: Path) -> None:
        """Write the tokenizer, and a generation config under which other tools stop where Ratchet does."""
        self.tokenizer.save_pretrained(folder)
        ends = {"eos_token_id": self.end_ids if len(self.end_ids) > 1 else self.end_ids[0]} if self.end_ids else {}
        (folder / _GENERATION_CONFIG).write_text(json.dumps(self._generation_config | ends, indent=2))

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def _with_start_token(self, text: str) -> list[int]:
        """As the tokenizer would start a text, but never twice, and without an end token that it might add."""
        ids, start = self.encode(text), self.tokenizer.bos_token_id
        adds_start = self.tokenizer.encode("a")[:1] == [start]
        return [start, *ids] if adds_start and ids[:1] != [start] else ids

    def _end_of_turn(self) -> Any:
        """The special token that the template puts after an answer. Some models' configs leave it out."""
        if not self.uses_template:
            return None
        mark = "<the answer>"
        conversation = [{"role": "user", "content": "?"}, {"role": "assistant", "content": mark}]
        try:
            after = self.tokenizer.apply_chat_template(conversation, tokenize=False).partition(mark)[2]
        except jinja2.TemplateError:
            return None
        first = next(iter(self.encode(after.strip())), None)
        return first if first in self.tokenizer.added_tokens_decoder else None
