"""Reference answers on their way from a user's file into a stored table."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ratchet.records import Draw
from ratchet.store import tables
from tests.support.sources import prompts

ANSWERS = [*[None] * 10_000, "0", "007", "1.50", "1/2"]


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
@pytest.mark.slow
def test_answers_that_follow_ten_thousand_empty_ones_are_stored_unchanged(name):
    if name == "a.parquet":
        pq.write_table(pa.table({"prompt": ["Q"] * len(ANSWERS), "answer": ANSWERS}), name, row_group_size=5000)
    else:
        lines = "".join(f"Q,{answer or ''}\n" for answer in ANSWERS)
        Path(name).write_text(f"prompt,answer\n{lines}")
    draws = [Draw(**vars(prompt)) for prompt in prompts(name)[-6:]]
    assert [draw.answer for draw in tables.decode(tables.encode("prompts", draws))] == ANSWERS[-6:]
