import json
import re
import subprocess
import sys

import pytest

from ratchet import open_run
from ratchet.cli import show
from tests.report.stored import store_run


def test_a_long_run_is_shown_by_its_best_and_latest_iterations(cli, monkeypatch):
    def shown():
        return set(re.findall(r"(?m)^(\d+) ", cli("status", "demo").out))

    store_run(held_out=lambda iteration, number: {"reward": float(iteration == 1)})
    assert shown() == set("0123")
    monkeypatch.setattr("ratchet.cli.show._MOST_ITERATIONS", 2)
    monkeypatch.setattr("ratchet.cli.show._LATEST", 1)
    assert shown() == set("013")
    assert len(json.loads(cli("status", "demo", "--json").out)["iterations"]) == 3


@pytest.mark.slow
def test_status_imports_no_library_for_tables_or_flows():
    store_run(entropy=())
    command = [sys.executable, "-X", "importtime", "-m", "ratchet", "status", "demo"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert {"pydantic", "numpy", "pyarrow", "prefect"}.intersection(imported) == {"pydantic"}


def test_runs_that_cannot_be_read_are_listed_with_the_reason(capsys):
    store_run(entropy=())
    broken = [{"run": state[0], "state": state, "message": f"It is {state}."} for state in ("damaged", "unreadable")]
    show.runs([broken[0], open_run("demo").status(), broken[1]], "runs")
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"d damaged - - - -", "demo complete 0/3 0 0.250 0.250", "d: It is damaged."} <= set(lines)
    assert "u: It is unreadable." in lines
