"""What `ratchet check` has found, and the size of the job, for people to read."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from difflib import SequenceMatcher

from rich.filesize import decimal

from ratchet.blend.mix import Mix
from ratchet.blend.overlap import Overlap, Pair, Use
from ratchet.cli.show import line, print_table
from ratchet.cli.show_gate import power
from ratchet.cli.show_marked import show_marked
from ratchet.estimate.total import Estimate
from ratchet.estimate.work import longest_reply, most_examples, most_prompts
from ratchet.history.passes import Passes
from ratchet.preflight.check import Findings
from ratchet.preflight.inputs import Inputs
from ratchet.preflight.sizes import Sized
from ratchet.recipe import Recipe
from ratchet.recipe.evaluate import HELD_OUT
from ratchet.records import Row
from ratchet.report.origin import WHY_LEFT_OUT
from ratchet.report.text import counted
from ratchet.report.words import NOT_UNDONE

_HOW_ALIKE = {"same": "the same text", "contained": "one contains the other", "span": "long shared spans"}
_PAIRS_SHOWN, _EXCERPT = 3, 100


def findings(recipe: Recipe, inputs: Inputs, found: Findings, sized: Sized) -> None:
    if marked := found.previews["data.sources.0"].marked:
        show_marked(marked, recipe.model)
    else:
        line(f"The first prompt, as {recipe.model} sees it:\n")
        line("\n".join(f"  | {text}" for text in found.previews["data.sources.0"].first.split("\n")))
    shares = Mix(inputs.training, recipe.seed).shares
    rows, is_scored = [], inputs.measure == "reward"
    for key, pool in inputs.pools():
        if key.startswith("data."):
            use = f"train, {float(shares[pool.source.name]):.0%}"
        else:
            use = "test" if key.startswith("evaluate.test") else "gate"
        counts = len(pool.prompts), *[pool.answered] * is_scored, round(found.previews[key].mean_tokens)
        rows.append([pool.source.name, use, *(f"{count:,}" for count in counts)])
    print_table(
        ["source", "use", "prompts" if is_scored else "rows", *["with a reference"] * is_scored, "mean tokens"], rows
    )
    for pool in [*(pool for key, pool in inputs.pools() if not key.startswith(HELD_OUT)), *inputs.fixed]:
        read_as = [each for each in pool.read_as.split("; ") if is_scored or not each.startswith("answer from")]
        line(" ".join([f"'{pool.source.name}': {'; '.join(read_as)}.", *map(_left_out, pool.dropped.items())]))
    held_out, iterations = sum(len(pool.prompts) for pool in inputs.held_out["eval"]), recipe.iterations
    if recipe.generate.by == "data":
        iterations = len(list((passes := Passes(recipe, inputs.rows)).sizes()))
        line(_passes(passes))
    else:
        line(_size(recipe, held_out))
    line(power(recipe, held_out, math.ceil(iterations / recipe.checkpoint_every)))
    _overlap(found.overlap)
    estimate(sized, found.warnings)


def estimate(sized: Sized, warnings: Sequence[str] = ()) -> None:
    if sized.estimate:
        line(needs(sized.estimate, "it"))
    for warning in (*warnings, *sized.warnings):
        line(f"Warning: {warning}")


def needs(estimate: Estimate, subject: str) -> str:
    gpus = ", ".join(f"{role} {decimal(size)}" for role, size in estimate.gpu_bytes.items() if size)
    return (
        f"By estimate {subject} needs {decimal(estimate.host_bytes)} of memory and {decimal(estimate.scratch_bytes)} "
        f"under TMPDIR, and stores {decimal(estimate.store_bytes)} (at most {decimal(estimate.store_peak_bytes)} on "
        f"the way).{f' On GPUs, each needs: {gpus}.' if gpus else ''}"
    )


def as_json(found: Findings | None, sized: Sized) -> Row:
    return {
        "may_fail": bool(sized.warnings or (found and found.may_fail)),
        "warnings": [*(found.warnings if found else ()), *sized.warnings],
        "estimate": sized.estimate and asdict(sized.estimate),
    }


def conclusion(threat: str | None) -> None:
    line(f"The recipe can start, but may fail. See {threat}." if threat else "The recipe is ready to run.")


def _overlap(overlap: Overlap) -> None:
    counts: dict[tuple[Use, Use], Counter[str]] = defaultdict(Counter)
    shown: dict[tuple[Use, Use], list[Pair]] = defaultdict(list)
    for pair in overlap.pairs():
        counts[uses := (pair.use, pair.other_use)][pair.kind] += 1
        if len(shown[uses]) < _PAIRS_SHOWN and all(pair.prompt != each.prompt for each in shown[uses]):
            shown[uses].append(pair)
    for uses, pairs in shown.items():
        total, kinds = counts[uses].total(), (f"{_HOW_ALIKE[kind]}: {count:,}" for kind, count in counts[uses].items())
        line(f"\nOverlap of {' and '.join(uses)} prompts: {total:,} pair{'s' * (total > 1)} ({'; '.join(kinds)}).")
        for pair in pairs:
            texts = [" ".join(each.question[-2000:].split()) for each in (pair.prompt, pair.other)]
            ids = [pair.prompt.prompt_id, pair.other.prompt_id]
            for mark, name, excerpt in zip("- ", ids, _excerpts(texts), strict=True):
                line(f"  {mark} {name:{max(map(len, ids))}}  {excerpt}")
    if shown:
        line()


def _excerpts(texts: list[str]) -> list[str]:
    """Up to the end of their longest shared span, since the start may be only an instruction."""
    *starts, size = SequenceMatcher(None, texts[0].lower(), texts[1].lower(), autojunk=False).find_longest_match()
    starts = [max(start + size - _EXCERPT, 0) for start in starts]
    return [
        "..." * (start > 0) + text[start : start + _EXCERPT] + "..." * (len(text) > start + _EXCERPT)
        for text, start in zip(texts, starts, strict=True)
    ]


def _left_out(dropped: tuple[str, int]) -> str:
    reason, count = dropped
    prompts = "1 prompt is" if count == 1 else f"{count:,} prompts are"
    return f"{prompts} {WHY_LEFT_OUT.get(reason) or f'left out as {reason}'}."


def _size(recipe: Recipe, held_out: int) -> str:
    select, n, refill = recipe.select, recipe.generate.n, recipe.select.refill
    prompts, examples, longest = most_prompts(recipe), most_examples(recipe), longest_reply(recipe)
    samples = "asks the teacher for" if recipe.generate.by == "teacher" else "samples"
    varies = bool(refill or recipe.generate.adaptive)
    steps = math.ceil(examples / recipe.train.batch_size) * recipe.train.epochs
    return (
        f"{_each(recipe.iterations, 'iteration')} {samples} {'up to ' * varies}{prompts * n:,} responses to "
        f"{prompts:,} prompts (at most {prompts * n * longest:,} tokens), and trains for at "
        f"most {steps:,} steps{' and those on earlier examples' if select.accumulate else ''}. "
        f"{_each(math.ceil(recipe.iterations / recipe.checkpoint_every), 'checkpoint')} is evaluated on "
        f"{held_out * recipe.evaluate.answers:,} responses."
    )


def _passes(passes: Passes) -> str:
    recipe, sizes = passes.recipe, list(passes.sizes())
    checkpoints = math.ceil(len(sizes) / recipe.checkpoint_every)
    return (
        f"The run trains on the responses in {counted(passes.rows, 'row')} for {counted(recipe.train.epochs, 'epoch')}"
        f", which is at most {counted(passes.steps(sizes), 'step')}. That makes {counted(len(sizes), 'iteration')} of "
        f"up to {counted(max(sizes), 'row')}, with {counted(checkpoints, 'checkpoint')}. {NOT_UNDONE}"
    )


def _each(count: int, noun: str) -> str:
    return f"The one {noun}" if count == 1 else f"Each of {count:,} {noun}s"
