"""Samples and lineage on standard output, for people to read."""

import json
from collections.abc import Iterable
from typing import Any

from ratchet.cli.show import print_table
from ratchet.records import Row
from ratchet.report.drop_counts import REASONS
from ratchet.report.text import ENDINGS, counted, one_line, spans, stored_turns
from ratchet.report.words import number
from ratchet.terminal import printable
from ratchet.transcripts import Turn


def sample(row: Row) -> None:
    """Every line of a text is indented, so that no response can pass for another's heading."""
    print(one_line(f"iteration {row['iteration']}, draw {row['draw']}, k {row['k']}  ({row['prompt_id']})"))
    images = "\n".join(f"images/{sha256}" for sha256 in row["images"] or ())
    said = stored_turns(row) or [Turn("response", row["response"])]
    texts = [("prompt", row["prompt"]), ("images", images or None), *said, ("expected", row["answer"])]
    votes = [f"{name}: {vote}" for name, each in json.loads(row["reasoning"] or "{}").items() for vote in each]
    texts += [("score", _score(row)), ("outcome", _outcome(row)), ("reasons", "\n".join(votes) or None)]
    labelled(texts, width=9 if said[1:] else 8)
    print()


def labelled(texts: Iterable[tuple[str, str | None]], width: int) -> None:
    for label, content in texts:
        for index, line in enumerate(printable(content).split("\n") if content is not None else ()):
            print(f"  {'' if index else one_line(label):{width}.{width}} | {line}")


def lineage(found: dict[str, Any]) -> None:
    """Then that of the runs before it, the newest first."""
    _of_one_run(found)
    for link in reversed(found.get("earlier_runs", ())):
        print("\n" + one_line(f"From the run {link['run']}, {link['what']}: {' and '.join(link['used_as'])}."))
        if link["lineage"]:
            _of_one_run(link["lineage"])
        else:
            print("The store no longer has that run.")


def _of_one_run(found: dict[str, Any]) -> None:
    if found["iteration"] and not found["weights"]:
        print(f"Run {found['run']}: the training up to iteration {found['iteration']}, which has no checkpoint")
    elif found["iteration"]:
        print(f"Run {found['run']}: the checkpoint of iteration {found['iteration']}, with weights {found['weights']}")
    else:
        print(f"Run {found['run']}: the starting model, with no training behind it.")
    if parent := found["parent"]:
        print(one_line(f"The run branched from {parent['run']} at {parent['iteration']}:{parent['stage']}."))
    if found["training"]:
        headers = ["iteration", "trained from", "steps", "examples", "sampled in", "by weights of", "checkpoint"]
        print_table(headers, [_training(step) for step in found["training"]])
    print(
        one_line(f"Iteration 0 is the starting model: {found['model']['location']} ({found['model']['digest'][:12]})")
    )
    for source in found["sources"] if found["training"] else ():
        name = f"{'Fixed source' if source['use'] == 'fixed' else 'Source'} {source['name']}"
        name += ", before the branch" * source["inherited"]
        used = f"{source['rows_used']:,} of {counted(source['rows'], 'row')} gave examples"
        print(one_line(f"{name}: {used}. From {source['location']} ({source['digest'][:12]})"))


def _training(step: dict[str, Any]) -> list[str]:
    notes = ["inherited"] * step["inherited"] + ["pruned"] * step["pruned"]
    notes += ["only as a sampler"] * (not step["direct"])
    return [
        str(step["iteration"]) + (f" ({', '.join(notes)})" if notes else ""),
        str(step["trained_from"]),
        f"{step['steps']:,}",
        f"{step['examples']:,}" + (f" and {step['fixed']:,} fixed" if step["fixed"] else ""),
        spans(step["sampled_in"]) or "-",
        spans(step["sampled_by"]) or "-",
        (step["weights"] or "-")[:12],
    ]


def _score(row: Row) -> str | None:
    parts = []
    if row["reward"] is not None:
        each = json.loads(row["rewards"])
        shares = ", ".join(f"{name} {number(value, 'z.4g')}" for name, value in each.items())
        parts.append(f"reward {row['reward']:z.4g}" + (f" ({shares})" if len(each) > 1 else ""))
    elif row["unscored"]:
        parts.append(f"unscored ({row['unscored']})")
    parts += [f"{name} {row[name]:.4g}" for name in ("loss", "accuracy") if row[name] is not None]
    if row["final_answer"]:
        parts.append(f"final answer {row['final_answer']}")
    if row["num_tokens"]:
        parts.append(counted(row["num_tokens"], "token"))
    if row["transcript"] and row["turns"] > 1:
        parts.append(counted(row["turns"], "turn"))
    if row["tool_calls"]:
        parts.append(f"{counted(row['tool_calls'], 'tool call')} ({row['tool_errors']:,} failed)")
    if row["weights_from"] is not None and row["weights_from"] < row["iteration"] - 1:
        parts.append(f"by the weights of iteration {row['weights_from']}")
    if row["num_tokens"] and row["finish_reason"] in ENDINGS:
        parts.append(ENDINGS[row["finish_reason"]])
    return ", ".join(parts) or None


def _outcome(row: Row) -> str | None:
    if row["outcome"] == "dropped":
        return f"dropped as {row['reason']}" + (f": {REASONS[row['reason']]}" if row["reason"] in REASONS else "")
    if row["outcome"] != "kept":
        return row["outcome"] and "waiting for the selector"
    parts = ["kept"]
    if row["advantage"] is not None and row["weights_from"] is not None:
        parts.append(f"advantage {row['advantage']:+z.3f}")
    for column, role in {"beats": "chosen over", "beaten_by": "rejected for"}.items():
        if row[column]:
            parts.append(f"{role} k {spans(sorted(row[column]))}")
    return ", ".join(
        [*parts, f"trained on in iteration {row['trained_in']}" if row["trained_in"] else "not trained on"]
    )
