import functools
import json
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import jsonschema
import pytest
import yaml

from ratchet import InputError, load_recipe
from ratchet.recipe.changes import changed_settings
from ratchet.recipe.reference import json_schema, reference_page

ROOT = Path(__file__).parents[2]
MINIMAL = """\
model: org/model
data: {sources: [{path: train.jsonl}]}
score: {rewards: [{kind: math}]}
evaluate: {sources: [{path: valid.jsonl}]}
"""


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.learning_rte=1", "'train.learning_rte' is not a setting. Did you mean 'learning_rate'"),
        ("iteration=1", "Did you mean 'iterations'"),
        ("score.rewards.0.wieght=2", "'score.rewards.0.wieght' is not a setting. Did you mean 'weight'"),
        ("score.rewards.0.kind=maths", "Did you mean 'math'"),
        ("score.rewards=[math]", "needs a kind"),
        ("score.rewards=[{kind: regex}]", "score.rewards.0.pattern is required"),
        ("score.rewards=[{kind: regex, pattern: '('}]", "not a regular expression"),
        ("score.rewards=[{kind: python, function: f}]", "file.py:name"),
        ("generate.n=0", "generate.n cannot be '0'"),
        ("generate.n=2.5", "valid integer"),
        ("generate.n=true", "valid integer"),
        ("generate.temperature=nan", "finite"),
        ("evaluate.gate=maybe", "'not_worse', 'improve', 'off' or 'proven'"),
        ("evaluate={sources: [v.jsonl], n: 2, pass_at: [4]}", "pass@4"),
        ("data.sources=[]", "needs data.sources"),
        ("data.sources=[{path: a.csv, name: x}, {path: b.csv, name: x}]", "'x' is used twice"),
        ("data.sources.3.limit=1", "index from 0 to 1"),
        ("train=fast", "should hold keys and values"),
        ("seed", "KEY=VALUE"),
        ("select.min_reward=", "has no value"),
        ("seed=!!int abc", "YAML tag"),
        ("train.processes=2", "set backend to fsdp or deepspeed"),
        ("generate.vllm.args=--api-key hunter2", "cannot hold a key"),
        ("generate.vllm.args=[--port, 1]", "sets --port itself"),
    ],
)
def test_a_mistake_is_named(override, message):
    with pytest.raises(InputError, match=message):
        load_recipe(MINIMAL, [override])


def test_values_are_read_by_their_settings_type_not_by_yamls_guess():
    text = MINIMAL.replace("evaluate: {", "evaluate: {gate: off, ") + "name: 007\ntrain: {learning_rate: 5e-7}\nselect:"
    recipe = load_recipe(text)
    assert (recipe.evaluate.gate, recipe.name, recipe.train.learning_rate) == ("off", "007", 5e-7)


def test_overrides_reach_lists_and_leave_text_alone():
    overrides = ["data.system=Note: be brief # please", "data.sources[0].limit=5", "generate.stop=Q:"]
    recipe = load_recipe(MINIMAL, [*overrides, "score.rewards.1.kind=regex", "score.rewards.1.pattern=[0-9]"])
    assert recipe.data.system == "Note: be brief # please"
    assert (recipe.data.sources[0].limit, recipe.generate.stop) == (5, ["Q:"])
    assert recipe.score.rewards[1].pattern == "[0-9]"


@pytest.mark.parametrize(
    ("extra", "message"), [("model: other", "line 5 .*'model' is given twice"), ("seed: [1", "not valid YAML")]
)
def test_broken_yaml_is_named_by_line(extra, message):
    with pytest.raises(InputError, match=message):
        load_recipe(MINIMAL + extra)


def test_paths_are_relative_to_the_recipe_and_overrides_to_the_shell(tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/r.yaml").write_bytes(b"\xef\xbb\xbf" + MINIMAL.replace("\n", "\r\n").encode())
    for name in ("train.jsonl", "mine.jsonl"):
        (tmp_path / name).touch()
    reward = "score.rewards=[{kind: python, function: 'f.py:g'}]"
    recipe = load_recipe("job/r.yaml", ["evaluate.sources.0.path=mine.jsonl", "evaluate.test=[x/train.jsonl]", reward])
    assert (recipe.name, recipe.model) == ("r", "org/model")
    assert recipe.data.sources[0].path == str(tmp_path / "job/train.jsonl")
    assert recipe.evaluate.sources[0].path == str(tmp_path / "mine.jsonl")
    assert recipe.score.rewards[0].function == f"{tmp_path}/job/f.py:g"


def test_a_recipe_at_a_url_finds_its_data_beside_it(tmp_path):
    (tmp_path / "r.yaml").write_text(MINIMAL)
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        base = f"http://127.0.0.1:{web.server_port}"
        recipe = load_recipe(f"{base}/r.yaml")
        web.shutdown()
    assert recipe.data.sources[0].path == f"{base}/train.jsonl"


@pytest.mark.parametrize("url", ["http://me:hunter2@127.0.0.1/a.jsonl", "http://127.0.0.1/a.jsonl?Signature=hunter2"])
def test_a_url_with_a_secret_is_refused_without_repeating_it(url):
    with pytest.raises(InputError, match="credentials") as error:
        load_recipe(MINIMAL, [f"data.sources.0.path={url}"])
    assert "hunter2" not in str(error.value)


def test_only_settings_that_shape_results_count_as_changes():
    how_to_run = ["iterations=9", "generate.shard_size=8", "train.micro_batch_tokens=9", "score.rewards.0.timeout=1"]
    assert not changed_settings(load_recipe(MINIMAL), load_recipe(MINIMAL, how_to_run))
    changed = load_recipe(MINIMAL, ["generate.n=8", "data.sources.1=more.csv"])
    assert changed_settings(load_recipe(MINIMAL), changed) == {
        "data.sources": 'was ["train"], is now ["train", "more"]',
        "generate.n": "was 4, is now 8",
    }


def test_the_generated_docs_are_current():
    assert (ROOT / "docs/recipe-reference.md").read_text() == reference_page(), "run `make docs`"
    assert (ROOT / "docs/recipe.schema.json").read_text() == json_schema(), "run `make docs`"


@pytest.fixture(scope="module")
def validator():
    jsonschema.Draft202012Validator.check_schema(schema := json.loads(json_schema()))
    return jsonschema.Draft202012Validator(schema)


@pytest.mark.parametrize("path", sorted((ROOT / "recipes").glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_recipes_load_by_name_and_fit_the_schema(path, validator):
    assert load_recipe(path.stem).name == path.stem
    validator.validate(content := yaml.safe_load(path.read_text()))
    assert not validator.is_valid(content | {"trian": {}})
