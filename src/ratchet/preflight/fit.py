"""Whether the selector, the loss and the sampling fit together, by what each class declares."""

import os
from collections.abc import Sequence
from functools import partial

from ratchet.errors import InputError
from ratchet.functions import Frozen
from ratchet.generate.teacher import teachers_sampling
from ratchet.history.fingerprints import with_frozen_functions
from ratchet.preflight.phases import ResolvedPhase, resolve_phases
from ratchet.preflight.teacher import require_teacher_to_fit
from ratchet.recipe import Recipe, load
from ratchet.recipe.base import is_code
from ratchet.recipe.fit import require_data_to_fit, require_episodes_to_fit
from ratchet.recipe.phases import in_phase, inherited, merged
from ratchet.roles import build
from ratchet.select.distilled import adds_rewards
from ratchet.select.stage import SELECTORS, traits_of
from ratchet.store.jobs import JobRecord
from ratchet.train.losses import LOSSES, needs_of
from ratchet.workers.worker import Worker


def load_recipe(recipe: str | os.PathLike[str], overrides: Sequence[str] = (), *, name: str | None = None) -> Recipe:
    """Load a recipe from a path, a URL, a shipped recipe's name or several lines of YAML.

    Each override is `a.b=value`. `name` is for a recipe that states none. Raises `InputError` for any mistake that
    shows without running the user's own code.
    """
    loaded = load.load_recipe(recipe, overrides, name=name)
    each = [load.load_settings(merged(inherited(loaded), phase), ()) for phase in loaded.phases] or [loaded]
    if any(is_code(one.train.loss) or is_code(one.select.method) for one in each):
        return loaded
    if loaded.phases:
        phases_of(loaded, loaded.name or "")
    else:
        require_fit(loaded)
    return loaded


def phases_of(recipe: Recipe, job: str, origin: JobRecord | None = None) -> list[ResolvedPhase]:
    """Each as the recipe of a run. `origin` says which phases a rerun has from its parent."""
    phases = resolve_phases(recipe, job, with_user_code, origin)
    for phase in phases:
        with in_phase(phase.name):
            require_fit(with_user_code(phase.recipe))
    return phases


def with_user_code(recipe: Recipe) -> Recipe:
    """A copy whose code is frozen, and whose classes have been asked in a worker what they declare."""
    recipe = with_frozen_functions(recipe)
    for location, settings in ((recipe.select.method, recipe.select), (recipe.train.loss, recipe.train)):
        if isinstance(location, Frozen):
            factory, patience = partial(build.declarations, settings), 60 * recipe.stuck_after_minutes
            worker = Worker(f"import of {location.file.name}", factory, stuck_after=patience)
            try:
                location.declared = worker.remote.model_copy()
            finally:
                worker.stop()
    return recipe


def require_fit(recipe: Recipe) -> None:
    method, loss, sampling = recipe.select.method, recipe.train.loss, recipe.generate
    selector, needs = traits_of(recipe.select), needs_of(recipe.train)
    require_a_total(recipe)
    require_episodes_to_fit(recipe)
    if needs.trains_reward_model and (sampling.by != "data" or recipe.score.rewards or recipe.evaluate.rewards):
        raise InputError(
            f"train.loss {loss} trains a reward model, which cannot write responses to be scored. Give it rows that "
            "hold pairs, with generate.by set to data and no rewards."
        )
    require_teacher_to_fit(recipe)
    if sampling.by == "data":
        require_data_to_fit(recipe)
        if needs.trains_on == "advantages":
            raise InputError(
                f"train.loss {loss} learns from the model's own samples, and generate.by: data gives responses or "
                "pairs. Choose a loss such as sft or dpo, or remove generate.by."
            )
        return
    needs_no_selector = needs.needs_teacher and not adds_rewards(recipe.select)
    if selector.gives != needs.trains_on and not needs_no_selector:
        policies = {name: each for name, each in LOSSES.items() if not each.trains_reward_model}
        losses = " or ".join(name for name, each in policies.items() if each.trains_on == selector.gives)
        methods = " or ".join(name for name, each in SELECTORS.items() if each.gives == needs.trains_on)
        raise InputError(
            f"train.loss {loss} trains on {needs.trains_on}, and select.method {method} gives {selector.gives}. "
            f"{_name(method)} needs the loss {losses}, and {_name(loss)} needs the method {methods}."
        )
    temperature = (teachers_sampling(recipe) if sampling.by == "teacher" else sampling).temperature
    if selector.compares and (sampling.n < 2 or temperature == 0):
        raise InputError(
            f"select.method {method} compares different responses to one prompt. Set generate.n to 2 or more, and "
            f"{'teacher' if sampling.by == 'teacher' else 'generate'}.temperature above 0."
        )
    if sampling.adaptive and not selector.drops_groups:
        raise InputError(
            f"generate.adaptive stops once a response is kept, and select.method {method} would keep any. "
            f"Remove it{', or set select.min_reward' * ('select.min_reward' in selector.reads)}."
        )
    reads_cap = "train.grpo.importance_cap".startswith(needs.reads)
    if sampling.lag and needs.trains_on == "advantages" and not needs.needs_sampler_logprobs:
        way_out = "Give train.grpo.importance_cap a number" if reads_cap else "Set needs_sampler_logprobs in its class"
        raise InputError(
            f"Under generate.ahead older weights write the responses, so the loss {loss} must weight them by the "
            f"sampler's probabilities. {way_out}, or remove generate.ahead."
        )
    if needs.needs_sampler_logprobs and sampling.reshaped_by:
        way_out = ", or accept the bias by setting train.grpo.importance_cap to null"
        raise InputError(
            f"The loss {loss} divides by the sampler's probabilities, and with generate.{sampling.reshaped_by[0]} "
            "tokens are drawn with others than those recorded. "
            f"Remove that setting{way_out * (reads_cap and not sampling.lag)}."
        )


def require_a_total(recipe: Recipe) -> None:
    """With one iteration, or one start, a stage's examples give it. So do the rows, if they hold the responses."""
    train = recipe.train
    is_known = train.total_steps or train.restart or recipe.iterations == 1 or recipe.generate.by == "data"
    if train.schedule != "constant" and not is_known:
        raise InputError(
            f"train.schedule {train.schedule} needs train.total_steps, because the steps of {recipe.iterations:,} "
            "iterations depend on what is sampled and kept. Each takes its examples times train.epochs over "
            "train.batch_size."
        )


def _name(setting: str) -> str:
    return setting.rpartition(":")[2]
