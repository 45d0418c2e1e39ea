"""What the model is shown under the recipe's templates, and how long it may go on."""

import pytest
import torch

from ratchet import InputError
from ratchet.engines.transformers.engine import TransformersEngine
from ratchet.generate.stage import generate
from ratchet.models.chat import ChatFormat
from ratchet.models.device import Placement
from ratchet.models.locate import locate_model
from tests.support import models
from tests.support.data import draw, settings

THINKS = "{{ messages[-1].content }}{{ tools | tojson if tools }}{{ '<think>' if enable_thinking is not false }}"


@pytest.fixture
def chat(tiny_model):
    return lambda *overrides: ChatFormat(locate_model(str(tiny_model)), settings(*overrides))


def test_a_custom_template_gets_its_arguments_as_values_and_the_rows_tools(chat, tmp_path):
    custom = f"data.chat_template={THINKS}"
    assert chat(custom).render(draw("Q")).text == "Q<think>"
    assert chat(custom, "data.chat_template_args={enable_thinking: false}").render(draw("Q")).text == "Q"
    assert chat(custom).render(draw("Q", tools=[{"name": "add"}])).text == 'Q[{"name": "add"}]<think>'
    chat(custom).save(tmp_path)
    assert (tmp_path / "chat_template.jinja").read_text() == THINKS


def test_a_template_that_is_not_jinja_is_named_at_once(chat):
    with pytest.raises(InputError, match="chat template is not Jinja: line 1"):
        chat("data.chat_template={% for %}")


def test_a_text_template_takes_the_prompt_as_text_and_gets_one_start_token(chat):
    plain = chat("data.template=Q: {prompt}\nA: {x}", "generate.prompt_suffix= So")
    assert plain.decode(plain.prompt_ids(draw("{prompt} {0}"))) == "<s>Q: {prompt} {0}\nA: {x} So"


def test_prompts_can_be_truncated_and_answers_limited_by_the_total(chat):
    recipe = settings(generate={"n": 1, "max_prompt_tokens": 12, "truncate_prompts": True, "max_total_tokens": 15})
    plain, model = chat("data.format=plain"), models.random_model()
    plain.end_ids = []
    engine = TransformersEngine(model, plain, Placement(torch.device("cpu"), torch.float32), recipe)
    [outcome] = generate([[draw("abc"), draw("abcdefghijklmnop", 1)]], engine, plain, recipe.generate, 0)
    found = [(plain.decode(s.prompt_token_ids), s.prompt_truncated, len(s.token_ids)) for s in outcome.kept]
    assert found == [("<s>abc", False, 11), ("<s>abcdefghijk", True, 3)]
    assert outcome.kept[1].rendered == "abcdefghijklmnop"
