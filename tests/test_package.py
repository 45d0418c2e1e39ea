import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import ratchet

ROOT = Path(__file__).parents[1]


def test_every_public_name_resolves_and_is_documented():
    assert all(getattr(ratchet, name).__doc__ for name in ratchet.__all__)


@pytest.mark.slow
def test_the_wheel_holds_every_module_and_recipe_under_one_name():
    shutil.copytree(ROOT, "copy", ignore=shutil.ignore_patterns(".*", "build", "runs", "__pycache__", "*.egg-info"))
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "./copy"], check=True)
    with zipfile.ZipFile(next(Path().glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    files = [str(path.relative_to("copy")) for path in Path("copy").rglob("*") if path.is_file()]
    shipped = ("src/ratchet/", "flows/", "tasks/", "blocks/", "recipes/")
    assert packed == {f"ratchet/{name.removeprefix('src/ratchet/')}" for name in files if name.startswith(shipped)}
