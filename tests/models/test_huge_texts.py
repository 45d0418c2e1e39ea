"""A text that is far too long is found to be so without tokenising all of it."""

import pytest
from transformers import AutoModelForSequenceClassification, PreTrainedTokenizerFast

from ratchet import InputError
from ratchet.generate.stage import _prepare, preview
from ratchet.models.chat import ChatFormat
from ratchet.models.locate import locate_model
from ratchet.recipe.generate import Sampling
from ratchet.train.examples import to_examples
from tests.support import models
from tests.support.data import draw, sample, settings
from tests.support.rewards import build

HUGE = "word " * 6_000_000


@pytest.fixture(autouse=True)
def _only_short_texts_are_tokenised(monkeypatch):
    encode = PreTrainedTokenizerFast._encode_plus

    def guarded(self, text, text_pair=None, **options):
        assert len(repr((text, text_pair))) < 200_000
        return encode(self, text, text_pair, **options)

    monkeypatch.setattr(PreTrainedTokenizerFast, "_encode_plus", guarded)


@pytest.fixture
def chat(tiny_model):
    return ChatFormat(locate_model(str(tiny_model)), settings())


def test_a_huge_prompt_is_skipped(chat):
    sampling = Sampling(max_new_tokens=4)
    assert preview([draw(HUGE), draw()], chat, sampling).skipped == 1
    asked, [drop] = _prepare([draw(HUGE), draw()], chat, sampling, 0, range(1), False)
    assert len(asked) == 1 and drop.reason == "prompt_too_long"
    with pytest.raises(InputError, match="has more than 256 tokens"):
        preview([draw(HUGE)], chat, sampling)


def test_a_huge_prompt_is_truncated_to_its_first_tokens(chat):
    sampling = Sampling(max_new_tokens=4, truncate_prompts=True, max_prompt_tokens=14)
    [asked], _ = _prepare([draw(HUGE)], chat, sampling, 0, range(1), False)
    assert (chat.decode(asked.request.token_ids), asked.truncated) == ("<s><turn>u:word word ", True)


def test_the_trainer_leaves_out_a_huge_prompt_or_reply(chat):
    examples, left_out = to_examples([sample(HUGE), sample(prompt=HUGE), sample()], chat)
    assert len(examples) == 1 and len(left_out["too_long"]) == 2


@pytest.mark.parametrize("reads", ["conversation", "response"])
@pytest.mark.slow
def test_a_reward_model_leaves_a_huge_reply_unscored_or_reads_its_start(tmp_path, reads):
    model = models.random_model(auto_class=AutoModelForSequenceClassification, num_labels=1, initializer_range=0.3)
    reward = {"kind": "model", "model": str(models.save(model, tmp_path)), "reads": reads}
    [score] = build(reward).score([sample(HUGE)])
    assert score.unscored.startswith("too_long")
    huge, long = build(reward | {"truncate_to": 64}).score([sample(HUGE + "!"), sample(HUGE[:500] + "!")])
    assert huge.truncated and huge.value == pytest.approx(long.value, abs=1e-6)
