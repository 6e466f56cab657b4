"""Logs the controller's mode changes, holds and faults without blocking a tick."""

import contextlib
import logging
import queue
from collections.abc import Iterator
from logging.handlers import QueueHandler, QueueListener

from etude_core.schema.episode_records import ControlMode

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def log_in_background() -> Iterator[None]:
    """Run the root logger's handlers on a background thread. On exit, write the queued records and restore them."""
    root_logger = logging.getLogger()
    handlers = root_logger.handlers
    records: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
    with QueueListener(records, *handlers, respect_handler_level=True):
        root_logger.handlers = [QueueHandler(records)]
        try:
            yield
        finally:
            root_logger.handlers = handlers


class ModeLogger:
    """Writes one INFO line whenever the mode or the stop reason changes."""

    def __init__(self) -> None:
        self._mode: ControlMode = "idle"
        self._reason_key = ""

    def log_change(self, mode: ControlMode, stop_reason: str) -> None:
        """Log `mode` and `stop_reason` if they changed since the previous call.

        Within one mode, a reason that changes only in its numbers, such as the age of a reading, is logged once.
        """
        reason_key = "".join(character for character in stop_reason if not character.isdigit())
        if mode != self._mode:
            logger.info("Mode %s -> %s%s", self._mode, mode, f": {stop_reason}" if stop_reason else "")
        elif stop_reason and reason_key != self._reason_key:
            logger.info("Mode %s: %s", mode, stop_reason)
        self._mode = mode
        self._reason_key = reason_key
