"""From `run:NAME` to what it stands for: a checkpoint, or the examples of some iterations."""

import json
import logging
from collections.abc import Iterator

from ratchet.errors import InputError
from ratchet.history.state import State
from ratchet.recipe.references import Naming, Use
from ratchet.records import Row
from ratchet.store.entries import ENDED, File, Reference
from ratchet.store.jobs import read_job
from ratchet.store.journal import existing_journal, run_folder
from ratchet.store.objects import Store

log = logging.getLogger(__name__)

_OF_ITS_TOKENIZER = ("prompt_token_ids", "token_ids", "logprobs", "calls")
_AS_JSON = ("messages", "tools", "row", "rewards", "reasoning", "transcript")
_OF_ONE_RESPONSE = ("k", "response", "transcript", "finish_reason", "reward", "advantage", "beats", "outcome")


def state_of(store: Store, run: str) -> State:
    return State().apply(existing_journal(store, run).entries)


def reference_in(state: State, location: str, use: Use = "model") -> Reference | None:
    references = state.opened.references if state.opened else []
    return next((each for each in references if (each.location, each.use) == (location, use)), None)


def start_of(state: State) -> Reference | None:
    """The run's starting model, if that is another run's."""
    return reference_in(state, state.opened.recipe["model"]) if state.opened else None


def resolve(naming: Naming, store: Store) -> Reference:
    """A job's name stands for the phase whose model is the job's."""
    job = read_job(run_folder(store, naming.run))
    run = job.final.run if job else naming.run
    state = state_of(store, run)
    found = (_checkpoint if naming.use == "model" else _examples)(naming, run, state)
    if naming.iteration is None and not (state.closed and state.closed.state in ENDED):
        log.warning("The run '%s' is not complete. %s stands for its work so far, and stays so.", run, naming.location)
    return found


def _checkpoint(naming: Naming, run: str, state: State) -> Reference:
    assert state.opened
    iteration = state.best if naming.iteration is None else naming.iteration
    if iteration and iteration not in state.trained.keys() - state.pruned:
        left = ", ".join(map(str, [0, *sorted(state.trained.keys() - state.pruned)]))
        why = "has been pruned" if iteration in state.pruned else "does not exist"
        raise InputError(f"The checkpoint of iteration {iteration} of '{run}' {why}. That run has: {left}.")
    start = start_of(state)
    root = start.root if start else state.opened.fingerprints["model"]
    found = Reference(location=naming.location, use="model", run=run, iteration=iteration, root=root)
    if iteration:
        entry = state.trained[iteration]
        found.files = [file.model_copy(update={"run": file.run or run}) for file in entry.model]
        found.weights = entry.weights
        found.is_reward_model = state.opened.trains_reward_model
    elif start:
        found.files, found.weights, found.is_reward_model = start.files, start.weights, start.is_reward_model
    return found


def _examples(naming: Naming, run: str, state: State) -> Reference:
    last = max(state.finished, 0) if naming.iteration is None else naming.iteration
    first = 1 if naming.iteration is None else last
    if naming.iteration is not None and not 1 <= last <= state.finished:
        raise InputError(f"The run '{run}' has finished {max(state.finished, 0)} iterations, and no iteration {last}.")
    if not any(shard.rows for each in range(first, last + 1) for shard in state.shards(each, "examples")):
        raise InputError(f"The run '{run}' has kept no examples{f' in iteration {last}' * bool(naming.iteration)}.")
    return Reference(location=naming.location, use="examples", run=run, iteration=last, first_iteration=first)


def kept_rows(reference: Reference, store: Store) -> Iterator[Row]:
    """As text, since whoever reads them may have another tokenizer. A pair is a row of `chosen` and `rejected`."""
    from ratchet.store.tables import from_parquet  # Arrow takes long to import, and `status` needs none of it

    journal = existing_journal(store, reference.run)
    state = State().apply(journal.entries)
    for iteration in range(reference.first_iteration, reference.iteration + 1):
        for shard in state.shards(iteration, "examples"):
            table = from_parquet(journal.folder.read_checked(shard.file))
            rows = table.select([name for name in table.column_names if name not in _OF_ITS_TOKENIZER]).to_pylist()
            for row in rows:
                row |= {name: json.loads(row[name]) for name in _AS_JSON if row.get(name)} | {"outcome": "kept"}
            by_place = {(row["draw"], row["k"]): row for row in rows}
            pairs = [(row, by_place[row["draw"], k]) for row in rows for k in row.get("beats") or ()]
            yield from [_pair(*pair) for pair in pairs] or rows


def files_of(reference: Reference, store: Store) -> list[File]:
    """What is read for it. Each names the run that holds it."""
    if reference.use == "model":
        return reference.files
    state, iterations = state_of(store, reference.run), range(reference.first_iteration, reference.iteration + 1)
    files = (shard.file for each in iterations for shard in state.shards(each, "examples"))
    return [file.model_copy(update={"run": file.run or reference.run}) for file in files]


def _pair(chosen: Row, rejected: Row) -> Row:
    row = {name: value for name, value in chosen.items() if name not in _OF_ONE_RESPONSE}
    for name, side in {"chosen": chosen, "rejected": rejected}.items():
        row |= {name: side.get("transcript") or side["response"], f"{name}_reward": side["reward"]}
        row[f"{name}_finish_reason"] = side["finish_reason"]
    return row


def passed_over(phase: str) -> str:
    return f"The best model of the phase '{phase}' is the one that it started from, so its training is passed over."


def left_behind(phase: str, run: str, iteration: int, best: int) -> str:
    return (
        f"The phase '{phase}' stays with iteration {iteration} of '{run}', whose best is now iteration {best}. "
        "To build on that, give the phase a new name."
    )
