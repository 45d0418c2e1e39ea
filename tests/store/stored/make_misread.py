"""Stores a run on files that format 2 read otherwise than later versions do. Run it with that version, once.

python -m tests.store.stored.make_misread tests/store/stored/misread.tar.xz

The run has the stand-in workers, and has finished one iteration. `whole` is the same run, taken to the third.
"""

import json
import os
import shutil
import socket
import sys
import tarfile
from pathlib import Path

import pytest
import yaml

import ratchet
from tests.store.stored.make import anonymous
from tests.support import stand_in

FOLDER = Path("/tmp/misread")
MMLU = [{"question": f"{n} + 2?", "choices": [2, 5, n + 2, 70], "answer": 2} for n in (4, 5, 6)]
FILES = {
    "greetings.csv": "text,category\nhello there,greeting\nwhy is the sky blue,question\ngoodbye,farewell\n",
    "words.txt": "Question, in one word: why?\nName a colour, any colour\nName a tree\n",
    "mmlu.json": json.dumps(MMLU),
    "gate.csv": "prompt,answer\nstring,int\nProduct,35\nHidden,N/A\nSum,12\n",
    "new/a.csv": "prompt,answer\nMean,6\nTotal,12\n",
    "clean/a.csv": "prompt,answer\nMedian,6\n",
}
GROWING = [{"path": name, "growing": True, "weight": 1} for name in ("new", "clean")]


def main(archive):
    archive = Path(archive).absolute()
    FOLDER.mkdir()
    os.chdir(FOLDER)
    socket.gethostname = lambda: "elsewhere"
    recipe = stand_in.install(pytest.MonkeyPatch(), FOLDER)
    for name, content in FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(content)
    content = yaml.safe_load(recipe.read_text()) | {"model": "model", "evaluate": {"sources": ["gate.csv"]}}
    content["data"]["sources"] = ["greetings.csv", "words.txt", "mmlu.json", "train.jsonl", *GROWING]
    recipe.write_text(yaml.safe_dump(content))
    ratchet.run_recipe(recipe, overrides=["iterations=1"])
    ratchet.run_recipe(recipe, name="whole", overrides=["iterations=3"])
    with tarfile.open(archive, "w:xz") as packed:
        packed.add(".", filter=anonymous)
    shutil.rmtree(FOLDER)


if __name__ == "__main__":
    main(*sys.argv[1:])
