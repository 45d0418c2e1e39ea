"""What `ratchet check --try` has found."""

from ratchet.cli.show import line
from ratchet.preflight.prospects import advice, kinds_of_group, verdict_on
from ratchet.preflight.rehearsal import Rehearsal, rehearse
from ratchet.progress import tally
from ratchet.recipe import Recipe
from ratchet.records import Row, Sample
from ratchet.report.text import counted, duration

_PROMPTS_SHOWN, _START, _END = 20, 110, 170
_FIELDS = ("prompt_id", "k", "response", "finish_reason", "answer", "final_answer", "reward", "rewards", "unscored")


def show(recipe: Recipe, count: int | None, store: str | None) -> str | None:
    """Tries `count` prompts, if any. Returns where to look, if the run may find nothing to train on."""
    if not count:
        return None
    tried = rehearse(recipe, count, store)
    for group in tried.groups[:_PROMPTS_SHOWN]:
        line(f"\n{group[0].prompt_id}  {_excerpt(group[0].question)}")
        if group[0].answer is not None:
            line(f"  {'reference':>9}  {_excerpt(group[0].answer)}")
        for sample in group:
            line(f"  {_mark(sample):>9}  {_excerpt(sample.response)}")
    samples, groups = tried.samples, kinds_of_group(recipe, tried)
    counts = [f"{sum(not each.finished for each in samples):,} are cut off", f"{tried.kept:,} would be trained on"]
    line(f"\nOf {counted(len(samples), 'response')} to {counted(len(tried.groups), 'prompt')}, {' and '.join(counts)}.")
    if groups:
        line(f"By prompt: {tally({kind.replace('_', ' '): count for kind, count in groups.items()})}.")
    if tried.skipped:
        line(f"Responses that are missing: {tally(tried.skipped)}.")
    for each in advice(recipe, tried):
        line(each)
    parts = ", ".join(f"{stage} {duration(seconds)}" for stage, seconds in tried.seconds.items())
    untimed = "training, " * ("train" not in tried.seconds)
    line(
        f"At this pace the run takes {duration(sum(tried.seconds.values()))} ({parts}). That is a projection, without "
        f"{untimed}starting and saving. Larger batches than this trial's are usually faster."
    )
    return "what the trial found" if _may_fail(recipe, tried) else None


def added_to(found: Row, recipe: Recipe, count: int | None, store: str | None) -> Row:
    """For `--json`."""
    if not count:
        return found
    tried = rehearse(recipe, count, store)
    return found | {"may_fail": found["may_fail"] or _may_fail(recipe, tried), "try": _as_json(recipe, tried)}


def _may_fail(recipe: Recipe, tried: Rehearsal) -> bool:
    return not tried.kept or verdict_on(recipe, tried) in ("unscored", "cut_off")


def _as_json(recipe: Recipe, tried: Rehearsal) -> Row:
    return {
        "verdict": verdict_on(recipe, tried),
        "advice": list(advice(recipe, tried)),
        "groups": kinds_of_group(recipe, tried),
        "kept": tried.kept,
        "projected_seconds": tried.seconds,
        "samples": [
            {"prompt": each.question} | {name: getattr(each, name) for name in _FIELDS} for each in tried.samples
        ],
    }


def _mark(sample: Sample) -> str:
    if sample.unscored or not sample.finished:
        return "unscored" if sample.unscored else "cut off"
    return "response" if sample.reward is None else f"{sample.reward:.3g}"


def _excerpt(text: str) -> str:
    """A response's answer is at its end."""
    text = " ".join(text.split())
    return text if len(text) <= _START + _END else f"{text[:_START]} ... {text[-_END:]}"
