"""Images through a real vLLM that Ratchet starts."""

import io
from pathlib import Path

import pytest
from PIL import Image as Pillow
from transformers import AutoTokenizer

from ratchet import InputError
from ratchet.models.locate import locate_model
from ratchet.recipe.generate import Sampling
from ratchet.roles.sampler import Sampler
from ratchet.roles.trainer import Trainer
from ratchet.train.examples import to_examples
from ratchet.train.logprobs import response_logprobs
from ratchet.workers.lifetime import scratch_folder
from tests.support import vision, vllm
from tests.support.data import draw, settings
from tests.support.vision import SQUARE, TALL, WIDE

pytestmark = pytest.mark.slow


def test_vllm_sees_images_as_the_trainer_does_before_and_after_new_weights(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
    tokenizer = AutoTokenizer.from_pretrained(folder := vision.save("idefics3", tmp_path / "start"))
    # An answer that vLLM draws again without padding ids has log-probs that leave out their share, here 4 in 272.
    tokenizer.add_tokens([f"<spare{id}>" for id in range(len(tokenizer), 272)])
    tokenizer.save_pretrained(folder)
    start = locate_model(str(folder))
    Pillow.new("RGBA", (20, 20), (200, 0, 0, 90)).save(clear := io.BytesIO(), "PNG")
    draws = [
        draw("What is it?", 0, images=[WIDE]),
        draw("What is it?", 1, images=[vision.image(clear.getvalue())]),
        draw("No picture here", 2),
        draw("Is <image2> like <image1>?", 3, images=[TALL, SQUARE]),
    ]
    recipe = settings(
        device="cpu",
        image_processor={"do_image_splitting": False},
        generate={"engine": "vllm", "vllm": {"command": vllm.program()}},
        train={"freeze_vision": False, "learning_rate": 0.01},
    )
    trainer = Trainer(recipe, start, tmp_path)

    def sample_and_compare():
        [outcome] = sampler.sample([draws], Sampling(n=3, max_new_tokens=6), 0)
        examples, _ = to_examples(outcome.kept, trainer._chat)
        assert len(examples) == 12
        for each, ours in zip(outcome.kept, response_logprobs(trainer._backend.forward, examples, "cpu"), strict=True):
            assert each.logprobs == pytest.approx(ours.tolist(), abs=2e-3)
        return outcome.kept

    with scratch_folder() as scratch:
        sampler = Sampler(recipe, start, scratch, 1, False, True)
        try:
            sampler.load(start)
            trainer.begin(sample_and_compare(), 0, 0)
            trainer.step(0)
            trainer.save_model(Path("new").absolute())
            sampler.load(locate_model(str(Path("new").absolute())))
            sample_and_compare()

            # A CPU keeps its weights as it sleeps, so they are zeroed here, as a GPU's are lost.
            [server] = sampler._engine._servers
            sampler.park()
            server.zero_weights()
            sampler.unpark()
            sample_and_compare()
            assert "Asking again" not in caplog.text and "restarted" not in caplog.text

            sampler._chat.images._arguments.clear()  # as if the server had been started with other settings
            with pytest.raises(InputError, match="other tokens of a prompt's images"):
                list(sampler.sample([[draw("Again?", images=[WIDE])]], Sampling(n=1, max_new_tokens=2), 0))
        finally:
            sampler.close()
