"""Without a terminal, logs are plain lines."""

import logging

from octavo.utils.logging import configure_logging, track_progress


def test_progress_and_warnings_hold_no_control_codes(capsys, monkeypatch):
    monkeypatch.setattr("octavo.utils.logging.PROGRESS_LOG_INTERVAL_SECONDS", 0)
    configure_logging()
    assert list(track_progress("ab", "calibrating")) == ["a", "b"]
    logging.getLogger("octavo.data").warning("column %s", "\x1b[31mred\r")
    assert capsys.readouterr().err == "calibrating: 1 of 2\ncalibrating: 2 of 2\nwarning: column \ufffd[31mred\ufffd\n"
