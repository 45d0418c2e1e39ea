"""Sampler and trainer against transformers' own way of showing a model images."""

import io

import pytest
import torch
from PIL import ExifTags
from PIL import Image as Pillow

from ratchet import InputError
from ratchet.engines.transformers.engine import TransformersEngine
from ratchet.generate.stage import generate, preview
from ratchet.models import vision as seeing
from ratchet.models.chat import ChatFormat
from ratchet.models.device import Placement
from ratchet.models.load import load_weights
from ratchet.models.locate import locate_model
from ratchet.recipe.generate import Sampling
from ratchet.train.examples import to_examples
from ratchet.train.logprobs import response_logprobs
from ratchet.train.model import for_training
from tests.support import vision
from tests.support.data import draw, settings
from tests.support.vision import SQUARE, TALL, WIDE

CPU = Placement(torch.device("cpu"), torch.float32)
DRAWS = [
    draw("What is it?", 0, images=[WIDE]),
    draw("No picture here", 1),
    draw("Is <image2> like <image1>?", 2, images=[TALL, SQUARE]),
    draw("What is it?", 3, images=[SQUARE]),
]


class Seer:
    def __init__(self, folder, *overrides):
        self.folder, self.recipe = locate_model(str(folder)), settings(*overrides)
        self.chat = ChatFormat(self.folder, self.recipe)
        self.model = for_training(self.load(), self.chat, self.recipe)

    def load(self):
        return load_weights(self.chat.auto_class, self.folder, torch.float32, False)

    def sample(self, draws=DRAWS, **sampling):
        engine = TransformersEngine(self.model, self.chat, CPU, self.recipe)
        [outcome] = generate([draws], engine, self.chat, Sampling(**{"n": 2, "max_new_tokens": 5} | sampling), 0)
        return outcome

    def in_training(self, samples):
        examples, dropped = to_examples(samples, self.chat)
        assert not dropped
        return [each.tolist() for each in response_logprobs(self.model, examples, CPU.device)]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {kind: vision.save(kind, tmp_path_factory.mktemp(kind)) for kind in vision.KINDS}


@pytest.mark.parametrize("kind", vision.KINDS)
@pytest.mark.slow
def test_a_mixed_batch_is_sampled_and_trained_as_transformers_sees_each_row_alone(folders, kind):
    seer = Seer(folders[kind], "train.freeze_vision=false")
    samples, plain = seer.sample().kept, seer.load()
    assert len(samples) == 8
    for each, trained in zip(samples, seer.in_training(samples), strict=True):
        rendered = seer.chat.render(each)
        pictures = [[Pillow.open(io.BytesIO(image.read())) for image in rendered.images]] if each.images else None
        inputs = seer.chat.images._processor(text=[rendered.text], images=pictures, add_special_tokens=False)
        assert list(inputs["input_ids"][0]) == each.prompt_token_ids
        steps = iter(each.token_ids)
        output = plain.generate(
            **inputs.convert_to_tensors("pt"),
            max_new_tokens=len(each.token_ids),
            prefix_allowed_tokens_fn=lambda *_, steps=steps: [next(steps)],
            output_logits=True,
            return_dict_in_generate=True,
        )
        expected = [step[0].log_softmax(-1)[id].item() for step, id in zip(output.logits, each.token_ids, strict=True)]
        assert each.logprobs == pytest.approx(expected, abs=2e-4)
        assert trained == pytest.approx(expected, abs=2e-4)
    first, last = seer.sample([DRAWS[0], DRAWS[3]], n=1, temperature=0).kept
    assert abs(first.logprobs[0] - last.logprobs[0]) > 1e-3  # the same text, with another image


@pytest.mark.parametrize("kind", ["idefics3", "qwen3_vl", "gemma3"])
def test_a_placeholder_that_is_sampled_or_typed_is_an_ordinary_token_to_both(folders, kind):
    seer = Seer(folders[kind])
    favour = torch.zeros(272).index_fill(0, torch.tensor(vision.PLACEHOLDER), 6)
    seer.model.lm_head.register_forward_hook(lambda module, inputs, logits: logits + favour)
    typed = draw(f"What does {seer.chat.decode([vision.PLACEHOLDER])} mean?", 4)
    samples = seer.sample([typed, *DRAWS]).kept
    assert any(vision.PLACEHOLDER in each.token_ids[:-1] for each in samples if each.images)
    for each, trained in zip(samples, seer.in_training(samples), strict=True):
        assert trained == pytest.approx(each.logprobs, abs=2e-4)


@pytest.mark.parametrize(("frozen", "encoded"), [(True, 4), (False, 8)])
def test_a_prompts_images_are_processed_and_encoded_once_for_all_its_answers(folders, monkeypatch, frozen, encoded):
    seer, processed, tiles = Seer(folders["llava"], "generate.batch_size=3", f"train.freeze_vision={frozen}"), [], []
    process = seer.chat.images._process
    monkeypatch.setattr(seer.chat.images, "_process", lambda *given: processed.append(given) or process(*given))
    tower = seeing.core_of(seer.model).multi_modal_projector
    tower.register_forward_hook(lambda module, inputs, output: tiles.append(len(output)))
    samples = seer.sample(n=8).kept
    assert sum(tiles) == 4
    seer.in_training(samples)
    assert sum(tiles) == encoded and len(processed) == 3


def test_images_go_where_their_marks_are_and_else_before_the_first_question(folders):
    chat = Seer(folders["llava"]).chat

    def shown(prompt, *images):
        rendered = chat.render(draw(prompt, images=list(images)))
        return rendered.text.removeprefix("<s><turn>").removesuffix("<end><turn>a:"), rendered.images

    assert shown("A<image2>B<image1>C<image2>", WIDE, TALL) == ("u:A<image>B<image>C<image>", [TALL, WIDE, TALL])
    assert shown("<image> or <image>?", WIDE, TALL) == ("u:<image> or <image>?", [WIDE, TALL])
    assert shown("Which?", WIDE, TALL) == ("u:<image><image>Which?", [WIDE, TALL])
    turns = [{"role": "system", "content": "S"}, {"role": "user", "content": "Q"}]
    assert shown(turns, WIDE) == ("s:S<end><turn>u:<image>Q", [WIDE])
    assert shown("Tag <image1>") == ("u:Tag <image1>", [])


def test_a_prompt_that_its_images_make_too_long_or_a_broken_image_costs_only_its_own_answers(folders):
    seer = Seer(folders["llava"])
    draws = [draw("Q", number, images=[vision.image(vision.noise(number))]) for number in range(10)]
    expected = {each.draw: each.token_ids for each in seer.sample(draws, n=1).kept if each.draw not in (3, 7)}
    draws[3] = draw("Q", 3, images=[WIDE] * 3)
    draws[7] = draw("Q", 7, images=[vision.image(vision.noise(7)[:200])])
    outcome = seer.sample(draws, n=1, max_prompt_tokens=50, truncate_prompts=True)
    assert [(each.draw, each.reason) for each in outcome.dropped] == [(3, "prompt_too_long"), (7, "image_unreadable")]
    assert {each.draw: each.token_ids for each in outcome.kept} == expected


def test_an_image_is_seen_as_a_viewer_shows_it(folders):
    chat = Seer(folders["qwen2_vl"]).chat

    def pixels(picture, **options):
        picture.save(file := io.BytesIO(), "PNG", **options)
        return chat.process(chat.render(draw(images=[vision.image(file.getvalue())]))).pixels["pixel_values"]

    upright, exif = Pillow.open(io.BytesIO(WIDE.read())), Pillow.Exif()
    exif[ExifTags.Base.Orientation] = 6
    assert torch.equal(pixels(upright.rotate(90, expand=True), exif=exif), pixels(upright))
    white = pixels(Pillow.new("RGB", (16, 16), "white"))
    for picture in (Pillow.new("RGBA", (16, 16), (0, 0, 0, 0)), Pillow.new("1", (16, 16), 1)):
        assert torch.equal(pixels(picture), white)
    assert torch.equal(pixels(Pillow.new("I;16", (16, 16), 128 * 256)), pixels(Pillow.new("L", (16, 16), 128)))
    assert pixels(Pillow.new("RGB", (40, 3), "white")).unique().tolist() == white.unique().tolist()


def test_the_image_processor_takes_the_recipes_settings_and_no_unknown_ones(folders):
    def tokens(*overrides):
        return Seer(folders["idefics3"], *overrides).chat.prompt_ids(DRAWS[0]).count(vision.PLACEHOLDER)

    assert (tokens(), tokens("image_processor={do_image_splitting: false}")) == (12, 4)
    with pytest.raises(InputError, match="Did you mean 'do_image_splitting'"):
        tokens("image_processor={image_splitting: false}")


def test_a_text_model_refuses_images_rather_than_answer_without_them(tiny_model):
    with pytest.raises(InputError, match=r"s:0 has images, and .* takes only text"):
        preview(DRAWS[::-1][-2:], ChatFormat(locate_model(str(tiny_model)), settings()), Sampling(max_new_tokens=4))
