"""What a teacher is shown in front of a prompt."""

import pytest

from ratchet.generate.teacher import as_shown, questions
from ratchet.models.parts import in_parts
from ratchet.recipe import load_settings
from ratchet.recipe.changes import changed_settings
from ratchet.recipe.teacher import Teacher
from ratchet.records import Draw, Image

EXAMPLES = [{"prompt": "1 + 1", "response": "It is 2."}]


def draw(prompt, **more):
    return Draw(prompt_id="a", source="", prompt=prompt, **more)


@pytest.mark.parametrize(("system", "opening"), [(None, ["Own."]), ("Other.", ["Other."]), ("", [])])
def test_examples_stand_between_the_system_message_and_the_prompt(system, opening):
    own = [{"role": "system", "content": "Own."}, {"role": "user", "content": "2 + 2"}]
    shown = as_shown(draw(own), Teacher(model="big", system=system, examples=EXAMPLES)).messages
    assert [each["content"] for each in shown] == [*opening, "1 + 1", "It is 2.", "2 + 2"]
    assert [each["role"] for each in shown[-3:]] == ["user", "assistant", "user"]
    assert len(own) == 2


@pytest.mark.parametrize("prompt", ["How many?", "In <image2> and <image1>?"])
def test_images_stay_with_the_prompt(prompt):
    asked = draw(prompt, images=[Image("a", bytes), Image("b", bytes)])
    messages, images = in_parts(as_shown(asked, Teacher(model="big", examples=EXAMPLES)))
    assert (messages[2:], images) == in_parts(asked)


def test_a_stored_reply_is_not_reused_under_other_examples():
    recipes = (load_settings({"teacher": {"model": "big", "examples": each}}, ()) for each in ([], EXAMPLES))
    assert len({questions([draw("2 + 2")], range(1), recipe, "")[0].key for recipe in recipes}) == 2


def test_a_resume_notices_changed_examples():
    def recipe(examples):
        return load_settings({"teacher": {"model": "big", "examples": examples}}, ())

    before = recipe(EXAMPLES)
    assert not changed_settings(before, recipe(EXAMPLES))
    assert list(changed_settings(before, recipe(EXAMPLES * 2))) == ["teacher.examples"]
    assert list(changed_settings(before, recipe([EXAMPLES[0] | {"response": "2"}]))) == ["teacher.examples.0.response"]
