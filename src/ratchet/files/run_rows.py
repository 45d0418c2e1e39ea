"""The rows that `ratchet samples --json` prints and `Run.table` gives, when they come back as a command's input."""

from ratchet.errors import InputError
from ratchet.files.cells import Line, cell, from_json
from ratchet.files.messages import as_turns
from ratchet.recipe.sources import Columns
from ratchet.records import Row

CONDITIONED = "conditioned_prompt"
"""The last user turn as `conditional` trained on it, with the reward."""

_IN_EVERY_TABLE = {"iteration", "draw", "prompt_id", "prompt", "messages", "row"}
_DECISIONS = ("outcome", "reason", "trained_in", "beats", "beaten_by", CONDITIONED)
_OF_ITS_ANSWER = ("iteration", "draw", "k", "seed", "weights_from", "final_answer", *_DECISIONS)
_SELECTED = "selected"


def is_from_run(row: Row) -> bool:
    return row.keys() >= _IN_EVERY_TABLE


def is_runs_answer(row: Row) -> bool:
    """Whether the answer, and what is said to have become of it, are still the run's."""
    return is_from_run(row) and row.get("k") is not None and row.get("outcome") != _SELECTED


def draw_of(row: Row) -> list[object]:
    """What the answers of one group share. A prompt may be drawn several times."""
    return [row[name] for name in ("iteration", "draw", "prompt_id")]


def was_never_sampled(row: Row) -> bool:
    return is_runs_answer(row) and row.get("outcome") == "dropped" and row.get("response") is None


def readable(line: Line, named: Columns) -> Line:
    """A run's row in the ordinary layout, and any other as it is.

    A run's `prompt` is only the last user turn, and its `final_answer` is the model's, not a reference.
    """
    if not is_from_run(line.row):
        return line
    if cell(line, "images") and named.images is None:
        raise InputError(
            f"{line.place} is from a run, whose tables name images only by their hashes. Use the run's own data "
            "files, or set the source's columns.images to false to leave the images out."
        )
    row = line.row | {"final_answer": None}
    if (turns := as_turns(cell(line, "messages"), line)) and as_turns(row["prompt"], line) is None:
        users = [place for place, turn in enumerate(turns) if isinstance(turn, dict) and turn.get("role") == "user"]
        last = max(users, default=None)
        row["prompt"] = [
            turn | {"content": row["prompt"]} if place == last else turn for place, turn in enumerate(turns)
        ]
    return line._replace(row=row)


def for_rewards(row: Row) -> Row:
    """With the columns of the row that the prompt came from, which a reward saw in the run."""
    if not is_from_run(row):
        return row
    own = from_json(row["row"], str(row["prompt_id"]), "a row") if isinstance(row["row"], str) else row["row"]
    return row | (own if isinstance(own, dict) else {}) | {"num_tokens": row.get("num_tokens")}


def resampled(row: Row) -> Row:
    """The columns to write once the row has another answer than the run's."""
    return {name: None for name in _OF_ITS_ANSWER if name in row} if is_from_run(row) else {}


def reselected(row: Row) -> Row:
    """The columns to write once another selector than the run's has kept the row."""
    return {name: None for name in _DECISIONS if name in row} | {"outcome": _SELECTED} if is_from_run(row) else {}
