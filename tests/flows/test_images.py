"""A tiny vision-language model through the whole loop."""

import base64
import io
import re
from pathlib import Path

import pytest
import torch
from PIL import Image as Pillow
from safetensors.torch import load_file
from transformers import AutoProcessor

from ratchet import InputError, RatchetError, run_recipe
from ratchet.engines.transformers.next_token import choose
from tests.support import vision
from tests.support.data import read_rows, write_rows
from tests.support.runs import stop_after_each_commit, weights

pytestmark = pytest.mark.usefixtures("bare")

METHODS = {
    "sft": ["select={keep_cut_off: true}"],
    "dpo": ["select={method: pairs, keep_cut_off: true}", "train.loss=dpo", "train.lora=true"],
    "grpo": ["select={method: groups, keep_cut_off: true}", "train.loss=grpo", "train.freeze_vision=false"],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return vision.save("idefics3", tmp_path_factory.mktemp("idefics3"))


@pytest.fixture
def recipe(tmp_path, model):
    return vision.write_recipe(tmp_path, model)


@pytest.mark.parametrize("loss", METHODS)
def test_each_loss_trains_on_images_and_the_export_can_be_shown_one(recipe, model, loss):
    run = run_recipe(recipe, overrides=[*METHODS[loss], "iterations=1", "generate.n=8"])  # so that no group ties
    assert {len(images) for images in run.table("examples")["images"].to_pylist()} == {0, 1, 2}
    run.export("out", 1)
    before, after = load_file(model / "model.safetensors"), load_file("out/model.safetensors")
    moved = {name.split(".")[1] for name in before if not torch.equal(before[name], after[name])}
    assert "text_model" in moved
    assert {"vision_model", "connector"} & moved == ({"vision_model", "connector"} if loss == "grpo" else set())
    assert AutoProcessor.from_pretrained("out").image_seq_len == 4
    assert "pipeline_tag: image-text-to-text" in Path("out/README.md").read_text()
    if loss == "grpo":
        assert max(run.table("steps")["sampler_gap"].to_pylist()) < 1e-4


def test_an_image_is_stored_once_and_a_resumed_run_gives_the_same_weights(recipe, monkeypatch):
    favour = torch.zeros(272).index_fill(0, torch.tensor(vision.PLACEHOLDER), 5)
    monkeypatch.setattr(
        "ratchet.engines.transformers.engine.choose", lambda logits, *rest: choose(logits + favour, *rest)
    )
    unbroken = run_recipe(recipe, name="unbroken", overrides=METHODS["sft"])
    # One for each group, though two prompts have the same text. Some hold a placeholder that the model wrote.
    examples = unbroken.table("examples", 1).to_pylist()
    assert len(examples) == 4 and any(row["images"] and vision.PLACEHOLDER in row["token_ids"] for row in examples)
    used = {
        each for table in ("scores", "eval_scores") for row in unbroken.table(table)["images"] for each in row.as_py()
    }
    assert {path.name for path in Path("runs/unbroken/images").iterdir()} == used and len(used) == 5
    assert not any(b"PNG" in row.encode() or "base64" in row for row in unbroken.table("scores")["row"].to_pylist())

    with monkeypatch.context() as patch:
        stop_after_each_commit(patch)
        while not any(Path().glob("runs/pictures/iterations/0001/train/checkpoint*")):
            with pytest.raises(RatchetError, match="Stopped"):
                run_recipe(recipe, overrides=METHODS["sft"])
    assert weights(run_recipe(recipe, overrides=METHODS["sft"])) == weights(unbroken)

    Path("0.png").write_bytes(vision.noise(99))
    with pytest.raises(InputError, match=r"train\.jsonl has been edited"):
        run_recipe(recipe, overrides=[*METHODS["sft"], "iterations=3"])


def test_a_rerun_reads_its_parents_images_and_its_report_shows_them(recipe, cli):
    write_rows("valid.jsonl", [*read_rows("valid.jsonl"), {"prompt": "Too many", "images": ["3.png"] * 20}])
    run_recipe(recipe, overrides=[*METHODS["sft"], "iterations=1"])
    cli("rerun", "pictures", "--from", "1:train", "--name", "child", "--set", "train.learning_rate=0.02")
    assert not Path("runs/child/images").exists()
    cli("report", "child", "-o", "report.html")
    shown = re.findall(r'src="data:image/jpeg;base64,([^"]+)"', Path("report.html").read_text())
    assert {Pillow.open(io.BytesIO(base64.b64decode(each))).size for each in shown} == {(24, 16), (20, 30)}
    assert "could not be sampled: 1 prompt_too_long" in Path("report.html").read_text()


@pytest.mark.slow
def test_the_rows_own_responses_are_trained_on_and_measured_with_their_images(recipe, tmp_path):
    for path in tmp_path.glob("*.jsonl"):
        write_rows(path, [row | {"response": "It is a square."} for row in read_rows(path)])
    run = run_recipe(recipe, overrides=["generate={by: data}", "score.rewards=[]", "train.epochs=2"])
    status = run.status()
    assert all(any(run.table(name)["images"].to_pylist()) for name in ("examples", "eval_scores"))
    assert status["baseline"]["unscored"] == 0 and status["gain"]["eval"]["mean"] > 0
