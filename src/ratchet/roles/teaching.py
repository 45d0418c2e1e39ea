"""Whether a recipe's teacher has a job, and its engine's settings. The flow's process reads these too."""

from ratchet.recipe import Recipe
from ratchet.recipe.data import Data
from ratchet.recipe.generate import Generate
from ratchet.recipe.hardware import Vllm
from ratchet.recipe.teacher import Teacher
from ratchet.train.losses import needs_of


def distils(recipe: Recipe) -> bool:
    """Whether the loss reads the teacher's log-probs."""
    return recipe.teacher is not None and needs_of(recipe.train).needs_teacher


def teacher_of(recipe: Recipe) -> Teacher | None:
    """None if no stage uses it. It is then not fetched, placed or started."""
    return recipe.teacher if recipe.generate.by == "teacher" or distils(recipe) else None


def engine_recipe(recipe: Recipe, gpus: int) -> Recipe:
    """As the teacher's engine should see it. Of the student's settings, only those about this machine carry over."""
    teacher = recipe.teacher
    assert teacher
    vllm = Vllm(
        **recipe.generate.vllm.model_dump(include={"command", "start_timeout", "gpu_memory_utilization"}),
        **teacher.model_dump(include={"api_key_variable", "request_timeout"}),
        tensor_parallel_size=max(gpus, 1),
        args=teacher.vllm_args,
        concurrency=teacher.at_once,
    )
    if teacher.is_remote:
        vllm.served_model = teacher.model
        vllm.attach(teacher.url or "", teacher.api_key)
    generate = Generate(engine="vllm" if teacher.is_remote else teacher.engine, vllm=vllm, batch_size=teacher.at_once)
    data = Data(chat_template_args=teacher.chat_template_args)
    return recipe.model_copy(update={"data": data, "generate": generate})
