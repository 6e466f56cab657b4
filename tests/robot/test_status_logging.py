"""The robot process's log of modes, holds and faults."""

import logging
import threading

from etude_robot.control.status_logging import ModeLogger, log_in_background


def test_each_mode_and_stop_reason_is_logged_once(caplog):
    mode_logger = ModeLogger()
    with caplog.at_level(logging.INFO):
        for mode, stop_reason in [
            ("idle", ""),
            ("running", ""),
            ("running", ""),
            ("fault", "The tool met 31 N."),
            ("fault", "The tool met 32 N."),
            ("fault", "The fence is open."),
        ]:
            mode_logger.log_change(mode, stop_reason)
    assert caplog.messages == [
        "Mode idle -> running",
        "Mode running -> fault: The tool met 31 N.",
        "Mode fault: The fence is open.",
    ]


def test_blocked_handler_does_not_block_the_caller_and_is_flushed_on_exit(monkeypatch):
    unblocked = threading.Event()
    messages = []

    class BlockingHandler(logging.Handler):
        def emit(self, record):
            unblocked.wait(30)
            messages.append(record.getMessage())

    handlers = [BlockingHandler()]
    monkeypatch.setattr(logging.getLogger(), "handlers", handlers)
    with log_in_background():
        logging.getLogger(__name__).warning("held")
        assert messages == []
        unblocked.set()
    assert messages == ["held"]
    assert logging.getLogger().handlers == handlers
