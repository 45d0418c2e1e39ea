"""A run's kept examples in TRL's layouts: `prompt` with `completion`, or with `chosen` and `rejected`."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path, PurePosixPath

from ratchet.errors import InputError
from ratchet.files.run_rows import CONDITIONED
from ratchet.files.write import Output, new_folder
from ratchet.history.state import State
from ratchet.progress import tally
from ratchet.records import Message, Row
from ratchet.report.origin import recipe_of
from ratchet.report.query import Query
from ratchet.report.samples import Samples
from ratchet.select.distilled import adds_rewards
from ratchet.store.objects import Store

FILE_IN_A_FOLDER = "train.jsonl"


@dataclass
class Exported:
    path: Path
    rows: int = 0
    are_pairs: bool = False
    left_out: Counter[str] = field(default_factory=Counter)
    """Kept responses that are nothing to imitate, by reason."""


def export_examples(state: State, folder: Store, to: Path, iteration: int | None) -> Exported:
    """`to` is a .jsonl or .parquet file, or else a folder to hold one."""
    if state.distils and not adds_rewards(recipe_of(state).select):
        raise InputError(
            f"'{folder.name}' learns from its teacher's log-probs, so its own responses are no examples to imitate. "
            f"`ratchet samples {folder.name} --json` prints them."
        )
    is_file = to.suffix.lower() in (".jsonl", ".parquet")
    if to.suffix.lower() in (".json", ".csv", ".tsv", ".gz", ".zip", ".arrow"):
        raise InputError(f"Examples are not written as {to.suffix}. Give a .jsonl or .parquet file, or a folder.")
    if is_file and to.exists():
        raise InputError(f"{to} is already there. Remove it, or choose another name.")
    result = Exported(to if is_file else to / FILE_IN_A_FOLDER)
    rows = _rows(state, folder, iteration, result)
    if not (first := next(rows, None)):
        lost = f" Left out: {tally(result.left_out)}." if result.left_out else ""
        raise InputError(f"'{folder.name}' has no examples{f' in iteration {iteration}' * bool(iteration)}.{lost}")
    if is_file:
        result.rows = Output(to, []).write(chain([first], rows))
        return result
    with new_folder(to) as draft:
        result.rows = Output(draft / FILE_IN_A_FOLDER, []).write(chain([first], rows))
    return result


def _rows(state: State, folder: Store, iteration: int | None, result: Exported) -> Iterator[Row]:
    layout, kinds = _Layout(state), set[bool]()
    for table in Samples(state, folder).find(Query(iteration=iteration, kept=True)):
        kept = {(row["draw"], row["k"]): row for row in table.to_pylist()}
        for (draw, _), row in kept.items():
            _require_to_fit(row, result.path)
            kinds.add(is_paired := bool(row["beats"] or row["beaten_by"]))
            if len(kinds) > 1:
                raise InputError(f"'{folder.name}' kept both pairs and single responses. Export one --iteration.")
            result.are_pairs = is_paired
            if is_paired:
                losers = (kept[draw, k] for k in row["beats"] if (draw, k) in kept)
                yield from (
                    layout.asked(row) | layout.side(row, "chosen") | layout.side(each, "rejected") for each in losers
                )
            elif row["advantage"] is not None and row["advantage"] <= 0:
                result.left_out["not_above_its_group"] += 1
            elif row["finish_reason"] != "stop":
                result.left_out["cut_off"] += 1
            else:
                yield layout.asked(row) | layout.side(row, "completion")


def _require_to_fit(row: Row, path: Path) -> None:
    if row["images"]:
        raise InputError(f"{row['prompt_id']} has images, and --examples writes only text.")
    if path.suffix.lower() == ".parquet" and (
        row["tools"] or row["transcript"] or "tool_calls" in (row["messages"] or "")
    ):
        raise InputError("Parquet would give all turns and tool calls the same keys. Write episodes to a .jsonl file.")


class _Layout:
    """Messages, or for a run without a chat template the very text that the model saw."""

    def __init__(self, state: State) -> None:
        self._recipe = recipe = recipe_of(state)
        saved = [PurePosixPath(file.key).name for each in state.trained.values() for file in each.model]
        has_no_template = "tokenizer_config.json" in saved and not any("chat_template" in name for name in saved)
        self._is_plain = recipe.data.format == "plain" or recipe.data.template is not None or has_no_template
        given = recipe.data.chat_template_args
        self._variables = {key: given[key] for key in given if key not in ("tokenize", "add_generation_prompt")}

    def asked(self, row: Row) -> Row:
        messages: list[Message] = json.loads(row["messages"] or "null") or [{"role": "user", "content": row["prompt"]}]
        if row[CONDITIONED]:
            next(each for each in reversed(messages) if each["role"] == "user")["content"] = row[CONDITIONED]
        about = {"prompt_id": row["prompt_id"], "iteration": row["iteration"]}
        if not self._is_plain:
            for_template = {"tools": json.loads(row["tools"] or "null"), "chat_template_kwargs": self._variables}
            return {"prompt": messages} | {name: value for name, value in for_template.items() if value} | about
        *system, question = (each["content"] for each in messages)
        question = (self._recipe.data.template or "{prompt}").replace("{prompt}", question)
        return {"prompt": "\n\n".join([*system, question]) + self._recipe.generate.prompt_suffix} | about

    def side(self, row: Row, name: str) -> Row:
        """TRL passes over `transcript`, from which `ratchet train` knows to train on every turn of an episode."""
        turns = json.loads(row["transcript"] or "null") or [{"role": "assistant", "content": row["response"]}]
        prefix = "" if name == "completion" else f"{name}_"
        found = {name: row["response"] if self._is_plain else turns}
        found |= {f"{prefix}reward": row["reward"], f"{prefix}finish_reason": row["finish_reason"]}
        return found | ({f"{prefix}transcript": turns} if row["transcript"] else {})
