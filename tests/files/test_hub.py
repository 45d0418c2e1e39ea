"""A hub dataset is read at the commit that was asked for, whatever becomes of the hub."""

import json
import shutil
from types import SimpleNamespace

import pytest

from ratchet import InputError, rerun, run_recipe
from ratchet.blend.pool import Pool
from ratchet.history.state import State
from ratchet.recipe.sources import Source
from ratchet.store.journal import Journal
from ratchet.store.location import open_store
from tests.support.hub import commit_of, hub

pytestmark = pytest.mark.slow

CARD = {"README.md": b"---\nlicense: mit\n---\n"}


def files(word, ending="jsonl"):
    lines = "".join(json.dumps({"prompt": f"{word} {number}", "answer": "007"}) + "\n" for number in range(3))
    table = "prompt,answer\n" + "".join(f"{word} {number},007\n" for number in range(3))
    return CARD | {f"train.{ending}": (lines if ending == "jsonl" else table).encode()}


@pytest.fixture
def sums(tmp_path, monkeypatch):
    """The dataset org/sums, with empty caches."""
    import datasets
    from huggingface_hub import HfFileSystem, constants, hf_api

    served = SimpleNamespace(branches={}, outage=[])

    def fail(how):
        HfFileSystem.clear_instance_cache()
        served.outage.append(500 if how == "offline" else how)
        for module in (constants, datasets.config):
            monkeypatch.setattr(module, "HF_HUB_OFFLINE", how == "offline")

    with hub("org/sums", served.branches, served.outage) as endpoint:
        for module, name, value in [
            (constants, "ENDPOINT", endpoint),
            (constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"),
            (constants, "HF_HUB_CACHE", str(tmp_path / "hub")),
            (constants, "HF_HUB_OFFLINE", False),
            (hf_api.api, "endpoint", endpoint),
            (datasets.config, "HF_ENDPOINT", endpoint),
            (datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets"),
            (datasets.config, "DOWNLOADED_DATASETS_PATH", tmp_path / "downloads"),
            (datasets.config, "HF_HUB_OFFLINE", False),
            (datasets.config, "USE_PARQUET_EXPORT", False),  # the dataset viewer is on another host
        ]:
            monkeypatch.setattr(module, name, value)
        monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)
        served.fail = fail
        yield served


def first(**source):
    prompt = Pool(Source(path="org/sums", **source), None).prompts[0]
    return prompt.prompt, prompt.answer


@pytest.mark.parametrize(("how", "ending"), [("offline", "jsonl"), (429, "jsonl"), (503, "jsonl"), ("offline", "csv")])
def test_without_the_hub_a_revision_is_read_from_its_own_copy_or_refused(sums, how, ending, tmp_path):
    sums.branches.update({name: files(name, ending) for name in ("v1", "main", "v2", "unseen")})
    for revision in ("v1", None, "v2"):
        assert first(revision=revision) == (f"{revision or 'main'} 0", "007")
    sums.fail(how)
    if ending == "jsonl":  # as if another program had made the copies
        shutil.rmtree(tmp_path / "datasets/ratchet")
    assert first(revision="v1") == first(revision=commit_of(sums.branches["v1"])) == ("v1 0", "007")
    assert first(split="train[1:]") == ("main 1", "007")
    for revision in ("unseen", commit_of(sums.branches["unseen"])):
        with pytest.raises(InputError, match=f"no copy of 'org/sums' at {revision}"):
            first(revision=revision)


def words(run):
    return {prompt.split()[0] for prompt in run.table("prompts")["prompt"].to_pylist()}


def test_a_run_and_its_reruns_stay_at_the_commit_that_it_began_with(sums, stand_in_recipe):
    began = sums.branches["main"] = files("Old")
    source = "data.sources=[org/sums]"
    run_recipe(stand_in_recipe, overrides=[source, "iterations=1"])
    sums.branches["main"] = files("New")
    assert words(run_recipe(stand_in_recipe, name="fresh", overrides=[source, "iterations=1"])) == {"New"}
    for iterations in (2, 3):
        assert words(run_recipe(stand_in_recipe, overrides=[source, f"iterations={iterations}"])) == {"Old"}
    opened = State().apply(Journal(open_store("runs") / "demo").entries).opened
    assert opened.fingerprints["data.sources.0"].commit == commit_of(began)
    assert words(rerun("demo", "2", name="same")) == {"Old"}
    assert words(rerun("demo", "1", name="newer", overrides=["data.sources.0.revision=main"])) == {"New"}


def test_a_run_that_recorded_no_commit_goes_on_with_the_cached_copy_that_has_its_rows(
    sums, stand_in_recipe, monkeypatch
):
    sums.branches["main"] = files("Old")
    source = "data.sources=[org/sums]"
    with monkeypatch.context() as patch:
        patch.setattr("ratchet.preflight.readings.pinned", lambda source: source)
        run_recipe(stand_in_recipe, overrides=[source, "iterations=1"])
    sums.branches["main"] = files("New")
    assert words(run_recipe(stand_in_recipe, overrides=[source, "iterations=2"])) == {"Old"}
