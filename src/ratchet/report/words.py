"""Status in words, for log lines and table cells."""

from collections.abc import Mapping, Sequence

from ratchet.progress import tally
from ratchet.report.origin import shareable
from ratchet.report.status import Status, figure, held_out, measure_in, merit_in
from ratchet.report.text import counted, one_line
from ratchet.store.entries import Split

_TRAINING_FIGURES = ("entropy", "margin", "accuracy", "kl", "teacher_kl", "clipped")
SPLIT_NAMES: dict[Split, str] = {"eval": "held-out", "test": "test"}
OUTDATED = (
    "* Measured in an earlier way: with other prompts, rewards or sampling than the run has now. "
    "Do not compare these figures with the others."
)
PARTIAL = (
    "~ Partial: evaluation stopped as soon as the verdict was clear. "
    "These figures cover only some of the prompts, so do not compare them with the others."
)
NOT_UNDONE = "Training goes on through all of the data, whatever the gate says. The gate only chooses the best."
_MEANINGS = {
    "reward": "",
    "loss": "The held-out loss is the mean of the rows' losses per token. Lower is better: a gain is a fall in it.",
    "accuracy": "The held-out accuracy is the share of pairs that are ranked rightly. A tie counts as half.",
}


def meaning(status: Status) -> str:
    """Of the held-out figure, unless that is a reward."""
    if status["measure"] == "loss" and status["by"] != "data":
        return (
            "The held-out loss estimates the divergence from the teacher, per sampled token. Lower is better: a gain "
            "is a fall in it."
        )
    return _MEANINGS[status["measure"]]


def teachers_tokens(stages: Sequence[Status]) -> str:
    """Of some generate stages. Empty unless a teacher wrote their responses."""
    if not (used := [each["teacher"] for each in stages if "teacher" in each]):
        return ""
    read, wrote, uncounted = (sum(each[name] for each in used) for name in used[0])
    lacking = f", not counting {uncounted:,} replies that came with no usage" if uncounted else ""
    return f"read {read:,} tokens and wrote {wrote:,}{lacking}"


def highest(status: Status) -> str:
    return "lowest held-out loss" if status["measure"] == "loss" else f"highest held-out {status['measure']}"


def fell(measure: str) -> str:
    """Got worse."""
    return "rose" if measure == "loss" else "fell"


def number(value: float | None, form: str = ".3f") -> str:
    return "-" if value is None else format(value, form if abs(value) < 1e12 else ".3g")


def interval(figures: Status) -> str:
    return "{:.2f} to {:.2f}".format(*figures["interval"]) if figures["interval"] else "-"


def mark(status: Status, iteration: int) -> str:
    """What follows a held-out reward. `OUTDATED` and `PARTIAL` are its footnotes."""
    figures = held_out(status, iteration)
    return "*" * (iteration in status["outdated"]) + "~" * bool(figures and figures["partial"])


def proof(gate: Status) -> str:
    """Empty if that goes without saying. A verdict from before the test existed can only be within noise."""
    if not gate["assessed"]:
        return "within noise" if gate["best"] and gate["within_noise"] else ""
    if gate["proven"]:
        return "proven"
    return "not proven" if gate["accepted"] or (gate["gain"] > 0 and not gate["broken_guards"]) else ""


def is_doubtful(gate: Status) -> bool:
    """Whether a checkpoint may have become best by luck."""
    return bool(gate["best"] and not gate["proven"] and proof(gate))


def gate_of(status: Status, iteration: int) -> Status | None:
    return status["iterations"][iteration - 1]["gate"] if iteration else None


def certainty(status: Status) -> str:
    """A sentence on whether best is better than the best before it."""
    if not ((gate := gate_of(status, status["best"])) and proof(gate)):
        return ""
    told = f"Its gain over {model(gate['against'])} ({gate['gain']:+.3f}) is"
    if gate["proven"]:
        return f"{told} proven."
    doubt = "within noise, so it may be no better" if gate["within_noise"] else "not proven"
    return f"{told} {doubt}.{_to_settle(gate)}"


def unproven_leader(status: Status) -> int | None:
    """The checkpoint with the highest held-out reward, if the gate has not made it best."""
    leader: int = status["leader"]
    return leader if leader not in (0, status["best"], *status["outdated"]) else None


def lead(status: Status) -> str:
    """Sentences on that checkpoint."""
    if not ((leader := unproven_leader(status)) and (gate := gate_of(status, leader))):
        return ""
    gain = f"its gain over {model(gate['against'])} ({gate['gain']:+.3f})"
    return f"Iteration {leader} has the {highest(status)}, but {gain} is not proven.{_to_settle(gate)}"


def leader_export(status: Status) -> list[str]:
    """The arguments of the command that exports it, if it is still stored."""
    if not (leader := unproven_leader(status)) or status["iterations"][leader - 1]["pruned"]:
        return []
    return ["export", status["run"], "--iteration", str(leader), "--to", f"{status['run']}-{leader}"]


def job_export(job: Status) -> list[str]:
    """The arguments of the command that exports its best model. After a setback, that needs the iteration."""
    by_number = ["--iteration", str(job["best"]["iteration"])] if job["best"]["setbacks"] else []
    return ["export", job["run"], *by_number, "--to", f"{job['run']}-best"]


def _to_settle(gate: Status) -> str:
    more = gate["more_prompts"]
    return f" About {counted(more, 'more held-out prompt')} would settle it." if more else ""


def clipping(status: Status) -> str:
    clips = [each["gate"]["clip"] for each in status["iterations"] if each["gate"]]
    if not (clips and clips[-1]):
        return ""
    return (
        f"The {status['measure']} has no known bounds, so the gate's test clips each prompt's difference at "
        f"{clips[-1]:g}."
    )


def broken_guards(gate: Status) -> str:
    return ", ".join(
        f"{'the loss on ' * (gate['measure'] == 'loss')}'{one_line(each['source'])}' {fell(gate['measure'])} by "
        f"{each['drop']:.3f}, over its limit of {each['max_drop']:g}"
        for each in gate["broken_guards"]
    )


def with_interval(gain: Status) -> str:
    low, high = gain["interval"]
    return f"{gain['mean']:+z.3f} (95% interval {low:+z.3f} to {high:+z.3f})"


def gain_line(status: Status) -> str:
    """A sentence on the gain over the starting model, on the test prompts if they have one."""
    gains = status["gain"] or {}
    for split, name in reversed(SPLIT_NAMES.items()):
        if gain := gains.get(split):
            prompts = counted(gain["prompts"], f"{name} prompt")
            noise = ", which is within noise" * gain["within_noise"]
            lost = " Other stored scores are damaged." * gains["damaged"]
            of = {"loss": ", as a fall in loss,", "accuracy": ", in accuracy,"}.get(status["measure"], "")
            return f"The gain over the starting model{of} is {with_interval(gain)} on {prompts}{noise}.{lost}"
    return "The gain over the starting model is unknown: its stored scores are damaged." if gains.get("damaged") else ""


def is_unconfirmed(status: Status) -> bool:
    """Whether best has been tested, and was not clearly better than the starting model."""
    if gain := status["gain"] and status["gain"]["test"]:
        return bool(gain["mean"] <= 0 or gain["within_noise"])
    start, best = (merit_in(status["test"][each]) for each in ("baseline", "best"))
    has_both = status["best"] and status["test"]["baseline"] and status["test"]["best"]
    return bool(has_both and (start is None or best is None or best <= start))


def model(iteration: int) -> str:
    return f"iteration {iteration}" if iteration else "the starting model"


def outcome(gate: Status) -> str:
    if gate["broken_guards"] and not gate["accepted"]:
        return "rejected by a guard"
    if gate["measure"] != "reward" and not (gate["best"] or gate["leads"]):
        return "held back by a guard" if gate["broken_guards"] else "not best"
    return "new best" if gate["best"] else "leads" if gate["leads"] else "accepted" if gate["accepted"] else "rejected"


def grounds(gate: Status) -> list[str]:
    """All that a verdict rests on, but for the gain and the guards."""
    stopped = f"stopped after {counted(gate['prompts'], 'prompt')}" * gate["partial"]
    return [each for each in ("more unscored" if gate["more_unscored"] else proof(gate), stopped) if each]


def verdict(iteration: Status, name_sources: bool = True) -> str:
    if gate := iteration["gate"]:
        why = ", ".join([f"{gate['gain']:+z.3f}"] * (not gate["more_unscored"]) + grounds(gate))
        guards = f": {broken_guards(gate)}" if gate["broken_guards"] and name_sources else ""
        return f"{outcome(gate)} ({why}){', pruned' * iteration['pruned']}{guards}"
    if iteration["stages"]["evaluate"]["state"] != "skipped":
        return "unfinished"
    return "nothing to train on" if iteration["stages"]["train"]["state"] == "skipped" else "no checkpoint"


def figures_line(figures: Status) -> str:
    unscored = f", {figures['unscored']:,} unscored" if figures["unscored"] else ""
    measure = measure_in(figures)
    finished = f", {figures['finished']:.0%} finished" * (measure == "reward")
    name = f"partial {measure}" if figures.get("partial") else measure
    return f"{name} {number(figure(figures))} ({interval(figures)}){finished}{unscored}"


def worth_showing(rewards: Mapping[str, float] | None) -> Mapping[str, float]:
    """A lone score says no more than the reward does."""
    return rewards if rewards and len(rewards) > 1 else {}


def named(rewards: Mapping[str, float] | None) -> str:
    """What follows a mean reward."""
    means = [f"{one_line(name)} {number(mean)}" for name, mean in worth_showing(rewards).items()]
    return f" ({', '.join(means)})" if means else ""


def stage_line(iteration: Status, name: str) -> str:
    """What a stage did, without its time."""
    stage = iteration["stages"][name]
    rows, dropped = f"{stage['rows']:,}", f"; dropped {tally(stage['dropped'])}" if stage["dropped"] else ""
    if stage["state"] in ("pending", "skipped"):
        return stage.get("reason", stage["state"])
    match name:
        case "blend":
            return f"{rows} prompts"
        case "generate" if stage["tokens"] is None:
            return f"{rows} responses from the rows"
        case "score" if stage["reward"] is None and not stage["unscored"] and stage["rows"]:
            return "no rewards to score them with"
        case "generate" if "teacher" in stage:
            finished = number(stage["finished"], ".0%")
            return f"{rows} responses, {finished} finished{dropped}; the teacher {teachers_tokens([stage])}"
        case "generate":
            by = f" by {' and '.join(map(model, stage['sampled_by']))}" if stage.get("ahead") else ""
            finished = number(stage["finished"], ".0%")
            return f"{rows} responses{by}, {stage['tokens']:,} tokens, {finished} finished{dropped}"
        case "score":
            unscored = f", {stage['unscored']:,} unscored" if stage["unscored"] else ""
            shares = "; groups {all_right:.0%} all right, {mixed:.0%} mixed, {all_wrong:.0%} all wrong"
            # Rewards that vary and never pass are on some other scale than right and wrong.
            has_meaning = stage["groups"] and not (stage["groups"]["all_wrong"] == 1 and stage["deviation"])
            groups = shares.format(**stage["groups"]) if has_meaning else ""
            return f"mean reward {number(stage['reward'])}{named(stage['rewards'])}{unscored}{groups}"
        case "select":
            pairs = f" in {stage['pairs']:,} pairs" if stage["pairs"] else ""
            return f"kept {rows}{pairs}{dropped}"
        case "train":
            shown = [f"{name} {value:.3g}" for name, value in stage["figures"].items() if name in _TRAINING_FIGURES]
            means = ", ".join([f"mean loss {number(stage['loss'], 'z.3f')}", *shown])
            alone = " from select.fixed alone" if stage.get("fixed_only") else ""
            return f"{rows} examples{alone}, {means}{dropped}{_buffer(stage['buffer']) if 'buffer' in stage else ''}"
    return (
        f"{figures_line(iteration['eval'])}: {verdict(iteration)}" if iteration["eval"] else f"{rows} responses so far"
    )


def _buffer(buffer: Status) -> str:
    dropped = f", dropped {tally(buffer['dropped'])}" if buffer["dropped"] else ""
    return f"; {buffer['from_buffer']} of {buffer['groups']} groups from the buffer, {buffer['waiting']} wait{dropped}"


def start(status: Status) -> str:
    """A run's starting model. Another run's is given with its iteration."""
    references = (
        each for each in status["references"] if (each["location"], each["use"]) == (status["model"], "model")
    )
    return next((f"{each['run']}@{each['iteration']}" for each in references), shareable(status["model"]))


def job_gain(job: Status) -> str:
    if not (best := job["best"]) or None in (best["held_out_at_start"], best["held_out"]):
        return ""
    before, after = number(best["held_out_at_start"]), number(best["held_out"])
    return f"Over the whole job, the held-out {best['measure']} went from {before} to {after}."
