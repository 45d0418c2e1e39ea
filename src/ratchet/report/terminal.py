"""Samples and lineage as lines for a person at a terminal."""

import json
from collections.abc import Iterator
from typing import Any

from ratchet.records import Row
from ratchet.report.fates import REASONS
from ratchet.report.text import counted, one_line, spans, visible


def sample_lines(row: Row) -> Iterator[str]:
    """Every line of a text is indented, so that no answer can pass for another's heading."""
    yield one_line(f"iteration {row['iteration']}, draw {row['draw']}, k {row['k']}  ({row['prompt_id']})")
    texts = {"prompt": row["prompt"], "response": row["response"], "expected": row["answer"]}
    texts |= {"score": _score(row), "outcome": _outcome(row)}
    for name, votes in json.loads(row["reasoning"] or "{}").items():
        texts["judge"] = "\n".join([*filter(None, [texts.get("judge")]), *(f"{name}: {vote}" for vote in votes)])
    for label, content in texts.items():
        for index, line in enumerate(visible(content).split("\n") if content is not None else ()):
            yield f"  {'' if index else label:8} | {line}"


def lineage_lines(lineage: dict[str, Any]) -> Iterator[str]:
    return map(one_line, _lineage_lines(lineage))


def _lineage_lines(lineage: dict[str, Any]) -> Iterator[str]:
    if lineage["iteration"]:
        yield f"Run {lineage['run']}, the checkpoint of iteration {lineage['iteration']}: weights {lineage['weights']}"
    else:
        yield f"Run {lineage['run']}, the starting model: no training is behind it."
    if parent := lineage["parent"]:
        yield f"The run branched from {parent['run']} at {parent['iteration']}:{parent['stage']}."
    yield ""
    for step in lineage["training"]:
        notes = [f"checkpoint {step['weights'][:12]}"] if step["weights"] else []
        notes += ["inherited"] * step["inherited"] + ["only as a sampler"] * (not step["direct"])
        yield f"iteration {step['iteration']}" + (f" ({', '.join(notes)})" if notes else "")
        if not step["steps"]:
            yield f"  saves {_weights([step['trained_from']])}, with no training of its own"
            continue
        fixed = f" and {step['fixed']:,} fixed" if step["fixed"] else ""
        examples = f"{counted(step['examples'], 'sampled answer')}{fixed}"
        yield f"  is {_weights([step['trained_from']])} after {counted(step['steps'], 'step')} on {examples}"
        if step["sampled_in"]:
            yield f"  which {_weights(step['sampled_by'])} sampled in {_iterations(step['sampled_in'])}"
    yield f"the starting model is {lineage['model']['location']} ({lineage['model']['digest'][:12]})"
    if lineage["training"]:
        yield ""
        for source in lineage["sources"]:
            name = f"{'Fixed source' if source['use'] == 'fixed' else 'Source'} {source['name']}"
            used = f"{source['rows_used']:,} of {counted(source['rows'], 'row')}"
            yield f"{name}: {used} gave examples. From {source['location']} ({source['digest'][:12]})"


def _iterations(numbers: list[int]) -> str:
    return f"iteration{'s' * (len(numbers) > 1)} {spans(numbers)}"


def _weights(numbers: list[int]) -> str:
    trained = [each for each in numbers if each]
    return " and ".join(["the starting model"] * (0 in numbers) + [_iterations(trained)] * bool(trained))


def _score(row: Row) -> str | None:
    parts = []
    if row["reward"] is not None:
        each = json.loads(row["rewards"])
        shares = ", ".join(f"{name} {value:z.4g}" for name, value in each.items())
        parts.append(f"reward {row['reward']:z.4g}" + (f" ({shares})" if len(each) > 1 else ""))
    elif row["unscored"]:
        parts.append(f"unscored ({row['unscored']})")
    if row["final_answer"] is not None:
        parts.append(f"final answer {row['final_answer']}")
    if row["num_tokens"]:
        parts.append(counted(row["num_tokens"], "token") + (", cut off" if row["finish_reason"] == "length" else ""))
    return ", ".join(parts) or None


def _outcome(row: Row) -> str | None:
    if row["outcome"] == "dropped":
        return f"dropped as {row['reason']}" + (f": {REASONS[row['reason']]}" if row["reason"] in REASONS else "")
    if row["outcome"] != "kept":
        return row["outcome"] and "not yet selected from"
    parts = ["kept"]
    if row["advantage"] is not None and row["weights_from"] is not None:
        parts.append(f"advantage {row['advantage']:+z.3f}")
    for column, role in {"beats": "chosen over", "beaten_by": "rejected for"}.items():
        if row[column]:
            parts.append(f"{role} k {spans(sorted(row[column]))}")
    return ", ".join(
        [*parts, f"trained on in iteration {row['trained_in']}" if row["trained_in"] else "not trained on"]
    )
