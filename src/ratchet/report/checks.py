"""The usual ways in which a run goes wrong, looked for and told in plain words.

Each threshold is far from what a healthy run shows, and a check with too little data says nothing.
"""

from collections import Counter
from statistics import fmean
from typing import NamedTuple

from ratchet.progress import tally
from ratchet.recipe.rewards import reward_range
from ratchet.report import words
from ratchet.report.drop_counts import REASONS
from ratchet.report.falls import falls_by_source
from ratchet.report.overview import Overview
from ratchet.report.periods import mean
from ratchet.report.status import Status, figure
from ratchet.report.text import counted
from ratchet.select.stage import out_of_reach
from ratchet.train.losses import LOSSES

LONGER_BY_FACTOR, LONGER_BY_TOKENS = 1.5, 10
ENTROPY_LEFT, ENTROPY_LOW, ENTROPY_GONE = 0.2, 0.1, 0.02
MANY_UNIFORM = 0.75
SOLVED = 0.9
FEW_USEFUL = 0.15
MANY_CUT_OFF = 0.5
MANY_UNSCORED = 0.1
REJECTED_IN_A_ROW = 3
ENOUGH = 20
"""Answers or groups."""
_GUARD_ADVICE = "Train on prompts like the guarded source's too, or lower train.learning_rate."


class Check(NamedTuple):
    subject: str
    finding: str
    warning: str | None = None
    """A headline, if the finding is bad."""
    advice: str = ""
    command: tuple[str, ...] = ()
    """The arguments of one that follows the advice."""


def check(run: Overview) -> list[Check]:
    checks = (
        _damage,
        _length,
        _entropy,
        _useful,
        _cut_off,
        _episodes,
        _unscored,
        _gate,
        _overfitting,
        _guards,
        _gain,
        _sources,
        _test,
        _overlap,
    )
    return [found for each in checks if (found := each(run))]


def _damage(run: Overview) -> Check | None:
    if not run.is_damaged:
        return None
    finding = "Some tables cannot be read. Plots, checks and examples that come from tables leave their rows out."
    advice = "Restore them from a copy, or make again what can be:"
    return Check("Store", finding, "Stored files are damaged", advice, ("repair", run.name))


def _length(run: Overview) -> Check | None:
    early, late, start, end = run.periods.early, run.periods.late, run.held_out(0), run.held_out(run.shown)
    changes = []
    if run.shown and start and end and run.state.measure == "reward":
        changes.append(("Held-out", start["length"], end["length"], start["reward"], end["reward"]))
    if early and late and min(early.rewards.total(), late.rewards.total()) >= ENOUGH:
        changes.append(("Sampled", mean(early.lengths), mean(late.lengths), mean(early.rewards), mean(late.rewards)))
    for which, short, long, low, high in changes:
        grew = long >= max(short * LONGER_BY_FACTOR, short + LONGER_BY_TOKENS)
        if grew and None not in (low, high) and high > low:
            finding = f"{which} responses grew from {short:,.0f} to {long:,.0f} tokens"
            finding += f" while their reward rose from {low:.2f} to {high:.2f}."
            within = next((each.correlation for each in (late, early) if each and each.correlation is not None), 0.0)
            if within >= 0.2:
                finding += f" Among responses to one prompt, the longer score higher (correlation {within:.2f})."
            advice = (
                "The reward may be paying for length and not for quality. Read the responses below: if the extra text "
                "is padding, add a reward of the kind length, or lower generate.max_new_tokens."
            )
            return Check("Length", finding, "Responses grow longer as the reward rises", advice)
    if not changes:
        return None
    which, short, long, *_ = changes[0]
    return Check("Length", f"{which} responses went from {short:,.0f} to {long:,.0f} tokens.")


def _entropy(run: Overview) -> Check | None:
    values = run.curves["entropy"][0] if "entropy" in run.curves else []
    if len(values) < 4 or run.recipe.generate.by == "data":
        return None
    # A single step can be far off, so the end is at least two. The start is few, as a collapse can come at once.
    first, last = fmean(values[: min(max(len(values) // 10, 1), 10)]), fmean(values[-max(len(values) // 10, 2) :])
    finding = f"It went from {first:.2f} to {last:.2f} nats a token."
    late = run.periods.late
    uniform = late.uniform / late.groups if late and late.groups >= ENOUGH else 0
    if uniform:
        finding += f" For {uniform:.0%} of the latest prompts, all responses were the same text."
    # Healthy runs on short, formulaic answers also end near ENTROPY_LOW, but their samples still differ.
    if last >= min(first * ENTROPY_LEFT, ENTROPY_LOW if uniform >= MANY_UNIFORM else ENTROPY_GONE):
        return Check("Entropy", finding)
    if _solved(run):
        return Check("Entropy", f"{finding} That is to be expected, as nearly every response now gets the top reward.")
    advice = (
        "The model gives nearly the same response every time, so sampling finds nothing better to learn from. Lower "
        f"{_less_training(run)}, or raise generate.temperature"
    )
    remedies = ("train.grpo.clip_high", "train.grpo.entropy_weight", "train.dpo.beta")
    reads = loss.reads if (loss := LOSSES.get(run.recipe.train.loss)) else ()
    more = "".join(f" or {key}" for key in remedies if key.startswith(reads))
    return Check("Entropy", finding, "Entropy has collapsed", f"{advice}{more}.")


def _useful(run: Overview) -> Check | None:
    late = run.periods.late
    if not late or late.groups < ENOUGH:
        return None
    finding = f"In {late.name}, {late.useful:,} of {late.groups:,} prompts gave something to train on."
    if late.useful >= FEW_USEFUL * late.groups:
        return Check("Useful groups", finding)
    reason = late.dropped.most_common(1)[0][0]
    finding += f" The commonest reason to drop a response: {REASONS.get(reason, reason)}."
    command: tuple[str, ...] = ()
    is_by_reward = reason in ("tied", "no_pair", "below_min_reward")
    if is_by_reward and (impossible := out_of_reach(run.recipe, late.rewards, late.step / 2)):
        advice = impossible
    elif reason in ("tied", "no_pair") and _solved(run):
        advice = "The model has outgrown these prompts: nearly every response is right. To go further, use harder ones."
    elif is_by_reward and len(late.rewards) == 1:
        advice = f"Every response scored {max(late.rewards):zg}. Use easier prompts, or check the reward against a few:"
        command = ("samples", run.name, "--reason", reason)
    elif is_by_reward:
        advice = "Most sampling is wasted. Use prompts that the model gets right some of the time, or raise generate.n."
    else:
        advice, command = "Most sampling is wasted. To see why:", ("samples", run.name, "--reason", reason)
    return Check("Useful groups", finding, "Few groups are useful", advice, command)


def _cut_off(run: Overview) -> Check | None:
    late = run.periods.late
    if not late or late.lengths.total() < ENOUGH:
        return None
    share, limit = late.cut_off / late.lengths.total(), run.recipe.generate.max_new_tokens
    finding = f"In {late.name}, {share:.0%} of responses hit the limit of {counted(limit, 'token')}."
    if share <= MANY_CUT_OFF or run.recipe.select.keep_cut_off:
        return Check("Cut-off responses", finding)
    advice = "A rule scores these 0, right or not. Raise generate.max_new_tokens, or give a base model generate.stop."
    return Check("Cut-off responses", finding, "Most responses are cut off", advice)


def _episodes(run: Overview) -> Check | None:
    late = run.periods.late.iterations if run.periods.late else ()
    sampled = [each["stages"]["generate"] for each in run.status["iterations"] if each["index"] in late]
    if not run.periods.late or (played := sum(each.get("episodes", 0) for each in sampled)) < ENOUGH:
        return None
    endings = sum((Counter(each.get("endings")) for each in sampled), Counter[str]())
    turns, context = endings["max_turns"], endings["context"]
    share, lacking = (turns + context) / played, " or of ".join(["turns"] * bool(turns) + ["context"] * bool(context))
    finding = f"In {run.periods.late.name}, {share:.0%} of episodes ran out of {lacking or 'turns or of context'}."
    if share <= MANY_CUT_OFF or run.recipe.select.keep_cut_off:
        return Check("Episodes", finding)
    remedy = "Raise generate.max_turns" if turns >= context else "Lower generate.max_tool_output or max_new_tokens"
    advice = f"They count as cut off. {remedy}."
    return Check("Episodes", finding, "Most episodes do not finish", advice)


def _unscored(run: Overview) -> Check | None:
    # Scores that mostly failed are not stored, so those that are stored look sound.
    if run.status["state"] == "failed" and run.awaiting_scores:
        finding = f"{counted(run.awaiting_scores, 'response')} had no score yet when the run failed."
        return Check(
            "Scoring", finding, "Scoring did not finish", "The responses are stored, and a resume scores them."
        )
    late = run.periods.late
    if not late or (seen := late.rewards.total() + late.unscored.total()) < ENOUGH:
        return None
    if not late.unscored:
        return Check("Scoring", f"In {late.name}, every response got a score.")
    finding = f"In {late.name}, {late.unscored.total():,} of {seen:,} responses got no score ({tally(late.unscored)})."
    if late.unscored.total() <= MANY_UNSCORED * seen:
        return Check("Scoring", finding)
    advice = "They are never trained on, which may skew what is. To see them:"
    command = ("samples", run.name, "--reason", "unscored")
    return Check("Scoring", finding, "Many responses are unscored", advice, command)


def _gate(run: Overview) -> Check | None:
    verdicts = [each["gate"] for each in run.checkpoints]
    if not verdicts:
        return None
    rejected = sum(not each["accepted"] for each in verdicts)
    finding = f"It rejected {rejected:,} of {counted(len(verdicts), 'checkpoint')}."
    if run.recipe.generate.by == "data":
        finding = f"It judged {counted(len(verdicts), 'checkpoint')}. {words.NOT_UNDONE}"
    if not run.state.best and (run.status["state"] != "running" or len(verdicts) >= REJECTED_IN_A_ROW):
        finding = f"The gate judged {counted(len(verdicts), 'checkpoint')}, and an export gives the starting model."
        if words.unproven_leader(run.status):
            advice = "Train more, or evaluate on more prompts. The checkpoint that leads may well be no better."
            return Check("Gate", finding, "No checkpoint is proven better than the starting model", advice)
        why, advice = _why_none_is_better(run, verdicts)
        return Check("Gate", f"{finding} {why}", "No checkpoint replaced the starting model", advice)
    if sum(map(_is_worse, verdicts[-REJECTED_IN_A_ROW:])) == REJECTED_IN_A_ROW:
        finding = f"The last {REJECTED_IN_A_ROW} checkpoints were all clearly worse than the best."
        return Check("Gate", finding, "Training now makes the model worse", "Lower train.learning_rate, or stop here.")
    return Check("Gate", finding)


def _why_none_is_better(run: Overview, verdicts: list[Status]) -> tuple[str, str]:
    """And what to do about it."""
    broken = sum(bool(each["broken_guards"]) for each in verdicts)
    worse = sum(_is_worse(each) and not each["broken_guards"] for each in verdicts)
    level = len(verdicts) - broken - worse
    kinds = {"scored clearly worse": worse, "broke a guard": broken, "scored about the same": level}
    told = [f"{count:,} {kind}" for kind, count in kinds.items() if count]
    if len(told) == 1:
        told = [f"{'It' if len(verdicts) == 1 else 'Each'} {max(kinds, key=kinds.__getitem__)}"]
    why, start, rate = f"{', and '.join(told)}.", run.held_out(0), run.recipe.train.learning_rate
    assert start
    bounds = reward_range(run.recipe.evaluation_rewards) if run.state.measure == "reward" else None
    if bounds and start["reward"] == bounds[1]:
        return why, "The starting model has the top reward on every held-out prompt already. Use harder ones."
    if bounds and all(each["reward"] == bounds[0] for each in (start, *(each["eval"] for each in run.checkpoints))):
        return why, "Every held-out response has the lowest reward. Use easier prompts, or check the reward."
    if broken > max(worse, level):
        return why, _GUARD_ADVICE
    if not rate:
        return why, "train.learning_rate is 0, so training changes nothing. Raise it."
    if worse >= level:
        return why, f"Lower train.learning_rate, which is {rate:g}."
    length = "train.epochs" if run.recipe.generate.by == "data" else "iterations"
    prompts = counted(start["prompts"], "held-out prompt")
    return why, f"Raise {length} or train.learning_rate. A small gain may also need more than {prompts} to show."


def _less_training(run: Overview) -> str:
    return "train.learning_rate" + " or train.epochs" * (run.recipe.train.epochs > 1)


def _overfitting(run: Overview) -> Check | None:
    """No training is undone under `generate.by: data`, so the last checkpoint may be far from the best."""
    if not (run.recipe.generate.by == "data" and run.state.best and run.checkpoints):
        return None
    last = run.checkpoints[-1]
    if last["gate"]["gain"] >= 0 or last["gate"]["within_noise"]:
        return None
    finding = f"The held-out {run.state.measure} of iteration {last['index']} is clearly worse than the best's."
    advice = f"An export gives the best, not the last. Lower {_less_training(run)}, or add data."
    return Check("Overfitting", finding, "Later training made the model worse", advice)


def _is_worse(gate: Status) -> bool:
    """Under `gate: improve` ties are rejected too, which is no fault. Of a partial one, only the verdict counts."""
    if gate["partial"]:
        return not (gate["accepted"] or gate["broken_guards"])
    return bool(gate["interval"][1] < 0 or gate["more_unscored"])


def _guards(run: Overview) -> Check | None:
    broken = [each for each in run.checkpoints if each["gate"]["broken_guards"]]
    if not broken:
        return Check("Guards", "No checkpoint broke one.") if run.status["guards"] and run.checkpoints else None
    last = broken[-1]
    finding = f"{counted(len(broken), 'checkpoint')} broke a guard."
    finding += f" At iteration {last['index']}, {words.broken_guards(last['gate'])}."
    if last is not run.checkpoints[-1]:
        return Check("Guards", finding)
    return Check("Guards", finding, "The last checkpoint broke a guard", _GUARD_ADVICE)


def _gain(run: Overview) -> Check | None:
    if (gain := run.gains["eval"]) is None:
        return None
    finding = f"On held-out prompts, the best model's gain over the starting model is {words.with_interval(gain)}."
    if not gain["within_noise"]:
        return Check("Gain", finding)
    finding += f" On {counted(gain['prompts'], 'prompt')}, a model that is no better could lead by that much"
    finding += ", although the interval leaves out zero." if gain["interval"][0] > 0 else "."
    advice = "Do not count on it being better. Evaluate on more prompts, or train more."
    return Check("Gain", finding, "The gain is within noise", advice)


def _sources(run: Overview) -> Check | None:
    if fallen := falls_by_source(run.status, run.state.best):
        advice = "A gain elsewhere can hide this from the gate. Train on such prompts too, or set evaluate.guards."
        return Check("Sources", " ".join(fallen), "A source got worse", advice)
    if run.gains["eval"] and run.best and len(run.best["sources"]) > 1:
        return Check("Sources", "None is clearly worse than at the start, beyond what a guard allows.")
    return None


def _test(run: Overview) -> Check | None:
    start, best = run.status["test"]["baseline"], run.status["test"]["best"]
    if not (run.state.best and start and best):
        return None
    before, after = (words.number(figure(each)) for each in (start, best))
    finding = f"On the test prompts, the {run.state.measure} went from {before} to {after}."
    if gain := run.gains["test"]:
        finding += " The fall is" if run.state.measure == "loss" else " The difference is"
        finding += f" {words.with_interval(gain)}{', which is within noise' * gain['within_noise']}."
    if not words.is_unconfirmed(run.status):
        return Check("Test", finding)
    advice = "The best checkpoint may have won by chance, or by fitting the gate's prompts. Use more prompts for both."
    return Check("Test", finding, "The test data does not confirm the gain", advice)


def _overlap(run: Overview) -> Check | None:
    if not (run.overlap and run.overlap.shared):
        return None
    advice = f"The best checkpoint was chosen on those, so they flatter its test {run.state.measure}. "
    advice += "Test on other prompts."
    return Check("Test prompts", f"{run.overlap}.", "The test is not independent of the gate", advice)


def _solved(run: Overview) -> bool:
    late = run.periods.late
    if not late or not late.rewards:
        return False
    top = max(late.rewards)
    return top >= run.recipe.evaluate.pass_reward - late.step and late.rewards[top] >= SOLVED * late.rewards.total()
