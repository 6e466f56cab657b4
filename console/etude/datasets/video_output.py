"""Opens a `VideoWriter` whose write errors, such as a full disk, surface as `OSError`."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from etude_core.storage.video import VideoWriter


@contextlib.contextmanager
def open_video_writer(
    path: Path, size: tuple[int, int], rate_hz: float, keyframe_interval: int = 30
) -> Iterator[VideoWriter]:
    """Yield a writer of frames of `size` (width, height). The first failed write's `OSError` is raised on exit.

    It is deferred because PyAV replaces an exception from a write callback with one that has no errno.
    """
    errors: list[OSError] = []

    def run_write(write: Callable[[], Any]) -> Any:
        if not errors:
            try:
                return write()
            except OSError as error:
                errors.append(error)
        return sys.maxsize  # as the count of bytes written, which skips the rest of the buffer

    path.touch()  # so that an error in creating the file is not deferred
    with contextlib.closing(VideoWriter(path, *size, rate_hz, keyframe_interval, run_write)) as video:
        yield video
    if errors:
        raise errors[0]
