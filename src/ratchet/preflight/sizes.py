"""The estimate of `ratchet check`, from the models' configs, the device and the data's lengths."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from ratchet.estimate.roles import local_rewards
from ratchet.estimate.shortages import Capacity, shortages
from ratchet.estimate.total import Estimate, demand_of
from ratchet.estimate.work import Data, Facts, work_of
from ratchet.models.locate import ModelFolder
from ratchet.preflight.inputs import Inputs, locate_models, locate_teacher
from ratchet.recipe import Recipe
from ratchet.records import Preview
from ratchet.roles.teaching import teacher_of
from ratchet.runtime.launcher import on_one_machine
from ratchet.runtime.workers import Workers, start_workers
from ratchet.store.location import store_url
from ratchet.train.losses import needs_of


@dataclass(frozen=True)
class Sized:
    estimate: Estimate | None = None
    warnings: list[str] = field(default_factory=list)


def size_up(recipe: Recipe, facts: Facts | None, store: str | None, stored: int = 0) -> Sized:
    """`stored` is what a job's earlier phases put in the store."""
    if not facts:
        return Sized()
    capacity = Capacity.here(store_url(store))
    return Sized(demand_of(recipe, facts, capacity.gpus).estimate, list(shortages(recipe, facts, capacity, stored)))


def gather_facts(recipe: Recipe, models: Mapping[str, ModelFolder], workers: Workers, data: Data) -> Facts | None:
    """None if a model's size cannot be told."""
    trainer, teacher = workers.pool.trainer.remote, teacher_of(recipe)
    writes = {reward.model: reward.kind == "judge" for reward in local_rewards(recipe)}
    writes |= {teacher.model: True} if teacher and not teacher.is_remote else {}
    policy = trainer.shape(models[recipe.model], not needs_of(recipe.train).trains_reward_model)
    others = {name: shape for name in writes if (shape := trainer.shape(models[name], writes[name]))}
    return Facts(trainer.device(), policy, others, data) if policy and len(others) == len(writes) else None


def data_of(inputs: Inputs, previews: Mapping[str, Preview]) -> Data:
    """The lengths are those of each source's first rows."""
    training = [preview for key, preview in previews.items() if key.startswith("data.")]
    mean = fmean([each.mean_tokens for each in training], [len(pool.prompts) or 1 for pool in inputs.training])
    gate, test = (sum(len(pool.prompts) for pool in pools) for pools in inputs.held_out.values())
    return Data(mean, max(each.most_tokens for each in previews.values()), inputs.rows, gate, test)


def facts_before_data(recipe: Recipe, makers: Sequence[tuple[Recipe, Facts]]) -> Facts | None:
    """For a phase that reads what earlier ones keep, which is taken to be the most that they can."""
    works = [work_of(*maker) for maker in makers]
    data = replace(makers[-1][1].data, rows=sum(work.iterations * work.kept for work in works))
    if recipe.generate.by == "data":
        data = replace(data, mean_tokens=works[-1].tokens, most_tokens=max(work.longest for work in works))
    models = locate_models(recipe.model, local_rewards(recipe), {}, False) | locate_teacher(recipe, {}, False)
    with start_workers(on_one_machine(recipe), models, ["trainer"]) as workers:
        return gather_facts(recipe, models, workers, data)
