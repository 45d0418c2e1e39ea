"""What a run does next. Pure functions of its state and recipe."""

from itertools import takewhile
from typing import NamedTuple

from ratchet.history.lag import is_discarded, snapshots_needed
from ratchet.history.passes import Passes, rows_drawn, with_iterations
from ratchet.history.state import State
from ratchet.history.steps import schedule_is_over
from ratchet.recipe import Recipe
from ratchet.recipe.evaluate import HELD_OUT
from ratchet.recipe.select import Refill
from ratchet.store.entries import Ending, Evaluated, Group, Measured, Shard, Snapshot, Split, Trained


class Round(NamedTuple):
    first_k: int
    draws: list[int]


def ending(state: State, recipe: Recipe) -> Ending | None:
    """Why the loop is over, or None while there are iterations to do. It never ends with updates unsaved."""
    if state.unsaved:
        return None
    if state.phase and state.phase.only_evaluates:
        return "complete" if state.evaluated else None
    if _empty_in_a_row(state) >= recipe.stall_after:
        return "stalled"
    if state.finished >= recipe.iterations or schedule_is_over(state, recipe.train):
        return "complete" if state.trained else "stalled"
    without_new_best = sum(
        max(state.best, state.leader, state.first_own - 1) < iteration <= state.finished for iteration in state.trained
    )
    if recipe.evaluate.patience and without_new_best >= recipe.evaluate.patience:
        return "stopped"
    return None


def is_over(state: State, recipe: Recipe) -> bool:
    """Whether a new writer would have nothing to do, not even to say how the run ended."""
    recipe = with_iterations(recipe, state)
    has_ended = bool(state.closed and state.closed.state == ending(state, recipe))
    return has_ended and not (unevaluated(state) or untested(state, recipe))


def checkpoint_is_due(state: State, recipe: Recipe, trains: bool) -> bool:
    """After the iteration in progress, which `trains` or has nothing to train on."""
    iteration = state.finished + 1
    on_schedule = iteration % recipe.checkpoint_every == 0 or iteration >= recipe.iterations
    if trains:
        return on_schedule
    return bool(state.unsaved) and (on_schedule or _empty_in_a_row(state) + 1 >= recipe.stall_after)


def _empty_in_a_row(state: State) -> int:
    skipped = takewhile(state.skipped.__contains__, range(state.finished, state.first_own - 1, -1))
    return sum(not is_discarded(state, each) for each in skipped)


def next_wave(state: State, recipe: Recipe, iteration: int) -> range:
    """The draws to blend, sample, score and select from next. Empty when the iteration has all that it needs."""
    drawn, size, refill = state.covered(iteration, "prompts"), recipe.data.prompts_per_iteration, recipe.select.refill
    if state.covered(iteration, "examples") < drawn:
        return state.shards(iteration, "prompts")[-1].draws
    if recipe.generate.by == "data":
        return range(0 if drawn else Passes.of(state, recipe).size_at(rows_drawn(state)))
    if refill is None:
        return range(drawn, size)
    usable = [group for group in state.buffer if not why_unusable(state, refill, group, iteration)]
    if iteration in state.batches or len(usable) + len(fresh_groups(state, iteration)) >= refill.groups:
        return range(0)
    return range(drawn, min(drawn + size, refill.budget))


def next_round(state: State, recipe: Recipe, iteration: int, wave: range) -> Round | None:
    """Under `generate.adaptive`: who needs answers now. Nobody while scores are awaited; None at the end.

    A round goes to the draws that the one before left wanting, the first ones first if the budget is short.
    """
    adaptive = recipe.generate.adaptive
    assert adaptive
    samples, scores = (
        [s for s in state.shards(iteration, table) if s.start in wave] for table in ("samples", "scores")
    )
    budget, wanting = recipe.generate.n * len(wave), list(wave)
    for first_k in range(0, recipe.generate.most_answers - adaptive.step + 1, adaptive.step):
        sampled, scored = ([each for each in shards if each.first_k == first_k] for shards in (samples, scores))
        covered = {draw for shard in sampled for draw in shard.draws}
        unsampled = [draw for draw in wanting[: max(budget, 0) // adaptive.step] if draw not in covered]
        if unsampled or len(scored) < len(sampled):
            return Round(first_k, unsampled)
        budget -= sum(shard.rows for shard in sampled)
        wanting = [draw for shard in scored for draw in shard.wanting]
    return None


def fresh_groups(state: State, iteration: int) -> list[Group]:
    return [group for shard in state.shards(iteration, "examples") for group in shard.groups]


def why_unusable(state: State, refill: Refill, group: Group, iteration: int) -> str | None:
    if group.weights_from in state.rejected:
        return "rejected_weights"
    return "too_old" if iteration - group.iteration > refill.max_age else None


def unevaluated(state: State) -> list[int]:
    """The checkpoints whose figures and scores the gate needs before any candidate's."""
    return [each for each in sorted({0, state.best}) if not is_evaluated(state, "eval", each)]


def untested(state: State, recipe: Recipe) -> list[int]:
    """The checkpoints that need their figures on `evaluate.test`, once the loop is over."""
    wanted = dict.fromkeys([state.best, 0]) if recipe.evaluate.test and state.trained and ending(state, recipe) else {}
    return [iteration for iteration in wanted if not is_evaluated(state, "test", iteration)]


def is_evaluated(state: State, split: Split, iteration: int) -> bool:
    """Whether it has figures that are current, and the scores behind them, which a repair may have set aside."""
    if not has_figures(state, split, iteration):
        return False
    if (verdict := state.evaluated[split, iteration].verdict) and verdict.partial:
        return True
    assert state.opened
    keys = ("evaluate.test",) if split == "test" else ("evaluate.sources", HELD_OUT)
    prompts = sum(each.rows or 0 for key, each in state.opened.fingerprints.items() if key.startswith(keys))
    return state.covered(iteration, "test_scores" if split == "test" else "eval_scores") >= prompts


def has_figures(state: State, split: Split, iteration: int) -> bool:
    return (split, iteration) in state.evaluated and not (split == "eval" and iteration in state.stale)


def back_to_a_resume_state(state: State) -> list[int]:
    """Head and, for as long as a checkpoint's resume state is awaited, the checkpoint from which it can be rebuilt."""
    checkpoints = [state.head]
    while checkpoints[-1] in state.awaited:
        checkpoints.append(state.awaited[checkpoints[-1]][0])
    return checkpoints


def still_awaited(state: State) -> list[int]:
    """The checkpoints whose resume state is not stored yet, and may be needed."""
    return [each for each in (*back_to_a_resume_state(state), state.finished + 1) if each in state.awaited]


def replayable(state: State) -> list[int]:
    """The iterations that a crash may have trained again: no stored resume state holds their updates."""
    return sorted({*state.unsaved, *(each for awaited in still_awaited(state) for each in state.awaited[awaited][1])})


def unneeded_resume_states(state: State) -> list[Trained | Snapshot]:
    """Training can go on from head, from a candidate with no verdict yet, or from an unfinished stage's snapshots.

    Of those two are kept, in case the newer turns out to be damaged. One stays until its checkpoint's state is stored.
    """
    current = state.finished + 1
    needed = [state.trained.get(each) for each in (*back_to_a_resume_state(state), current)]
    snapshots = [] if current in state.trained else [*state.snapshots(current)[:2], *snapshots_of_updates(state)[:1]]
    snapshots += [each for due in still_awaited(state) for each in snapshots_within(state, state.awaited[due][1])[:1]]
    return [each for each in state.resumable.values() if each not in [*needed, *snapshots, *snapshots_needed(state)]]


def snapshots_within(state: State, iterations: list[int]) -> list[Snapshot]:
    """The newest first."""
    return [each for iteration in reversed(iterations) for each in state.snapshots(iteration)]


def snapshots_of_updates(state: State) -> list[Snapshot]:
    """Those that hold the weights at the end of an iteration with no checkpoint, the newest first."""
    snapshots = snapshots_within(state, state.unsaved)
    return [each for each in snapshots if each.steps == state.updates[each.iteration].steps]


def needed_checkpoints(state: State) -> set[int]:
    """Best, head, what rebuilds head, and a candidate with no verdict yet. No other will ever be needed again."""
    resumable = {each.iteration for each in state.resumable.values() if isinstance(each, Trained)}
    rebuilding = set(back_to_a_resume_state(state)) - resumable
    return {state.best, state.head, *rebuilding, state.finished + 1} & state.trained.keys()


def unneeded_checkpoints(state: State, keep: int) -> set[int]:
    """Those still stored that are not among the `keep` latest either, nor have the highest held-out reward."""
    return set(sorted(state.trained, reverse=True)[keep:]) - needed_checkpoints(state) - {state.leader} - state.pruned


def can_be_done_again(state: State, lost: set[int]) -> set[int]:
    """Of these entries, those that the next writer would make anew if they were set aside.

    That is work on which nothing else rests yet, and the held-out answers that every verdict is made against.
    """
    current, found, used = state.finished + 1, set[int](), set[int]()
    for entry in reversed(state.counting):
        match entry:
            case Shard(table="samples" | "scores" | "examples"):
                is_open = entry.iteration >= current and entry.iteration not in {*state.updates, *state.batches}
            case Shard() if entry.table.startswith(("eval_", "test_")):
                is_open = entry.iteration in (0, state.best, current)
            case Measured():
                is_open = entry.iteration in {*replayable(state), *{current} - state.trained.keys()}
            case _:
                is_open = isinstance(entry, Snapshot)
        if entry.number in lost and is_open and (entry.number not in used or isinstance(entry, Measured)):
            found.add(entry.number)
        elif not isinstance(entry, Evaluated):
            used.update(getattr(entry, "inputs", ()))
    return found | (lost & state.set_aside)
