"""A run's state as plain data: what `ratchet status --json` prints. All but the gain is from the journal."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from itertools import chain
from typing import Any, get_args

from ratchet.errors import DamagedError
from ratchet.evaluate.intervals import within_noise
from ratchet.history.busy import timeline
from ratchet.history.lag import sampled_by
from ratchet.history.state import State
from ratchet.history.sums import drops, rows, total
from ratchet.measures import Measure, merit
from ratchet.report.origin import branch, recipe_of
from ratchet.select.conditional import target_template
from ratchet.store import heartbeat
from ratchet.store.entries import Evaluated, Shard, Split, Table
from ratchet.store.objects import Store

Status = dict[str, Any]

_OF_A_REFERENCE = {"location", "use", "run", "iteration"}
_TABLES: dict[str, Table] = {"blend": "prompts", "generate": "samples", "score": "scores", "select": "examples"}
_OF_EPISODES = ("episodes", "turns", "tool_calls", "tool_errors")
_USAGE = ("prompt_tokens", "completion_tokens", "uncounted")
"""The last is how many replies came with no counts."""


def with_gain(status: Status, folder: Store, state: State, iteration: int | None = None) -> Status:
    """Adds the gain of best, or of an iteration, over the starting model. That reads their tables of scores."""
    iteration = state.best if iteration is None else iteration
    if not is_comparable(status, iteration):
        return status
    from ratchet.report.paired import gain_over_start  # Arrow takes long to import

    gain: Status = {"eval": None, "test": None, "damaged": False}
    for split in get_args(Split):
        if {(split, 0), (split, iteration)} <= state.evaluated.keys():
            try:
                gain[split] = gain_over_start(state, folder, split, iteration)
            except DamagedError:
                gain["damaged"] = True
    return status | {"gain": gain}


def current_status(folder: Store, state: State) -> Status:
    assert state.opened
    return run_status(folder.name, state, alive=not state.closed and heartbeat.is_alive(folder, state.opened))


def run_status(name: str, state: State, alive: bool) -> Status:
    assert state.opened
    recipe = recipe_of(state)
    return {
        "run": name,
        "state": state.closed.state if state.closed else "running" if alive else "interrupted",
        "message": state.closed.message if state.closed else None,
        "model": state.opened.recipe["model"],
        "by": recipe.generate.by,
        "measure": state.measure,
        "planned_iterations": state.opened.recipe["iterations"],
        "condition": target_template(recipe.select),
        "parent": branch(state),
        "references": [each.model_dump(include=_OF_A_REFERENCE) for each in state.opened.references],
        "best": state.best,
        "leader": state.leader,
        "head": state.head,
        "guards": {guard.source: guard.max_drop for guard in recipe.evaluate.guards},
        "outdated": sorted(state.outdated),
        "sources": {
            key: {"rows": each.rows, "dropped": each.dropped}
            for key, each in state.opened.fingerprints.items()
            if each.rows is not None
        },
        "baseline": _figures(state, "eval", 0),
        "test": {"baseline": _figures(state, "test", 0), "best": _figures(state, "test", state.best)},
        "gain": None,
        **_busy(state),
        "iterations": [iteration_status(state, index) for index in range(1, state.started + 1)],
    }


def iteration_status(state: State, index: int) -> Status:
    evaluated = state.evaluated.get(("eval", index))
    verdict = evaluated.verdict if evaluated else None
    return {
        "index": index,
        "accepted": verdict.accepted if verdict else None,
        "weights": state.trained[index].weights if index in state.trained else None,
        "pruned": index in state.pruned,
        "eval": _figures(state, "eval", index),
        "gate": gate_status(evaluated) if evaluated else None,
        "stages": _stages(state, index),
    }


def gate_status(entry: Evaluated) -> Status | None:
    if (verdict := entry.verdict) is None:
        return None
    is_noise = within_noise(verdict.gain, verdict.interval, entry.evaluation.prompts)
    return verdict.model_dump(mode="json") | {
        "within_noise": is_noise,
        "measure": measure_in(vars(entry.evaluation)),
        "assessed": verdict.prompts is not None,  # before format 3, `proven` is false because no test was made
        "prompts": verdict.prompts or entry.evaluation.prompts,
    }


def measure_in(figures: Status) -> Measure:
    return next((each for each in get_args(Measure) if figures.get(each) is not None), "reward")


def figure(figures: Status | None) -> float | None:
    """The held-out reward, loss or accuracy."""
    return figures.get(measure_in(figures)) if figures else None


def merit_in(figures: Status | None) -> float | None:
    """That figure, signed so that higher is better."""
    return merit(*map((figures or {}).get, get_args(Measure)))


def held_out(status: Status, iteration: int) -> Status | None:
    return status["iterations"][iteration - 1]["eval"] if iteration else status["baseline"]


def is_comparable(status: Status, iteration: int) -> bool:
    """Whether a checkpoint has held-out figures that are whole, and measured as the starting model's were."""
    figures = held_out(status, iteration)
    return bool(iteration and figures and not figures["partial"] and {0, iteration}.isdisjoint(status["outdated"]))


def _busy(state: State) -> Status:
    found = timeline(state)
    if not found.lanes:
        return {"busy": None, "time": None}
    busy, roles = {}, {}
    for role, lane in found.lanes.items():
        model, other = lane.model_seconds, lane.other_seconds
        busy[role] = round(model / found.seconds, 4)
        seconds = {"model": model, "other": other, "waiting": found.seconds - model - other}
        roles[role] = {name: round(max(each, 0.0), 3) for name, each in seconds.items()}
    return {"busy": busy, "time": {"seconds": round(found.seconds, 3), "resumes": len(found.resumes), "roles": roles}}


def _figures(state: State, split: Split, index: int) -> Status | None:
    entry = state.evaluated.get((split, index))
    is_partial = bool(entry and entry.verdict and entry.verdict.partial)
    return json.loads(json.dumps(asdict(entry.evaluation))) | {"partial": is_partial} if entry else None


def _stages(state: State, index: int) -> Status:
    assert state.opened
    recipe = state.opened.recipe
    wanted = math.inf if recipe["select"].get("refill") else recipe["data"]["prompts_per_iteration"]
    if recipe["generate"].get("by") == "data":
        wanted = state.covered(index, "prompts") or math.inf
    stages = {}
    for stage, table in _TABLES.items():
        # How many rounds adaptive sampling takes is known only when they are over.
        last = "examples" if recipe["generate"].get("adaptive") and table != "prompts" else table
        complete = index <= state.finished or index in state.batches or state.covered(index, last) >= wanted
        stages[stage] = _stage(state.shards(index, table), complete)
    samples = state.shards(index, "samples")
    stages["generate"] |= {
        "tokens": int(total(samples, "tokens")),
        "length": _mean(samples, "tokens", rows(samples)),
        "finished": _mean(samples, "finished", rows(samples)),
    }
    if recipe["generate"].get("by", "model") == "model":
        stages["generate"] |= {"sampled_by": sampled_by(state, samples), "ahead": recipe["generate"].get("ahead", 0)}
    if recipe["generate"].get("by") == "data":  # only the trainer tokenizes them
        stages["generate"] |= {"tokens": None, "length": None}
    elif total(samples, "episodes"):
        stages["generate"] |= {name: int(total(samples, name)) for name in _OF_EPISODES}
        endings = sorted({key for shard in samples for key in shard.counts if key.startswith("endings/")})
        stages["generate"]["endings"] = {key.partition("/")[2]: int(total(samples, key)) for key in endings}
    if recipe["generate"].get("by") == "teacher":
        stages["generate"]["teacher"] = {name: int(total(samples, f"teacher_{name}")) for name in _USAGE}
    stages["score"] |= _rewards(state.shards(index, "scores"), recipe["score"]["rewards"])
    stages["select"]["pairs"] = int(total(state.shards(index, "examples"), "pairs"))
    stages["train"] = _training(state, index)
    answers = state.shards(index, "eval_samples")
    stages["evaluate"] = _stage(answers, complete=("eval", index) in state.evaluated)
    stages["evaluate"]["seconds"] = _seconds([*answers, *state.shards(index, "eval_scores")])
    if index <= state.finished and index not in state.trained:
        stages["evaluate"]["state"] = "skipped"
    return stages


def _rewards(scores: Sequence[Shard], settings: Sequence[Status]) -> Status:
    unscored = int(total(scores, "unscored"))
    has_rewards = settings or any(key.startswith("scored/") for shard in scores for key in shard.counts)
    scored = rows(scores) - unscored if has_rewards else 0
    mean, square = (_mean(scores, name, scored) for name in ("reward", "reward_squared"))
    groups = {kind: total(scores, kind) for kind in ("all_right", "all_wrong", "mixed")}
    counted = sum(groups.values())
    return {
        "unscored": unscored,
        "reward": mean,
        "rewards": _named_means(scores, settings, mean),
        "deviation": math.sqrt(max(square - mean**2, 0))
        if counted and mean is not None and square is not None
        else None,
        "groups": {kind: count / counted for kind, count in groups.items()} if counted else None,
    }


def _named_means(scores: Sequence[Shard], settings: Sequence[Status], mean: float | None) -> dict[str, float] | None:
    """None if the journal does not say. Before format 3 it has only the sum, which tells of a lone reward."""
    names = [[key.removeprefix("scored/") for key in shard.counts if key.startswith("scored/")] for shard in scores]
    if not settings or all(
        own or shard.rows == total([shard], "unscored") for own, shard in zip(names, scores, strict=True)
    ):
        return {
            name: total(scores, f"rewards/{name}") / total(scores, f"scored/{name}")
            for name in dict.fromkeys(chain.from_iterable(names))
        }
    is_own = all(shard.number > 0 for shard in scores)  # a rerun's parent may have had other rewards
    if is_own and len(settings) == 1 and settings[0]["weight"] and mean is not None:
        return {settings[0]["name"]: mean / settings[0]["weight"]}
    return None


def _training(state: State, index: int) -> Status:
    stage = _stage([], complete=index in state.updates)
    if update := state.updates.get(index):
        stage |= update.model_dump(include={"rows", "dropped", "seconds", "loss", "figures", "reference", "fixed_only"})
    assert state.opened
    batch = state.batches.get(index)
    if batch and not (batch.groups or batch.waiting or state.opened.recipe["select"].get("refill")):
        stage["dropped"] |= batch.dropped
    elif batch:
        stage["buffer"] = {
            "groups": len(batch.groups),
            "from_buffer": sum(group.iteration < index for group in batch.groups),
            "waiting": len(batch.waiting),
            "dropped": batch.dropped,
        }
    return stage | ({"state": "skipped", "reason": state.skipped[index]} if index in state.skipped else {})


def _stage(shards: Sequence[Shard], complete: bool) -> Status:
    return {
        "state": "complete" if complete else "partial" if shards else "pending",
        "rows": rows(shards),
        "dropped": dict(drops(shards)),
        "seconds": _seconds(shards),
    }


def _seconds(shards: Sequence[Shard]) -> float:
    return round(sum((shard.seconds for shard in shards), 0.0), 3)


def _mean(shards: Sequence[Shard], name: str, count: int) -> float | None:
    return total(shards, name) / count if count else None
