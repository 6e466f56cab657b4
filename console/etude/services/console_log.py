"""Writes the console's log records to the workspace's `logs/console.log`."""

import contextlib
import logging
from collections.abc import Iterator
from typing import override

from etude_core.storage.workspace import Workspace

FILENAME = "console.log"


class _BestEffortFileHandler(logging.FileHandler):
    """Drops a record that cannot be written: a full disk must neither end a session nor corrupt the terminal."""

    @override
    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):
            super().emit(record)

    @override
    def handleError(self, record: logging.LogRecord) -> None:
        pass


@contextlib.contextmanager
def open_console_log(workspace: Workspace) -> Iterator[None]:
    """Append the records of the `etude` loggers, from level INFO, to the workspace's log during the block."""
    workspace.log_directory.mkdir(exist_ok=True)
    handler = _BestEffortFileHandler(workspace.log_directory / FILENAME, encoding="utf-8", delay=True)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s %(message)s"))
    logger = logging.getLogger("etude")
    previous_level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
        with contextlib.suppress(OSError):
            handler.close()
