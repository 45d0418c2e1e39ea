import pytest

from ratchet.report.drop_counts import REASONS
from ratchet.select.stage import nothing_kept


@pytest.mark.parametrize("reason", [*REASONS, "filtered", "one_of_a_new_selector"])
def test_an_empty_selection_is_explained_whatever_its_commonest_reason(reason):
    assert nothing_kept({reason: 9}).startswith(f"No response was kept (9 {reason}).")
    assert nothing_kept({"tied": 1, reason: 9}).partition("). ")[2]
