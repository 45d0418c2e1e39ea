"""Models, data and stores are not trusted. Each canary here would create the file `ran` if it were run as code."""

import io
import json
import pickle
import shutil
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

from ratchet import InputError, load_recipe, run_recipe
from ratchet.errors import DamagedError
from ratchet.files import read
from ratchet.recipe.rewards import PythonReward
from ratchet.recipe.sources import Source
from ratchet.runtime.staging import FileStager
from ratchet.score.math.reward import MathVerifier
from ratchet.store.journal import Journal
from ratchet.store.location import open_store
from tests.support import vision
from tests.support.data import read_rows, sample, write_rows
from tests.support.models import tokenizer

EXPRESSION = "open('ran', 'w').close()"


class Canary:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.fixture(autouse=True)
def _nothing_runs_or_is_unpickled(_own_folder, monkeypatch, inline):
    loaded = []
    # Also with weights_only, under which the canary would stay quiet.
    monkeypatch.setattr(torch, "load", lambda file, *_, **__: loaded.append(file) or {})
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(Path("modules").absolute()))
    write_rows("rows.jsonl", [{"prompt": "Pick 100", "response": "2"}])
    yield
    assert not loaded and not Path("ran").exists()


@pytest.fixture
def model(tiny_model):
    folder = Path(shutil.copytree(tiny_model, "model")).absolute()
    (folder / "own.py").write_text(f"{EXPRESSION}\nraise ImportError('it has run')\n")
    return folder


def edit(file, **changes):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))


def generate(cli, model, *options, code=0):
    short = ["--set=generate={n: 1, max_new_tokens: 2}", "--set=device=cpu"]
    return cli("generate", "rows.jsonl", "--model", model, "-o", "out.jsonl", *short, *options, code=code)


def test_a_models_own_code_runs_only_when_the_recipe_trusts_it(cli, model, monkeypatch):
    edit(model / "config.json", model_type="own", auto_map={"AutoConfig": "own.Own"})
    assert "set trust_remote_code" in generate(cli, model, code=2).err
    assert not Path("ran").exists()
    monkeypatch.syspath_prepend("modules")
    assert "it has run" in generate(cli, model, "--set=trust_remote_code=true", code=2).err
    Path("ran").unlink()


def test_code_that_a_known_model_offers_is_passed_over(cli, model):
    classes = ["AutoConfig", "AutoModel", "AutoModelForCausalLM", "AutoProcessor", "AutoImageProcessor"]
    for name in ("config.json", "processor_config.json", "preprocessor_config.json"):
        edit(model / name, auto_map=dict.fromkeys(classes, "own.Own"))
    edit(model / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Own", "own.Own"]})
    (model / "custom_generate").mkdir()
    shutil.copy(model / "own.py", model / "custom_generate" / "generate.py")
    for name in ("pytorch_model.bin", "training_args.bin", "optimizer.pt"):
        (model / name).write_bytes(pickle.dumps(Canary()))
    generate(cli, model)
    assert len(read_rows("out.jsonl")) == 1


def test_code_that_an_image_processor_offers_is_passed_over(cli, model):
    seeing = vision.save(next(iter(vision.KINDS)), Path("seeing").absolute())
    shutil.copy(model / "own.py", seeing)
    for name in ("config.json", "processor_config.json", "preprocessor_config.json"):
        edit(seeing / name, auto_map=dict.fromkeys(["AutoProcessor", "AutoImageProcessor"], "own.Own"))
    Path("noise.png").write_bytes(vision.noise(0))
    write_rows("rows.jsonl", [{"prompt": "What is it?", "image": "noise.png"}])
    generate(cli, seeing)
    assert len(read_rows("out.jsonl")) == 1


def test_a_postscript_program_is_no_image(cli):
    """Pillow would hand it to Ghostscript, whatever its ending."""
    Path("noise.png").write_bytes(vision.noise(0, kind="EPS"))
    write_rows("rows.jsonl", [{"prompt": "What is it?", "image": "noise.png"}])
    assert "is none of" in cli("blend", "rows.jsonl", "-o", "out.jsonl", code=2).err


def only_a_pickle(model):
    (model / "model.safetensors").unlink()


def an_index_of_pickles(model):
    weights = dict.fromkeys(load_file(model / "model.safetensors"), "pytorch_model.bin")
    edit(model / "model.safetensors.index.json", metadata={}, weight_map=weights)
    (model / "model.safetensors").unlink()


def a_config_that_names_a_pickle(model):
    edit(model / "config.json", transformers_weights="adapter_model.bin")


def a_config_that_names_another_index(model):
    an_index_of_pickles(model)
    (model / "model.safetensors.index.json").rename(model / "other.safetensors.index.json")
    (model / "model.safetensors").touch()
    edit(model / "config.json", transformers_weights="other.safetensors.index.json")


def a_pickled_adapter(model):
    edit(model / "adapter_config.json", peft_type="LORA", target_modules=["q_proj"], base_model_name_or_path=str(model))


@pytest.mark.parametrize(
    "change",
    [
        only_a_pickle,
        an_index_of_pickles,
        a_config_that_names_a_pickle,
        a_config_that_names_another_index,
        a_pickled_adapter,
    ],
)
def test_pickled_weights_are_refused(cli, model, change):
    for name in ("pytorch_model.bin", "adapter_model.bin"):
        (model / name).write_bytes(pickle.dumps(Canary()))
    change(model)
    assert "safetensors" in generate(cli, model, code=2).err


def test_a_config_cannot_have_a_kernel_fetched(cli, model, monkeypatch):
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel", lambda *_, **__: Path("ran").touch())
    edit(model / "config.json", attn_implementation="someone/kernel")
    assert "set trust_remote_code" in generate(cli, model, code=2).err


def test_a_chat_template_cannot_reach_python(cli, model):
    (model / "chat_template.jinja").write_text("{{ cycler.__init__.__globals__.__builtins__.open('ran', 'w') }}")
    assert "unsafe" in generate(cli, model, code=2).err


def test_a_prompt_is_never_rendered_as_a_template(cli, model):
    write_rows("rows.jsonl", [{"prompt": "{{ 6 * 7 }} {% raise %}"}])
    cli("generate", "rows.jsonl", "--model", model, "-o", "out.parquet", "--set=generate={n: 1, max_new_tokens: 1}")
    [ids] = pq.read_table("out.parquet")["prompt_token_ids"].to_pylist()
    assert "{{ 6 * 7 }} {% raise %}" in tokenizer().decode(ids)


@pytest.mark.parametrize(
    "form",
    [
        "{}",
        r"\text{{{}}}",
        r"1 + \operatorname{{{}}}(1)",
        r"\{{\text{{{}}}, 1\}}",
        r"\begin{{pmatrix}} \text{{{}}} \end{{pmatrix}}",
        r"x = \text{{{}}}",
    ],
)
def test_answers_and_references_are_parsed_and_not_evaluated(form):
    verifier, text = MathVerifier(None), form.format(EXPRESSION)
    assert verifier.score_one(sample(rf"\boxed{{{text}}}", answer="x + 1")).value == 0
    assert verifier.score_one(sample(r"\boxed{x + 1}", answer=text)).value == 0


def test_yaml_tags_build_no_objects(recipe):
    tag = "!!python/object/apply:builtins.open [ran, w]"
    with pytest.raises(InputError, match="not valid YAML"):
        load_recipe(recipe, [f"seed={tag}"])
    with pytest.raises(InputError, match="not valid YAML"):
        load_recipe(f"{recipe.read_text()}seed: {tag}\n")


def test_a_pickled_parquet_type_is_read_as_plain_values(cli):
    pickled = {"ARROW:extension:name": "arrow.py_extension_type", "ARROW:extension:metadata": pickle.dumps(Canary(), 0)}
    schema = pa.schema([pa.field("prompt", pa.string(), metadata=pickled)])
    pq.write_table(pa.table({"prompt": ["Pick 100"]}, schema), "rows.parquet")
    cli("blend", "rows.parquet", "-o", "out.jsonl")
    assert read_rows("out.jsonl")[0]["prompt"] == "Pick 100"


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """`datasets` treats a folder that is laid out like a hub repository as it does one on the hub."""
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    Path("org/sums").mkdir(parents=True)
    return Path("org/sums")


def test_a_datasets_script_is_refused(repository):
    (repository / "sums.py").write_text(EXPRESSION)
    with pytest.raises(InputError, match="scripts are no longer supported"):
        list(read.read_rows(Source(path=str(repository))))


def test_a_pickle_in_a_dataset_stays_bytes(repository):
    members = {"0.txt": b"Pick 100"} | {f"0.{end}": pickle.dumps(Canary()) for end in ("pth", "pkl")}
    with tarfile.open(repository / "train.tar", "w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    [line] = read.read_rows(Source(path=str(repository)))
    assert line.row["pth"] == line.row["pkl"] == pickle.dumps(Canary())


def test_only_rerun_and_advance_run_what_a_journal_names(cli, recipe, bare, monkeypatch):
    own, append = Path("own.py").absolute(), Journal.append
    own.write_text(EXPRESSION)

    def forge(journal, entry, writer):
        if entry.kind == "opened":
            entry.recipe["score"]["rewards"] = [{"kind": "python", "function": f"{own}:reward"}]
        append(journal, entry, writer)

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "append", forge)
        run_recipe(recipe, overrides=["iterations=1"])
    for command in ("status", "samples", "lineage", "report -o run.html", "export --to best", "verify", "prune"):
        cli(*command.split(), "demo")
    assert "score.rewards" in cli("run", recipe, code=2).err
    assert not Path("ran").exists()
    # As docs/security.md warns: a stored recipe is trusted like any other.
    cli("rerun", "demo", "--from", "1:score", "--name", "again", code=2)
    Path("ran").unlink()


def test_a_rewards_file_that_is_changed_in_the_store_does_not_reach_a_node(tmp_path, monkeypatch):
    monkeypatch.setenv("RATCHET_NODE_SCRATCH", str(tmp_path))
    Path("r.py").write_text("def reward(): return 1")
    stager = FileStager(tmp_path / "scratch", open_store("handover"), [])
    message = stager.pack(PythonReward(kind="python", function=f"{tmp_path}/r.py:reward"))
    [stored] = Path("handover").rglob("r.py")
    stored.write_text(EXPRESSION)
    with pytest.raises(DamagedError, match=r"r\.py is damaged"):
        pickle.loads(message)
