import io
import logging

from rich.console import Console

from ratchet import progress


def test_a_terminal_gets_a_bar_with_rows_rate_and_time_left(monkeypatch):
    screen = io.StringIO()
    monkeypatch.setattr(progress, "console", Console(file=screen, force_terminal=True, width=120, _environ={}))
    with progress.track("[sampling]", total=100, done=20):
        progress.advance(40)
    assert all(part in screen.getvalue() for part in ("[sampling]", "━", "60/100 rows", "/s", " left"))


def test_a_log_file_gets_plain_lines_and_no_estimate_from_too_few_rows(monkeypatch, caplog):
    file = io.StringIO()
    monkeypatch.setattr(progress, "console", Console(file=file, force_terminal=False))
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setattr(logging.getLogger("ratchet"), "propagate", True)
    with caplog.at_level(logging.INFO, "ratchet"), progress.track("sampling", total=100):
        progress.advance(1)
        progress.advance(49)
    first, second = dict.fromkeys(caplog.messages)
    assert "1/100 rows" in first and "left" not in first
    assert "50/100 rows" in second and "left" in second
    assert "\x1b" not in file.getvalue()
