"""Writes episodes on a background thread, so that no tick blocks on the disk or a codec."""

import errno
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from etude_core.schema.episode_records import EpisodeHeader, EpisodeSummary, Tick
from etude_core.storage.episode_store import EpisodeStore, EpisodeWriter

logger = logging.getLogger(__name__)

MAX_BACKLOG_S = 5.0  # write backlog above which the arm stops, which bounds the memory in use
WRITE_RETRY_INTERVAL_S = 0.2
DISK_FULL_MESSAGE = "The disk is full. Free some space, and this episode is saved; it is lost if you quit first."


class Recorder:
    """Queues the writes of one episode at a time, in order."""

    def __init__(self, store: EpisodeStore) -> None:
        self._store = store
        self._executor = ThreadPoolExecutor(1, "recorder")
        self._submit_times: deque[float] = deque()
        self._writer: EpisodeWriter | None = None
        self._error: str | None = None
        self._is_disk_full = False
        self._closing = threading.Event()

    @property
    def fault(self) -> str | None:
        """The reason why the open episode is not being recorded, or None."""
        if self._is_disk_full:
            return DISK_FULL_MESSAGE
        try:
            backlog_s = time.monotonic() - self._submit_times[0]
        except IndexError:
            backlog_s = 0
        return self._error or ("The disk cannot keep up with the recording." if backlog_s > MAX_BACKLOG_S else None)

    def begin_episode(self, header: EpisodeHeader) -> None:
        """Queue the creation of an episode with `header`."""

        def create_writer() -> None:
            self._writer = self._store.create_writer(header, self._retry_while_disk_full)

        self._submit_write(create_writer)

    def add_tick(self, tick: Tick, images: dict[str, np.ndarray]) -> None:
        """Queue `tick` and its uint8 RGB `images` [height, width, 3], by camera name."""
        self._submit_write(lambda: self._writer.add_tick(tick, images) if self._writer else None)

    def finalize_episode(self, summary: EpisodeSummary) -> Future[str | None]:
        """Queue the end of the episode. The future's result is None once it is on disk, or else the error."""
        self._submit_write(lambda: self._writer.finalize_episode(summary) if self._writer else None)
        return self._executor.submit(self._pop_error)

    def close(self) -> None:
        """Finish the queued writes, without further retries on a full disk."""
        self._closing.set()
        self._executor.shutdown()

    def _retry_while_disk_full[T](self, write: Callable[[], T]) -> T:
        """Call `write` until it succeeds. `fault` stops the arm meanwhile, so the backlog stays small."""
        try:
            while True:
                try:
                    return write()
                except OSError as error:
                    self._is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
                    if not self._is_disk_full or self._closing.wait(WRITE_RETRY_INTERVAL_S):
                        raise
        finally:
            self._is_disk_full = False

    def _pop_error(self) -> str | None:
        error = self._error
        self._error = None
        self._writer = None
        return error

    def _submit_write(self, write: Callable[[], object]) -> None:
        self._submit_times.append(time.monotonic())
        self._executor.submit(self._run_write, write)

    def _run_write(self, write: Callable[[], object]) -> None:
        try:
            write()
        except Exception as error:
            logger.exception("Recording failed")
            self._writer = None
            self._error = f"The episode cannot be recorded: {error}"
        self._submit_times.popleft()
