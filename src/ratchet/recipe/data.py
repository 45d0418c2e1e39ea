"""The settings of the training prompts."""

from typing import Annotated, Literal, Self

from pydantic import PositiveInt, model_validator

from ratchet.recipe.base import NEEDED_BY_LOOP, Arguments, Section
from ratchet.recipe.instruction import Instruction
from ratchet.recipe.sources import Source, give_names


class Data(Section):
    """Where prompts come from, and how they are shown to the model."""

    sources: Annotated[list[Source], NEEDED_BY_LOOP] = []
    """The training prompts."""
    prompts_per_iteration: PositiveInt = 256
    """Each iteration takes the next prompts. A source that runs out is reshuffled and starts again."""
    rows_per_iteration: PositiveInt | None = None
    """Under `generate.by: data`, the rows from one iteration's start to the next. Defaults to a quarter of a pass in
    whole batches, and at most 16,384."""
    deduplicate: bool = False
    """Keep only the first of the prompts that differ in no more than spacing, within and across sources. Under
    `generate.by: data` their responses must be the same too."""
    system: str | None = None
    """A system message, for every prompt that has none of its own."""
    instruction: Instruction | None = None
    """The text around each prompt's last user turn, under the chat template. `{prompt}` stands for that turn, and
    `{name}` for the row's column of that name."""
    format: Literal["auto", "chat", "plain"] = "auto"
    """`chat` applies the model's chat template; `plain` gives a base model the bare text. `auto` is `chat` if the
    model has a chat template and `template` is not set, and otherwise `plain`."""
    template: str | None = None
    """The text around each prompt, which `{prompt}` stands for. It is for the plain format, so it turns the model's
    chat template off."""
    chat_template: str | None = None
    """A Jinja chat template to use in place of the model's. Saved models carry it."""
    chat_template_args: Arguments = {}
    """Variables for the chat template, such as `enable_thinking: false`."""

    @model_validator(mode="after")
    def _name_sources(self) -> Self:
        give_names(self.sources)
        return self

    @model_validator(mode="after")
    def _templates_fit_the_format(self) -> Self:
        for_chat = (
            "chat_template" if self.chat_template is not None else self.chat_template_args and "chat_template_args"
        )
        if self.template is not None and "{prompt}" not in self.template:
            raise ValueError("the template needs {prompt}, where each prompt goes")
        if self.template is not None and (for_chat or self.format == "chat"):
            raise ValueError(f"a template is for the plain format. Remove it, or remove {for_chat or 'format: chat'}")
        if self.format == "plain" and for_chat:
            raise ValueError(f"the plain format uses no {for_chat}. Remove one of the two")
        if self.chat_template is not None and not ("{{" in self.chat_template or "{%" in self.chat_template):
            raise ValueError("chat_template should be the Jinja text itself, not a name or a path")
        return self
