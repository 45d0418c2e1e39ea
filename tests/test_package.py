import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

import ratchet
from tests.support import surface

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def test_every_public_name_resolves_and_is_documented():
    assert all(getattr(ratchet, name).__doc__ for name in ratchet.__all__)


def test_the_public_surface_is_the_recorded_one():
    complaint = surface.complaint(surface.recorded(), surface.current())
    assert not complaint, complaint


def test_a_changed_default_counts_as_a_break_and_a_new_flag_does_not():
    before = {"command ratchet up --port = 4200"}
    assert surface.complaint(before, {"command ratchet up --port = 4300"}).startswith(surface.REMOVED)
    assert surface.complaint(before, before | {"command ratchet up --host"}).startswith(surface.ADDED)


def test_what_is_imported_is_what_is_declared():
    imported = {"s3fs"}  # by fsspec
    for path in (path for folder in ("src", "flows", "tasks", "blocks") for path in (ROOT / folder).rglob("*.py")):
        imported |= set(re.findall(r"^ *(?:from|import) (\w+)[\w.]*(?: import | as |$|  #)", path.read_text(), re.M))
    distributions = {"PIL": "pillow", "mlflow": "mlflow-skinny", "pydantic_core": "pydantic", "yaml": "pyyaml"}
    outside = imported - sys.stdlib_module_names - {"ratchet"}
    extras = [each for name, extra in PROJECT["optional-dependencies"].items() if name != "dev" for each in extra]
    declared = {each.partition(">=")[0] for each in PROJECT["dependencies"] + extras}
    assert {distributions.get(name, name.replace("_", "-")) for name in outside} == declared


def test_the_version_is_the_packages(cli):
    assert cli("--version").out == f"ratchet {PROJECT['version']}\n"


@pytest.mark.slow
def test_bash_completes_commands_flags_and_recipes():
    Path("quiz.yaml").touch()
    script = """
        eval "$(ratchet --show-completion)"
        for line in "$@"; do
            COMP_WORDS=(ratchet $line); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
            _ratchet_completion ratchet; echo "${COMPREPLY[@]}"
        done
    """
    lines = ["ex", "status --store block:absent --j", "run qu", "run ./"]
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.defpath}"}
    shown = subprocess.run(["bash", "-c", script, "bash", *lines], env=environment, capture_output=True, text=True)
    assert shown.stdout.splitlines() == ["export", "--json", "quickstart quiz.yaml", ""], shown.stderr


@pytest.mark.slow
def test_the_wheel_holds_every_module_and_recipe_under_one_name():
    shutil.copytree(ROOT, "copy", ignore=shutil.ignore_patterns(".*", "build", "runs", "__pycache__", "*.egg-info"))
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "./copy"], check=True)
    with zipfile.ZipFile(next(Path().glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
        assert any(name.endswith(".dist-info/licenses/LICENSE") for name in wheel.namelist())
    files = [str(path.relative_to("copy")) for path in Path("copy").rglob("*") if path.is_file()]
    shipped = ("src/ratchet/", "flows/", "tasks/", "blocks/", "recipes/")
    assert packed == {f"ratchet/{name.removeprefix('src/ratchet/')}" for name in files if name.startswith(shipped)}
