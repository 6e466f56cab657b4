"""The workload that Etude and the baselines share, and how it is timed."""

import contextlib
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

import numpy as np

CAMERAS = ("top", "wrist")
HEIGHT = 480
WIDTH = 640
ACTION_DIM = 6
RATE_HZ = 30
CHUNK_TICKS = 6
TASK = "put the cube in the bowl"
BATCH_SIZE = 256
TRANSITION_COUNT = 1000  # in the replay buffer
HIL_SERL_HIDDEN_DIM = 256
SCORED_STEP = 100
# The numbers of timed calls.
ROUND_TRIP_COUNT = 1000
DECISION_COUNT = 100
UPDATE_COUNT = 200
# A random pause before each decision keeps the requests from locking to one phase of LeRobot's polling.
MAX_PAUSE_S = 0.002


def make_frames() -> dict[str, np.ndarray]:
    """Return an RGB uint8 frame [HEIGHT, WIDTH, 3] for each camera.

    Noise suffices, since neither side compresses it.
    """
    rng = np.random.default_rng(0)
    return {camera: rng.integers(256, size=(HEIGHT, WIDTH, 3), dtype=np.uint8) for camera in CAMERAS}


def measure_median_ms(function: Callable[[], object], repeat_count: int, max_pause_s: float = 0.0) -> float:
    """Return the median duration of `repeat_count` calls, after a tenth as many warm-up calls and at least one."""
    durations_s = []
    for pause_s in np.random.default_rng(0).uniform(0, max_pause_s, max(1, repeat_count // 10) + repeat_count):
        if pause_s:
            time.sleep(pause_s)
        start_time = time.perf_counter()
        function()
        durations_s.append(time.perf_counter() - start_time)
    return 1000 * statistics.median(durations_s[-repeat_count:])


def find_free_port() -> int:
    """Return a free TCP port on the loopback interface."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def start_server(module: str, *arguments: object) -> Iterator[None]:
    """Run `serve` of this package's `module` in another process. It must print "ready" just before it listens."""
    command = [sys.executable, "-m", f"{__package__}.{module}", "serve", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            if not server.stdout or b"ready\n" not in server.stdout:
                raise RuntimeError(f"The server of {module} did not start.")
            time.sleep(0.5)
            yield
        finally:
            server.kill()


def run_named_function(*functions: Callable[..., object]) -> None:
    """Call the one of `functions` that the command line names, print its result and exit."""
    print({function.__name__: function for function in functions}[sys.argv[1]](*sys.argv[2:]), flush=True)
    os._exit(0)  # LeRobot's prefetching thread is still inside torch, and would abort an orderly exit
