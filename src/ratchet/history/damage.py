"""Which stored files a run needs in order to go on, and which of them are not as the journal has them."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from ratchet import progress
from ratchet.errors import DamagedError, RatchetError, TransientError
from ratchet.history import plan
from ratchet.history.pins import lost_in_starting
from ratchet.history.state import State
from ratchet.recipe import Recipe
from ratchet.store.contents import Named, named_files
from ratchet.store.entries import Entry, Images, Opened, Shard, Table
from ratchet.store.journal import Journal, TakenOver
from ratchet.store.objects import Store
from ratchet.store.tables import SPLITS

_FILES_AT_ONCE = 8

Fault = tuple[Named, DamagedError]


def needed_files(state: State, recipe: Recipe, trains: bool = True) -> list[Named]:
    """All that the run may read from here on. Unless it `trains` again, that is only for its test.

    Snapshots are not among them, since training goes further back without one.
    """
    checkpoints = plan.needed_checkpoints(state) if trains else {state.best} & state.trained.keys()
    models = [state.trained[each] for each in sorted(checkpoints - state.pruned)]
    tables = [*_to_evaluate(state, recipe, trains), *(_to_train(state, recipe) if trains else ())]
    return [
        each
        for each in named_files([*tables, *models])
        if each.field in ("file", "files", "model")
        or (each.field == "resume_state" and trains and each.entry.number in state.resumable)
    ]


def _to_evaluate(state: State, recipe: Recipe, trains: bool) -> Iterator[Entry]:
    for iteration in {*plan.unevaluated(state), state.finished + 1}:
        yield from _in_progress(state, iteration, *SPLITS["eval"])
    if trains or state.stale:
        for iteration in {state.best, *([0] if state.stale or recipe.evaluate.guards else [])}:
            yield from state.shards(iteration, "eval_scores")
    for iteration in {0, state.best}:
        if recipe.evaluate.test and not plan.is_evaluated(state, "test", iteration):
            yield from _in_progress(state, iteration, *SPLITS["test"])


def _to_train(state: State, recipe: Recipe) -> Iterator[Entry]:
    current = state.finished + 1
    yield from (entry for entry in state.counting if isinstance(entry, Images))
    untrained = [*plan.replayable(state), *([] if current in state.updates else [current])]
    untrained += range(current + 1, state.started + 1)  # sampled ahead
    for iteration in untrained:
        if iteration >= current and plan.next_wave(state, recipe, iteration):
            yield from state.shards(iteration, "prompts")
            yield from _in_progress(state, iteration, *SPLITS["train"])
    for iteration in untrained:
        yield from state.shards(iteration, "fixed")
        yield from state.measured.get(iteration, {}).values()
    earlier = [each for each in state.updates if recipe.select.accumulate and each not in state.skipped]
    iterations = {*untrained, *earlier}
    groups = [
        *state.buffer,
        *(group for each in iterations & state.batches.keys() for group in state.batches[each].groups),
    ]
    for iteration in sorted(iterations - state.batches.keys() | {group.iteration for group in groups}):
        yield from state.shards(iteration, "examples")


def _in_progress(state: State, iteration: int, sampled: Table, scored: Table) -> list[Shard]:
    return [*state.unmatched(iteration, sampled, scored), *state.shards(iteration, scored)]


def require_sound(journal: Journal, opening: Opened, recipe: Recipe) -> None:
    """Before a writer spends anything on work that could only end at a damaged file."""
    state = State().apply(entries := [*journal.entries, opening])
    needed = needed_files(state, recipe, trains=plan.ending(state, recipe) is None)
    if found := unless_pruned(journal.folder, entries, _at_a_glance(journal.folder, needed)):
        if journal.has_grown():  # another writer may have deleted the file, and rightly
            raise TakenOver(f"Another process has taken over {journal.folder.url}, so this one stops.")
        raise found[0][1]


def _at_a_glance(folder: Store, files: Sequence[Named]) -> list[Fault]:
    """Tables are read. Checkpoints and images would take minutes, so only their sizes are compared."""

    @cache
    def sizes(run: str | None, prefix: str) -> dict[str, int]:
        return (folder.parent / run if run else folder).sizes(prefix)

    doubtful = [
        each
        for each in files
        if each.field == "file"
        or sizes(each.file.run, each.file.key.rpartition("/")[0]).get(each.file.key) != each.file.size
    ]
    return damaged(folder, doubtful)


def unless_pruned(folder: Store, entries: Sequence[Entry], found: Sequence[Fault]) -> list[Fault]:
    """A rerun that is starting may have lost inherited models to a prune. That is no damage, and it is told so."""
    pruned = lost_in_starting(folder, entries) if found else []
    return [
        each for each in found if not (each[0].field == "model" and getattr(each[0].entry, "iteration", 0) in pruned)
    ]


def damaged(folder: Store, files: Sequence[Named]) -> list[Fault]:
    """Raises the error of a file that cannot be read, as for lack of permission: that is no damage."""
    found = []
    for named, error in failing(folder, files):
        if not isinstance(error, DamagedError):
            raise error
        found.append((named, error))
    return found


def failing(folder: Store, files: Sequence[Named]) -> Iterator[tuple[Named, RatchetError]]:
    """Every byte is checked."""

    def check(named: Named) -> RatchetError | None:
        try:
            folder.check(named.file)
        except TransientError:  # the store is away, and every other file would be waited for as long
            raise
        except RatchetError as error:
            return error
        return None

    with ThreadPoolExecutor(_FILES_AT_ONCE) as threads, progress.track("verify", len(files)):
        for named, error in zip(files, threads.map(check, files), strict=True):
            progress.advance(1)
            if error:
                yield named, error
