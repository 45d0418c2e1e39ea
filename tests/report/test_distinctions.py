"""The list of runs says what sets each apart."""

import json
import re

from tests.report.stored import store_run


def test_each_run_shows_what_tells_it_from_those_most_like_it(cli):
    for rate in ("1e-05", "2e-05"):
        for top_p in ("0.5", "1.0"):
            store_run(f"{rate}-{top_p}", [f"train.learning_rate={rate}", f"generate.top_p={top_p}"], entropy=[])
    other = ["seed=3", "generate.n=8", "data.system=Be\x1b[2J\nbrief.", "train.batch_size=3"]
    store_run("other", other, entropy=[])
    store_run("other-lora", [*other, "train.lora={rank: 2}"], entropy=[])
    differs = {each["run"]: each["differs"] for each in json.loads(cli("status", "--json").out)}
    assert differs["2e-05-0.5"] == {"generate.top_p": "0.5", "train.learning_rate": "2e-05"}
    assert next(iter(differs["other-lora"].items())) == ("train.lora.rank", "2")
    assert re.search(r"2e-05-1.0 .* train.learning_rate=2e-05, generate.top_p=1.0", cli("status").out)


def test_equal_runs_get_no_column_and_settings_stay_text(cli):
    store_run("one", entropy=[])
    store_run("twin", entropy=[])
    assert "differs in" not in cli("status").out
    store_run("odd", ["data.system=Be\x1b[2J\nbrief."], entropy=[])
    shown = cli("status").out
    assert r"data.system=Be\x1b[2J\nbrief." in shown and "no data.system" in shown
