"""A run's state as plain data: what `ratchet status --json` prints."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ratchet.recipe import Recipe
from ratchet.run.shards import drops, rows
from ratchet.run.state import State
from ratchet.store.entries import Shard, Split
from ratchet.store.tables import LAYOUTS

Status = dict[str, Any]


def run_status(name: str, state: State, alive: bool) -> Status:
    assert state.opened
    return {
        "run": name,
        "state": state.closed.state if state.closed else "running" if alive else "interrupted",
        "message": state.closed.message if state.closed else None,
        "model": state.opened.recipe["model"],
        "planned_iterations": state.opened.recipe["iterations"],
        "best": state.best,
        "head": state.head,
        "sources": {
            key: {"rows": each.rows, "dropped": each.dropped}
            for key, each in state.opened.fingerprints.items()
            if each.rows is not None
        },
        "baseline": _figures(state, "eval", 0),
        "test": {"baseline": _figures(state, "test", 0), "best": _figures(state, "test", state.best)},
        "iterations": [iteration_status(state, index) for index in range(1, state.started + 1)],
    }


def iteration_status(state: State, index: int) -> Status:
    evaluated = state.evaluated.get(("eval", index))
    verdict = evaluated.verdict if evaluated else None
    return {
        "index": index,
        "accepted": verdict.accepted if verdict else None,
        "weights": state.trained[index].weights if index in state.trained else None,
        "eval": _figures(state, "eval", index),
        "gate": verdict.model_dump(mode="json") if verdict else None,
        "stages": _stages(state, index),
    }


def _figures(state: State, split: Split, index: int) -> Status | None:
    entry = state.evaluated.get((split, index))
    return json.loads(json.dumps(asdict(entry.evaluation))) if entry else None


def _stages(state: State, index: int) -> Status:
    assert state.opened
    wanted = Recipe.model_validate(state.opened.recipe).data.prompts_per_iteration
    stages = {}
    for table in ("prompts", "samples", "scores", "examples"):
        stages[LAYOUTS[table].stage] = _stage(state.shards(index, table), state.covered(index, table) >= wanted)
    samples, scores = state.shards(index, "samples"), state.shards(index, "scores")
    stages["generate"] |= {
        "tokens": int(_sum(samples, "tokens")),
        "finished": _mean(samples, "finished", rows(samples)),
    }
    unscored = int(_sum(scores, "unscored"))
    stages["score"] |= {"unscored": unscored, "reward": _mean(scores, "reward", rows(scores) - unscored)}

    stages["train"] = _stage([], complete=index in state.trained)
    if trained := state.trained.get(index):
        stages["train"] |= {"rows": trained.rows, "seconds": trained.seconds, "loss": trained.loss}
    answers = state.shards(index, "eval_samples")
    stages["evaluate"] = _stage(answers, complete=("eval", index) in state.evaluated)
    stages["evaluate"]["seconds"] = _seconds([*answers, *state.shards(index, "eval_scores")])
    if skipped := state.skipped.get(index):
        stages["train"] |= {"state": "skipped", "reason": skipped.reason}
        stages["evaluate"]["state"] = "skipped"
    return stages


def _stage(shards: Sequence[Shard], complete: bool) -> Status:
    return {
        "state": "complete" if complete else "partial" if shards else "pending",
        "rows": rows(shards),
        "dropped": dict(drops(shards)),
        "seconds": _seconds(shards),
    }


def _seconds(shards: Sequence[Shard]) -> float:
    return round(sum((shard.seconds for shard in shards), 0.0), 3)


def _sum(shards: Sequence[Shard], name: str) -> float:
    return sum(shard.counts.get(name, 0) for shard in shards)


def _mean(shards: Sequence[Shard], name: str, count: int) -> float | None:
    return _sum(shards, name) / count if count else None
