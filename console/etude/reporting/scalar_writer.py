"""Writes scalars to a TensorBoard event file."""

import sys
import time
from pathlib import Path
from types import ModuleType
from typing import cast


class ScalarWriter:
    """Adds one event file to `log_directory`.

    It writes in the calling thread. tensorboardX's `SummaryWriter` uses a multiprocessing queue, whose semaphores leak
    when the console is killed.
    """

    def __init__(self, log_directory: Path) -> None:
        # tensorboardX is slow to import, and would load torch needlessly if it found it.
        is_torch_hidden = sys.modules.setdefault("torch", cast(ModuleType, None)) is None
        try:
            from tensorboardX.event_file_writer import EventsWriter
            from tensorboardX.proto.event_pb2 import Event
        finally:
            if is_torch_hidden:
                del sys.modules["torch"]
        log_directory.mkdir(parents=True, exist_ok=True)
        self._event_type = Event
        # The file's name otherwise holds only whole seconds, so a second writer could overwrite the first one's.
        self._writer = EventsWriter(str(log_directory / "events"), f".{time.time_ns()}")

    def add_scalar(self, tag: str, value: float, step: int) -> None:
        """Append `value` to the curve `tag`, at `step`."""
        summary = {"value": [{"tag": tag, "simple_value": value}]}
        self._writer.write_event(self._event_type(wall_time=time.time(), step=step, summary=summary))
        self._writer.flush()

    def close(self) -> None:
        """Close the event file."""
        self._writer.close()
