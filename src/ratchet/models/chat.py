"""Between text and a model's token ids."""

import json
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from ratchet.errors import InputError, first_line
from ratchet.models import replies
from ratchet.models.control_tokens import END_MARK, ControlTokens
from ratchet.models.images import ImageProcessor, Processed
from ratchet.models.load import context_length, generating_class, load_config, load_tokenizer, sees_images
from ratchet.models.locate import ModelFolder
from ratchet.models.long_text import shortened
from ratchet.models.parts import Unrenderable, in_parts
from ratchet.models.template import REFUSALS, ChatTemplate
from ratchet.models.tool_calls import ToolSyntax
from ratchet.models.vocabulary import Vocabulary
from ratchet.recipe import Recipe
from ratchet.records import Image, Prompt, Row

_GENERATION_CONFIG = "generation_config.json"


@dataclass(frozen=True)
class Rendered:
    """A prompt under its template."""

    text: str
    """With one placeholder for each image."""
    images: list[Image]
    """In the order of the placeholders."""


class ChatFormat:
    def __init__(self, model: ModelFolder, recipe: Recipe) -> None:
        self.config = load_config(model, recipe.trust_remote_code)
        self.tokenizer = load_tokenizer(model, recipe.trust_remote_code)
        self.context = context_length(self.config)
        self.auto_class = generating_class(model, self.config)
        self.vocabulary = Vocabulary(model.name, self.tokenizer, self.config)
        self.model, self.recipe = model, recipe
        self.suffix = recipe.generate.prompt_suffix
        self.images: ImageProcessor | None = None
        """None for a model that takes only text."""
        if sees_images(model, self.config):
            self.images = ImageProcessor(model, self.config, self.tokenizer, recipe.image_processor)
        processors = self.images.chat_template if self.images else None
        self.tokenizer.chat_template = recipe.data.chat_template or processors or self.tokenizer.chat_template
        self.template = ChatTemplate(self.tokenizer, recipe._clock, recipe.data.chat_template_args)
        is_plain = recipe.data.format == "plain" or recipe.data.template is not None
        self.uses_template = not is_plain and bool(self.tokenizer.chat_template)
        if recipe.data.format == "chat" and not self.uses_template:
            raise InputError(f"{model.name} has no chat template. Set data.format to plain.")
        defaults = model.path / _GENERATION_CONFIG
        try:
            self._generation_config = dict(json.loads(defaults.read_bytes())) if defaults.exists() else {}
        except (ValueError, TypeError) as error:
            raise InputError(f"{defaults} is not a JSON object: {error}. Fix or remove it.") from None
        self._turn_end = self._end_of_turn()
        declared = [
            self.tokenizer.eos_token_id,
            self._generation_config.get("eos_token_id"),
            getattr(self.config.get_text_config(), "eos_token_id", None),
        ]
        flat = [id for ids in declared for id in (ids if isinstance(ids, list) else [ids]) if id is not None]
        ends = [self._turn_end, *flat] if self.uses_template and self._turn_end is not None else flat
        self.end_ids: list[int] = [id for id in dict.fromkeys(ends) if id < self.vocabulary.size]
        """Every token that finishes an answer, the usual one first."""
        self.declared_ends = [id for id in self.end_ids if id in flat]
        """Those that the model's files name, and not only its template."""
        self.offered_tools: Callable[[], list[Row]] = list
        """The definitions of the recipe's tools. If there are any, they replace a prompt's own."""
        self.control_tokens = ControlTokens(self.tokenizer, self.template)
        end_texts = [self.decode([id]) for id in self.end_ids]
        self.tool_syntax = ToolSyntax(self.tokenizer, self.template, bool(self.images), end_texts)
        if self.uses_template and (recipe.generate.plays_episodes or recipe._has_tools):
            self.tool_syntax.complete_tokenizer()
        self._require_embeddings(ends)

    def require_readable_calls(self) -> None:
        if not self.tokenizer.response_template:
            raise InputError(
                f"The chat template of {self.model.name} writes tool calls in a way that Ratchet cannot read. Save "
                "its tokenizer with a response_template, or set data.chat_template to a template without tools."
            )

    def tools_for(self, prompt: Prompt) -> list[Row] | None:
        return self.offered_tools() or prompt.tools

    def render(self, prompt: Prompt) -> Rendered:
        if prompt.images and not self.images:
            raise InputError(
                f"{prompt.prompt_id} has images, and {self.model.name} takes only text. Choose a vision-language "
                "model, or set the source's columns.images to false to leave them out."
            )
        messages, images = in_parts(prompt) if self.images else (prompt.messages, [])
        if self.uses_template:
            try:
                text = self.template(messages, add_generation_prompt=True, tools=self.tools_for(prompt))
            except REFUSALS as error:
                raise Unrenderable(f"The chat template refuses {prompt.prompt_id}: {first_line(error)}.") from None
            return Rendered(text + self.suffix, images)
        if prompt.tools or [message["role"] for message in messages] not in (["user"], ["system", "user"]):
            raise Unrenderable(f"{prompt.prompt_id} has several turns or tools, which need a chat template.")
        *system, question = (self._as_text(message["content"]) for message in messages)
        question = (self.recipe.data.template or "{prompt}").replace("{prompt}", question)
        return Rendered("\n\n".join([*system, question]) + self.suffix, images)

    def prompt_ids(self, prompt: Prompt) -> list[int]:
        return self.ids_of(self.render(prompt))

    def ids_of(self, rendered: Rendered) -> list[int]:
        """With as many tokens for each image as the model will see."""
        ids = self.text_ids(rendered)
        # An image's features take the place of its placeholder's embedding.
        embedded = set(ids) - {getattr(self.config, "image_token_id", None)} if rendered.images else ids
        self.vocabulary.require_embeddings(embedded, "A prompt")
        return self.process(rendered).token_ids if rendered.images and len(ids) <= self.context else ids

    def text_ids(self, rendered: Rendered) -> list[int]:
        """With one placeholder for each image."""
        return self.encode(rendered.text) if self.uses_template else self._with_start_token(rendered.text)

    def process(self, rendered: Rendered) -> Processed:
        assert self.images
        lacks_start = len(self.text_ids(rendered)) > len(self.encode(rendered.text))
        return self.images.process((self.tokenizer.bos_token if lacks_start else "") + rendered.text, rendered.images)

    def answer_ids(self, response: str, finished: bool, prompt_ids: Sequence[int] = ()) -> list[int]:
        """For a text that goes on from its prompt as it is.

        After a prompt that came already under the template, it ends as a turn does.
        """
        ids = self.encode(replies.continuing(self.decode(prompt_ids[-replies.LONGEST_TAG :]), response))
        ends = [self._turn_end] if self._turn_end in prompt_ids else self.end_ids[:1]
        already_ended = bool(ids) and ids[-1] in (*ends, *self.end_ids)
        return ids + ends if finished and not already_ended else ids

    def response(
        self, prompt_ids: Sequence[int], ids: Sequence[int], stop: Sequence[str] = (), skip_special: bool = False
    ) -> str:
        """The generated text, up to its end token or first stop text."""
        if ids and ids[-1] in self.end_ids:
            ids = ids[:-1]
        text = self.continuation(prompt_ids, ids)
        text = text[: min((text.index(each) for each in stop if each in text), default=None)]
        for token in map(self.tokenizer.added_tokens_decoder.get, set(ids) if skip_special else ()):
            text = text.replace(token.content, "") if token and token.special else text
        return text

    def continuation(self, before: Sequence[int], ids: Sequence[int]) -> str:
        """The text that `ids` add. Decoded alone, SentencePiece tokens would lose their leading space."""
        lead = self.decode(before[-4:])
        whole = self.decode([*before[-4:], *ids])
        return whole[len(lead) :] if whole.startswith(lead) else self.decode(ids)

    def probe(self) -> list[int]:
        """A fixed text, to ask a server something with."""
        ids = self.encode("Seven herons waited by the weir at 6:45, and so the answer is 128 + 19 = 147.")
        return [id for id in ids if id < self.vocabulary.size][:32]

    def save(self, folder: Path) -> None:
        """Write the tokenizer, any processor, and a generation config under which others stop where Ratchet does."""
        for path in self.model.path.glob("*processor_config.json"):
            shutil.copyfile(path, folder / path.name)
        self.tokenizer.save_pretrained(folder)
        ends = {"eos_token_id": self.end_ids if len(self.end_ids) > 1 else self.end_ids[0]} if self.end_ids else {}
        (folder / _GENERATION_CONFIG).write_text(json.dumps(self._generation_config | ends, indent=2))

    def encode(self, text: str) -> list[int]:
        """Of a text that is far over the context, only the ids within the context are right, and enough follow."""
        text = shortened(text, self.tokenizer, self.context)
        if END_MARK in text:
            return self.control_tokens.encode(text)
        return self.tokenizer.encode(text, add_special_tokens=False)

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def _require_embeddings(self, ends: list[int]) -> None:
        """Refuses a model for which no prompt or answer would work. Other tokens matter only where they are used."""
        self.vocabulary.require_embeddings([] if self.end_ids else ends, "The end of an answer")
        try:
            ids = self.text_ids(self.render(Prompt(prompt_id="", source="", prompt="a")))
        except Unrenderable:
            return
        self.vocabulary.require_embeddings(ids, "Every prompt")

    def _as_text(self, content: str | list[dict[str, str]]) -> str:
        if isinstance(content, str):
            return content
        assert self.images
        return "".join(part.get("text", self.images.placeholder) for part in content)

    def _with_start_token(self, text: str) -> list[int]:
        """As the tokenizer would start a text, but never twice, and without an end token that it might add."""
        ids, start = self.encode(text), self.tokenizer.bos_token_id
        adds_start = self.tokenizer.encode("a")[:1] == [start]
        return [start, *ids] if adds_start and ids[:1] != [start] else ids

    def _end_of_turn(self) -> Any:
        """The special token that the template puts after an answer. Some models' configs leave it out."""
        if not self.tokenizer.chat_template:
            return None
        mark = "<the answer>"
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": mark}]
        conversation = Prompt(prompt_id="", source="", prompt=turns)
        try:
            after = self.template(in_parts(conversation)[0] if self.images else turns).partition(mark)[2]
        except jinja2.TemplateSyntaxError as error:
            if self.uses_template:
                raise InputError(f"The chat template is not Jinja: line {error.lineno}: {error.message}") from None
            return None
        except REFUSALS:
            return None
        first = next(iter(self.encode(after.strip())), None)
        return first if first in self.tokenizer.added_tokens_decoder else None
