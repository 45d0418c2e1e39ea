"""The model as each side is given it."""

import tempfile

from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.peers.bench import MODEL
from ratchet.engines.transformers.engine import TransformersEngine
from ratchet.generate.stage import generate
from ratchet.models import products
from ratchet.models.chat import ChatFormat
from ratchet.models.device import choose_placement
from ratchet.models.locate import locate_model
from ratchet.recipe import Recipe
from ratchet.records import Draw


def plain_model(precision="float32"):
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=precision)


def multiply_with(kernel):
    products.USES_ONEDNN &= kernel != "blas"


def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL, padding_side="left")


def trl_settings(bench):
    """Both sides update float32 weights. TRL's default of recomputed activations would cost it dearly."""
    return {
        "output_dir": tempfile.mkdtemp(dir=bench.folder),
        "use_cpu": True,
        "bf16": bench.precision == "bfloat16",
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        "lr_scheduler_type": "constant",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def embedded_sampler(model, **sampling):
    """A function from conversations to their samples, with Ratchet's embedded engine."""
    precision = str(model.dtype).removeprefix("torch.")
    recipe = Recipe.model_validate({"device": "cpu", "precision": precision, "generate": sampling})
    chat = ChatFormat(locate_model(MODEL), recipe)
    engine = TransformersEngine(model, chat, choose_placement(recipe), recipe)

    def sample(chats):
        draws = [Draw(prompt_id=str(index), source="", prompt=each, draw=index) for index, each in enumerate(chats)]
        [outcome] = generate([draws], engine, chat, recipe.generate, seed=0)
        return outcome.kept

    return sample
