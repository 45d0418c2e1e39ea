"""What a chat template takes for today, and what it is given and does not show."""

import pickle
from datetime import datetime

import pytest
from transformers import AutoModelForSequenceClassification

from ratchet.generate.stage import preview
from ratchet.models.chat import ChatFormat
from ratchet.models.locate import locate_model
from ratchet.recipe.rewards import JudgeReward, ModelReward
from ratchet.roles import build
from tests.support import models
from tests.support.data import draw, sample, settings

DATED = "{{ strftime_now('%d %b %Y') }}" + models.TEMPLATE
TOOLS = [{"type": "function", "function": {"name": "add"}}]
SYSTEM = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Q"}]
CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {}}}]}
ONLY_USER = "{% for m in messages if m.role in ('user', 'assistant') %}{{ m.content }}{% endfor %}"


def started(day):
    recipe = settings(device="cpu")
    recipe._clock = datetime(2001, 2, day)
    return pickle.loads(pickle.dumps(recipe))


def test_a_template_writes_the_day_on_which_the_run_began_and_is_exported_as_it_was(tmp_path):
    folder = locate_model(str(models.save(models.random_model(), tmp_path / "dated", DATED)))
    first, second = ChatFormat(folder, started(3)), ChatFormat(folder, started(4))
    assert [chat.render(draw()).text[:11] for chat in (first, second)] == ["03 Feb 2001", "04 Feb 2001"]
    first.save(tmp_path)
    assert (tmp_path / "chat_template.jinja").read_text() == DATED
    assert "2001" not in first.tokenizer.apply_chat_template(draw().messages, tokenize=False)

    judge = build.reward(JudgeReward(kind="judge", model=folder.name), folder, started(3))
    assert judge._chat.render(draw()).text.startswith("03 Feb 2001")


def test_a_reward_model_reads_that_day_too(tmp_path):
    model = models.random_model(auto_class=AutoModelForSequenceClassification, num_labels=1, initializer_range=0.3)
    scores = []
    for name, template in {"dated": DATED, "fixed": "03 Feb 2001" + models.TEMPLATE}.items():
        folder = locate_model(str(models.save(model, tmp_path / name, template)))
        reward = build.reward(ModelReward(kind="model", model=folder.name), folder, started(3))
        reward.prepare(True)
        scores += [score.value for score in reward.score([sample()])]
    assert scores[0] == scores[1]


def warnings(model, prompt, **sections):
    recipe = settings(generate={"max_new_tokens": 4}, **sections)
    return preview([draw(), prompt], ChatFormat(locate_model(str(model)), recipe), recipe.generate).warnings


@pytest.mark.parametrize(
    ("prompt", "sections", "warning"),
    [
        (draw("add", tools=TOOLS), {}, "tools"),
        (draw(SYSTEM), {"data": {"chat_template": ONLY_USER}}, "'system'"),
        (draw([SYSTEM[1], CALL, {"role": "tool", "content": "3"}]), {}, "tool calls"),
        (draw([SYSTEM[1], {"role": "tool", "content": "3"}]), {"data": {"chat_template": ONLY_USER}}, "'tool'"),
        (draw(), {"data": {"chat_template_args": {"enable_thinking": False}}}, "enable_thinking"),
        (draw(), {"data": {"template": "Q: {prompt}"}}, "data.template turns"),
        (draw(), {"image_processor": {"max_pixels": 9}}, "image_processor"),
        (draw(), {"train": {"freeze_vision": False}}, "freeze_vision"),
    ],
)
def test_what_the_model_is_not_shown_gets_a_warning(tiny_model, prompt, sections, warning):
    [found] = warnings(tiny_model, prompt, **sections)
    assert warning in found


def test_what_is_shown_gets_none(tiny_model):
    shows = "{{ tools | tojson }}{{ messages | tojson }}{{ 'hm' if enable_thinking }}"
    data = {"chat_template": shows, "chat_template_args": {"enable_thinking": False}}
    assert warnings(tiny_model, draw([*SYSTEM, CALL, {"role": "tool", "content": "3"}], tools=TOOLS), data=data) == []
    assert warnings(tiny_model, draw(SYSTEM), data={"template": "Q: {prompt}", "format": "plain"}) == []


def test_arguments_for_a_template_that_the_model_lacks_get_a_warning(tmp_path):
    base = models.save(models.random_model(), tmp_path, template=None)
    [found] = warnings(base, draw(), data={"chat_template_args": {"enable_thinking": False}})
    assert "no chat template" in found
