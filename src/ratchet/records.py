"""What flows between stages: a prompt becomes a draw, and a draw becomes a group of samples."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from ratchet.measures import Evaluation as Evaluation  # where earlier releases had it

Item = TypeVar("Item")
AnyPrompt = TypeVar("AnyPrompt", bound="Prompt")
Row = dict[str, Any]
Message = dict[str, Any]
FinishReason = Literal["stop", "length", "max_turns", "context", "broken"]
"""`length`: a reply was cut off. The last three end episodes: the turns or the context ran out, or there is a fault."""
Origin = Literal["sampled", "teacher", "fixed", "file"]
"""Where an answer comes from: the policy, the teacher, a run's `select.fixed`, or any other row of a user's file."""

LARGEST_REWARD = 1e100
"""Anything larger counts as not finite, since its square would not be."""

IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
"""All that Pillow may try. For some others, such as PostScript, it would run a program on the file."""

THINK, THINK_END = "<think>", "</think>"
"""Around the reasoning at the start of a response."""

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
"""Where files and chat templates keep a message's reasoning, apart from its content."""

IMAGE_MARK = re.compile(r"<image([1-9][0-9]{0,3})?>")
"""Where an image goes in the messages of a prompt that has images: `<image>` is the next, `<image2>` the second."""


@dataclass(frozen=True)
class Image:
    """An image file, which is read only by whoever needs its pixels."""

    sha256: str
    read: Callable[[], bytes] = field(compare=False, repr=False)
    """Can be pickled, to reach a worker."""


@dataclass(frozen=True, kw_only=True)
class Prompt:
    prompt_id: str
    source: str
    prompt: str | list[Message]
    """A message's `content` is always text."""
    images: list[Image] = field(default_factory=list)
    """Either each has an `IMAGE_MARK`, or there are no marks and they go before the first user turn's text."""
    tools: list[Row] | None = None
    """Tool definitions, for the chat template."""
    answer: str | None = None
    row: Row = field(default_factory=dict)
    """The row of the user's file, as it was read."""
    row_digest: str | None = field(default=None, repr=False)
    """Only where an environment reads the row. Rows with the same prompt can then be different tasks."""

    @property
    def messages(self) -> list[Message]:
        return [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else self.prompt

    @property
    def question(self) -> str:
        """The last user turn."""
        return next(message["content"] for message in reversed(self.messages) if message["role"] == "user")


@dataclass(frozen=True, kw_only=True)
class Draw(Prompt):
    """One use of a prompt in an iteration. Its samples are a group."""

    iteration: int = 0
    draw: int = 0


@dataclass(frozen=True)
class Call:
    """A model call of an episode, after its first. Its input is stored as a change to what the call before left."""

    start: int
    """How many of the episode's own tokens were written before it."""
    kept: int
    """How many of the ids that the call before saw and wrote begin its input. Fewer than all: history was rewritten."""
    added: list[int]
    """The rest of its input."""


class Place(NamedTuple):
    """Which answer of a run. Fixed examples number their draws apart from the sampled ones."""

    is_fixed: bool
    iteration: int
    draw: int
    k: int


@dataclass(frozen=True, kw_only=True)
class Sample(Draw):
    """The k-th answer to a draw. Token ids are None for an answer that came from a user's file as text."""

    k: int = 0
    response: str
    finish_reason: FinishReason = "stop"
    rendered: str | None = None
    """The whole prompt as text under its template. Runs do not store it."""
    prompt_truncated: bool = False
    prompt_token_ids: list[int] | None = None
    token_ids: list[int] | None = None
    """What the model wrote, over all of its calls."""
    logprobs: list[float] | None = None
    calls: list[Call] = field(default_factory=list)
    transcript: list[Message] | None = None
    """The messages that follow the prompt, unless they are just `response`, which is the last reply."""
    tool_calls: int = 0
    tool_errors: int = 0
    environment_reward: float | None = None
    """What the episode's environment or agent gave."""
    fault: str | None = None
    """Why the episode is broken, as `reason: detail`. No reward scores it."""
    seed: int | None = None
    origin: Origin = field(default="file", repr=False)
    weights_from: int | None = None
    """For a sampled answer, the iteration that trained the weights; 0 is the starting model."""
    reward: float | None = None
    rewards: dict[str, float | None] = field(default_factory=dict)
    unscored: str | None = None
    """Why `reward` is None, as `reason` or `reason: detail`."""
    final_answer: str | None = None
    reasoning: dict[str, list[str]] = field(default_factory=dict)
    """What each judge wrote, by the reward's name: one text for each vote."""
    teacher_logprobs: list[float] | None = None
    """Of `token_ids`, under a loss that needs them. None also if the teacher's context is too short."""
    advantage: float | None = None
    beats: list[int] = field(default_factory=list)
    """The `k` of each answer of its group that it is paired with, as the chosen one."""
    loss: float | None = None
    """Of a held-out row's response: the mean negative log-likelihood of its tokens."""
    accuracy: float | None = None
    """Of a held-out pair, on both of its responses: 1 if it is ranked rightly, 0.5 for a tie, else 0."""

    def without_tokens(self) -> "Sample":
        """They are most of its size, and a rule reads none."""
        return replace(self, prompt_token_ids=None, token_ids=None, logprobs=None, rendered=None)

    @property
    def finished(self) -> bool:
        return self.finish_reason == "stop"

    @property
    def turns(self) -> int:
        """The model's replies."""
        if self.token_ids is not None:
            return len(self.calls) + bool(self.token_ids)
        return sum(message["role"] == "assistant" for message in self.transcript or ()) or 1

    @property
    def has_tools(self) -> bool:
        return bool(self.tools) or any("tool_calls" in each for each in (*self.messages, *(self.transcript or ())))

    @property
    def content(self) -> str:
        """Equal for duplicates."""
        return repr(self.transcript) if self.turns > 1 else self.response.strip()

    @property
    def group(self) -> tuple[int, int, str]:
        return self.iteration, self.draw, self.prompt_id

    @property
    def place(self) -> Place:
        return Place(self.origin == "fixed", self.iteration, self.draw, self.k)


@dataclass(frozen=True)
class Drop:
    """A sample that a stage left out, or never made."""

    prompt_id: str
    draw: int
    k: int
    reason: str


Record = TypeVar("Record", bound=Draw)


@dataclass
class Outcome(Generic[Record]):
    """What a stage made of some records. Each one is either kept or dropped."""

    kept: list[Record] = field(default_factory=list)
    dropped: list[Drop] = field(default_factory=list)

    @property
    def drop_counts(self) -> Counter[str]:
        return Counter(drop.reason for drop in self.dropped)


@dataclass(frozen=True)
class Part:
    """A file of a growing source."""

    file: str
    """Its name within the source's folder."""
    digest: str
    rows: int
    """Those that can be drawn."""


@dataclass(frozen=True)
class Preview:
    """How some prompts of one source would reach the model."""

    first: str
    mean_tokens: float
    prompts: int
    skipped: int
    warnings: list[str] = field(default_factory=list)
    """What the model would not be shown, or not in the way that the recipe suggests."""
    marked: "Marked | None" = None
    """One of the responses that its rows hold, where those are trained on."""
    most_tokens: int = 0


@dataclass(frozen=True)
class Marked:
    """One example as the trainer sees it."""

    prompt_id: str
    rows: list[list[str]]
    """The text of each, in pieces. The second, the fourth and so on get loss."""
    trained_tokens: int
    tokens: int


@dataclass(eq=False)
class Example:
    """What the trainer sees of a sample. Log-probs are those of the answer's tokens."""

    prompt_token_ids: list[int]
    token_ids: list[int]
    group: int = 0
    images: Callable[[], Any] | None = None
    """Gives its prompt as the model's processor makes it, if that has images. Pixels are too large to keep."""
    beats: list["Example"] = field(default_factory=list)
    advantage: float = 0.0
    sampler_logprobs: Sequence[float] | None = None
    old_logprobs: Sequence[float] | None = None
    """Under the weights that the stage began with. None while the trainer still has those."""
    reference_logprobs: Sequence[float] | None = None
    teacher_logprobs: Sequence[float] | None = None
    place: Place | None = None
    calls: Sequence[Call] = ()

    @cached_property
    def prompt_key(self) -> int:
        """The same for equal prompts, in every process."""
        return hash(tuple(self.prompt_token_ids))

    @cached_property
    def row_lengths(self) -> list[int]:
        """Of the sequences that it takes: one, and another wherever a call rewrote history."""
        lengths, start = [len(self.prompt_token_ids)], 0
        for call in self.calls:
            lengths[-1] += call.start - start
            if call.kept < lengths[-1]:
                lengths.append(call.kept)
            lengths[-1] += len(call.added)
            start = call.start
        lengths[-1] += len(self.token_ids) - start
        return lengths

    def __len__(self) -> int:
        return sum(self.row_lengths)


@dataclass(frozen=True)
class Workload:
    """What the trainer makes of a stage's samples."""

    steps: int
    examples: int
    """Answers, or pairs."""
    to_measure: int
    """Answers whose log-probs must be known before the first step."""
    left_out: dict[str, list[Place]]
    """By reason."""

    def spans_to_measure(self, size: int = 1024) -> list[range]:
        return [range(start, min(start + size, self.to_measure)) for start in range(0, self.to_measure, size)]

    @property
    def dropped(self) -> Counter[str]:
        return Counter({reason: len(places) for reason, places in self.left_out.items()})


@dataclass(frozen=True)
class Step:
    """One optimizer step, numbered along the checkpoints that it builds on."""

    step: int
    loss: float
    grad_norm: float
    learning_rate: float
    examples: int
    tokens: int
    figures: dict[str, float]
    """The entropy, and the loss's own."""

    @property
    def row(self) -> Row:
        return {name: value for name, value in vars(self).items() if name != "figures"} | self.figures


@dataclass(frozen=True)
class Assessed:
    """How a model did on one held-out response, or pair."""

    place: Place
    """Of a pair, the chosen response's."""
    against: int | None
    """The rejected response's `k`."""
    value: float
    """A response's mean loss a token, or a pair's margin."""
    tokens: int


def reasoning_of(message: Message) -> Any:
    """What it keeps apart from its content, or None."""
    return next((message[key] for key in REASONING_KEYS if message.get(key)), None)


def scores_by_name(rewards: Iterable[dict[str, float | None]]) -> dict[str, list[float]]:
    """From each sample's `rewards`, the values that each name has."""
    found: dict[str, list[float]] = {}
    for each in rewards:
        for name, value in each.items():
            if value is not None:
                found.setdefault(name, []).append(value)
    return found


def with_images_from(prompt: AnyPrompt, reader: Callable[[Image], Callable[[], bytes]]) -> AnyPrompt:
    images = [Image(each.sha256, reader(each)) for each in prompt.images]
    return replace(prompt, images=images) if images else prompt


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


@dataclass(frozen=True)
class WeightsSeen:
    """What a server shows of the weights that it holds."""

    logprobs: list[float]
    """Of a fixed text."""
    checksums: dict[str, str] = field(default_factory=dict)

    def gap(self, other: "WeightsSeen") -> float:
        return sum(abs(one - its) for one, its in zip(self.logprobs, other.logprobs, strict=True)) / len(self.logprobs)
