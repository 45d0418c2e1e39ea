"""A source's prompts, read and checked once."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import replace

from ratchet.blend.filter import nothing_passes, sift
from ratchet.blend.readings import first_difference, point_out
from ratchet.errors import InputError
from ratchet.files.attachments import media_type
from ratchet.files.columns import NAMED_ROLES, Recognised, doubts, identity, to_prompt, with_system
from ratchet.files.folders import list_files
from ratchet.files.instruction import without_instruction
from ratchet.files.layouts import has_no_user_turn
from ratchet.files.read import read_rows
from ratchet.files.spool import Spool
from ratchet.progress import tally
from ratchet.recipe.data import Data
from ratchet.recipe.sources import RULES, Source
from ratchet.records import Part, Prompt, Sample

ReadResponses = Callable[[Prompt, Source, str], list[Sample] | str]
"""From a row's prompt, its source and its place: the row's responses, or the reason to drop it."""


class Pool:
    def __init__(
        self,
        source: Source,
        system: str | None,
        held_out: Container[bytes] = (),
        read_responses: ReadResponses | None = None,
        joined: Sequence[Part] = (),
        seen: set[bytes] | None = None,
        format: str = "plain",
    ) -> None:
        """With `read_responses`, each row must also hold some. `joined` are a growing source's files so far.

        With `seen`, a prompt is kept only if it is not yet in that set, which it then joins.
        """
        self.source = source
        self.prompts: Spool[Prompt] = Spool()
        self.answered = 0
        self.dropped = Counter[str]()
        self.parts: list[Part] = []
        self.recognised: Recognised = defaultdict(set)
        self._system, self._held_out, self._seen, self._format = system, held_out, seen, format
        self._read_responses = read_responses
        self.digest = "growing" if source.growing else self._read(source)
        """Of the rows and not the bytes, so that moving the file or changing its line ends is no edit."""
        if source.growing:
            self._read_again(joined)
            self.grow()
        if source.growing and not self.parts:
            raise InputError(f"There are no data files in {source.path}. Correct the path, or add the first.")
        if not self.prompts and self.dropped.keys() == {"filtered"}:
            raise nothing_passes(source)
        for role in NAMED_ROLES:
            if (name := getattr(source.columns, role)) and role not in self.recognised["present"]:
                raise InputError(f"No row of {source.path} has the column '{name}'. Correct columns.{role}.")
        if not self.prompts and self.dropped.keys() != {"in_evaluation"}:
            raise InputError(f"No row of {source.path} can be trained on: {tally(self.dropped)}.")
        if not self.prompts:
            raise InputError(f"Every prompt in {source.path} is also an evaluation prompt. Evaluate on other prompts.")

    @property
    def read_as(self) -> str:
        """Which columns gave what."""
        found = {role: sorted(self.recognised[role]) for role in ("prompt", "answer", "images", "tools")}
        found["response"] = [column] if (column := self.source._trained_reference) else []
        return "; ".join(f"{role} from {' or '.join(names)}" for role, names in found.items() if names)

    @property
    def doubts(self) -> list[str]:
        return doubts(self.source, self.recognised, self._format)

    def responses(self, prompt: Prompt) -> list[Sample]:
        """Those of one of its own rows."""
        found = self._read_responses(prompt, self.source, "") if self._read_responses else []
        assert not isinstance(found, str)
        return found

    def grow(self) -> None:
        """Add the files that have appeared."""
        known = {part.file for part in self.parts}
        for file, path in list_files(self.source.path).items():
            if file not in known:
                self._add(file, path)
                source = self.source.model_copy(update={"path": path})
                if source.columns.rules < RULES and (place := first_difference(source)):
                    point_out(source, place)

    def _read_again(self, joined: Sequence[Part]) -> None:
        paths = list_files(self.source.path)
        for part in joined:
            if part.file not in paths or self._add(part.file, paths[part.file]).digest != part.digest:
                raise InputError(
                    f"{part.file} in {self.source.path} has been {'edited' if part.file in paths else 'removed'} since "
                    "it joined the run. Restore it, and put new rows in a new file."
                )

    def _add(self, file: str, path: str) -> Part:
        before = len(self.prompts)
        digest = self._read(self.source.model_copy(update={"path": path}))
        self.parts.append(Part(file=file, digest=digest, rows=len(self.prompts) - before))
        return self.parts[-1]

    def _read(self, source: Source) -> str:
        content = hashlib.sha256()
        encode = json.JSONEncoder(sort_keys=True, default=_as_text if source.columns.recognises else str).encode
        rows = enumerate(sift(read_rows(source), source), start=len(self.prompts) + self.dropped.total())
        for index, (line, is_wanted) in rows:
            content.update(encode(line.row).encode())
            if not is_wanted:
                self.dropped["filtered"] += 1
                continue
            if has_no_user_turn(line, source.columns):
                self.dropped["no_user_turn"] += 1
                continue
            prompt = to_prompt(line, source, index, self.recognised)
            content.update("".join(image.sha256 for image in prompt.images).encode())
            responses = self._read_responses(prompt, source, line.place) if self._read_responses else []
            is_conversation = not isinstance(responses, str) and any(each.transcript for each in responses)
            if isinstance(responses, str):
                self.dropped[responses] += 1
            elif self._held_out and self._is_held_out(prompt, is_conversation):
                self.dropped["in_evaluation"] += 1
            elif self._seen is not None and is_duplicate(prompt, self._seen, responses):
                self.dropped["duplicate"] += 1
            else:
                self.prompts.append(with_system(prompt, self._system))
                self.answered += prompt.answer is not None
        return content.hexdigest()

    def _is_held_out(self, prompt: Prompt, is_conversation: bool) -> bool:
        forms = _forms(prompt, self.source)
        return any(each in self._held_out for form in forms for each in answered(form, is_conversation))


def read_pools(
    data: Data,
    held_out: Container[bytes] = (),
    joined: Callable[[str], Sequence[Part]] = lambda name: (),
    read_responses: ReadResponses | None = None,
) -> list[Pool]:
    """What joins a growing source later must not change any other, so none is deduplicated against one."""
    seen: set[bytes] | None = set() if data.deduplicate else None
    pools = {}
    for source in sorted(data.sources, key=lambda source: source.growing):
        own = set(seen) if seen is not None and source.growing else seen
        pools[source.name] = Pool(
            source, data.system, held_out, read_responses, joined=joined(source.name), seen=own, format=data.format
        )
    return [pools[source.name] for source in data.sources]


def answered(prompt: Prompt, is_conversation: bool) -> Iterator[bytes]:
    """The prompts that training on a row would answer. A conversation answers one with each of its assistant turns.

    Its row must list the tools that it calls, which a held-out prompt may get from the recipe.
    """
    yield identity(prompt, loosely=True)
    if is_conversation:
        messages = prompt.messages
        ends = [place for place, each in enumerate(messages) if place and each["role"] == "assistant"]
        for tools in [prompt.tools, None] if prompt.tools else [None]:
            for end in (*ends, len(messages)):
                yield identity(replace(prompt, prompt=messages[:end], tools=tools), loosely=True)


def is_duplicate(prompt: Prompt, seen: set[bytes], responses: Sequence[Sample] = ()) -> bool:
    """Remembers the prompt, with its responses."""
    system = " ".join(word for turn in prompt.messages if turn["role"] == "system" for word in turn["content"].split())
    before, said = len(seen), repr([(each.response.split(), str(each.transcript).split()) for each in responses])
    seen.add(hashlib.blake2b(identity(prompt, loosely=True) + (system + said).encode(), digest_size=16).digest())
    return len(seen) == before


def _as_text(value: object) -> str:
    """The bytes of an image would take long to spell out."""
    is_image = isinstance(value, bytes) and media_type(value)
    return hashlib.sha256(value).hexdigest() if is_image else str(value)  # type: ignore[arg-type]


def identities(pools: Iterable[Pool]) -> set[bytes]:
    forms = (form for pool in pools for prompt in pool.prompts for form in _forms(prompt, pool.source))
    return {identity(form, loosely=True) for form in forms}


def _forms(prompt: Prompt, source: Source) -> list[Prompt]:
    """A held-out question is not to be trained on under another instruction."""
    return [prompt, without_instruction(prompt, source)] if source.wrapper else [prompt]
