"""A gain that may be luck is marked wherever it is shown, and a figure that fell is never passed over."""

import json

import pytest

from ratchet.history.state import State
from ratchet.tasks import reporting
from ratchet.track.points import History
from tests.report.reading import card, published, report
from tests.report.stored import mostly_right, passing, store_run
from tests.support import gate


def lucky(iteration, number):
    """Of 24 prompts, three get better and two worse."""
    return {"reward": float(2 <= number < 15 if iteration else number < 12)}


def all_gain(iteration, number):
    return {"reward": float(iteration > 0)}


@pytest.mark.parametrize(
    ("held_out", "size", "gain", "is_noise"),
    [(lucky, 24, "+0.042", True), (all_gain, 3, "+1.000", True), (all_gain, 12, "+1.000", False)],
    ids=["a wide interval", "three prompts, and an interval of no width", "a clear gain"],
)
def test_a_gain_within_noise_is_marked_everywhere(cli, held_out, size, gain, is_noise):
    journal = store_run(held_out=held_out, size=size, entropy=(1,))
    proof = "not proven" if is_noise else "proven"
    state, verdict = State().apply(journal.entries), f"new best ({gain}, {proof})"
    terminal, page = cli("status", "demo").out, report("demo")
    assert terminal.count(verdict) == 2 and verdict in reporting._result(state, 1, "evaluate")
    [best_line] = [line for line in terminal.splitlines() if line.startswith("Best: iteration 1.")]
    for text in (best_line, card("demo")):
        assert ("within noise" in text) == is_noise
    assert ("last gain not proven" in cli("status").out) == ("The gain is within noise" in page) == is_noise
    assert f"new best, {proof}" in page
    assert ("No warnings" in page) != is_noise
    assert json.loads(cli("status", "demo", "--json").out)["iterations"][0]["gate"]["within_noise"] is is_noise

    history = History(journal.folder)
    history.catch_up(journal.entries)
    assert history.points[-1].values["gate/within_noise"] == is_noise

    prefect = published(journal, 1)
    assert prefect.emit.call_args.kwargs["payload"]["within_noise"] is is_noise
    assert verdict in prefect.create_markdown_artifact.call_args.args[0]
    assert prefect.create_table_artifact.call_args.args[0][1]["gate"] == verdict


def test_a_verdict_of_a_release_that_proved_nothing_is_not_called_unproven(cli, monkeypatch):
    def judge(*given, judge=gate.judge):
        return judge(*given).model_copy(update={"proven": False, "prompts": None, "leads": False, "more_prompts": None})

    monkeypatch.setattr(gate, "judge", judge)
    store_run(held_out=lambda iteration, number: {"reward": float(number < [0, 7, 8][iteration])}, entropy=(1, 1))
    terminal = cli("status", "demo").out
    assert "new best (+0.875)" in terminal and "new best (+0.125, within noise)" in terminal
    assert "proven" not in terminal + card("demo")


def test_small_steps_that_add_up_to_a_clear_gain_are_marked_and_get_no_warning(cli):
    store_run()
    assert "Best: iteration 3. Its gain over iteration 2 (+0.250) is within noise" in cli("status", "demo").out
    page = report("demo")
    assert page.count("new best, not proven") == 3 and "No warnings" in page
    assert "the starting model is +0.750 (95% interval +0.429 to +1.071)" in page


def test_a_test_figure_that_fell_is_told_in_the_terminal_and_the_card(cli):
    store_run(held_out=mostly_right, tested=lambda iteration, number: passing(-iteration, number), entropy=(1, 1))
    for text in (cli("status", "demo").out, card("demo")):
        assert "The test reward fell from 0.250 to 0.000" in text
    assert "fell" not in card("demo", iteration=2), "that checkpoint was not tested"


@pytest.mark.parametrize("split", ["held_out", "tested"])
def test_a_source_that_fell_is_told_although_the_mean_rose(cli, split):
    def forgetting(iteration, number):
        if number < 2:
            return {"source": "chat", "reward": float(not iteration)}
        if number < 8:
            return {"source": "steady", "reward": float(number < 5 - iteration)}
        return {"reward": float(iteration)}

    store_run(**{"held_out": mostly_right, split: forgetting}, size=24, entropy=(1,))
    page = report("demo")
    for text in (cli("status", "demo").out, card("demo"), page):
        assert "reward on the source 'chat' fell from 1.000 to 0.000" in text and "'steady' fell" not in text
    assert "No warnings" not in page


@pytest.mark.parametrize(("first_test_row", "shared"), [(5, 3), (8, 0)])
def test_test_prompts_that_the_gate_also_has_are_not_called_unseen(first_test_row, shared):
    def spaced(iteration, number):
        return mostly_right(iteration, number) | {"prompt": f" Pick  {first_test_row + number}\n", "source": "other"}

    store_run(held_out=mostly_right, tested=spaced, first_test_row=first_test_row, entropy=(1,))
    page, exported = report("demo"), card("demo")
    assert ("gate never saw" in page) == ("No warnings" in page) == ("No decision depended" in exported) == (not shared)
    for text in (page, exported):
        assert (f"{shared} of the 8 test prompts" in text) == bool(shared)


def test_a_test_figure_says_how_many_answers_it_leaves_out(cli):
    store_run(tested=lambda iteration, number: {"unscored": "crash"} if iteration and number else {"reward": 1.0})
    assert "best model:     reward 1.000 (-), 100% finished, 7 unscored" in cli("status", "demo").out
