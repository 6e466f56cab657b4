"""Measures the resident memory of a process tree."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import psutil

SAMPLE_PERIOD_S = 0.25


@dataclass
class PeakMemory:
    resident_gb: float = 0.0


def measure_resident_bytes(process: psutil.Process) -> int:
    """Return the sum over `process` and its descendants. A shared library counts once for each process."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return sum(member.memory_info().rss for member in [process, *process.children(recursive=True)])
    return 0


@contextlib.contextmanager
def track_peak_memory(process: psutil.Process) -> Iterator[PeakMemory]:
    """Sample the memory of `process` and its descendants on a thread, and keep the maximum in the yielded object."""
    peak = PeakMemory()
    stop_event = threading.Event()

    def sample_memory() -> None:
        while not stop_event.wait(SAMPLE_PERIOD_S):
            peak.resident_gb = max(peak.resident_gb, measure_resident_bytes(process) / 1e9)

    thread = threading.Thread(target=sample_memory)
    thread.start()
    try:
        yield peak
    finally:
        stop_event.set()
        thread.join()
