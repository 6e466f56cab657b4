"""A reader thread for each camera, which keeps the latest frame and reopens the device after a failure."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from etude_core.config.rig_config import CameraSettings, RigConfig
from etude_core.errors import EtudeError
from etude_core.plugins.process import START_TIMEOUT_S
from etude_core.storage.calibration_store import Latency
from etude_core.storage.workspace import Workspace
from etude_robot.drivers.plugin import loader
from etude_robot.interfaces import Frame

STALE_FRAME_TIMEOUT_S = 0.14  # without a new frame, after which the camera faults
REOPEN_TIMEOUT_S = 2.0
FIRST_FRAME_TIMEOUT_S = 5.0

# A source opens its device and yields frames stamped on the monotonic clock, or None after a short wait without one.
FrameSource = Callable[[], Iterator[Frame | None]]


class CameraStream:
    """Reads `source` on a thread. `latency_s` is subtracted from each frame's timestamp."""

    def __init__(self, name: str, settings: CameraSettings, source: FrameSource, latency_s: float = 0.0) -> None:
        self.name = name
        self.latest_frame: Frame | None = None
        self._shape = settings.height, settings.width, 3
        self._source = source
        self._latency_s = latency_s
        self._first_frame_timeout_s = START_TIMEOUT_S if settings.kind == "plugin" else FIRST_FRAME_TIMEOUT_S
        self._last_arrival_time = -np.inf
        self._error: str | None = None
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    @property
    def fault(self) -> str | None:
        """The reason why the camera has no current frame, or None."""
        if time.monotonic() - self._last_arrival_time <= STALE_FRAME_TIMEOUT_S:
            return None
        return f"Camera {self.name} {self._error or 'is frozen: it delivers no new frame'}."

    def wait_for_frame(self) -> Frame:
        """Block until there is a current frame and return it. Raises `EtudeError` on an error or a timeout."""
        deadline = time.monotonic() + self._first_frame_timeout_s
        while (fault := self.fault) or self.latest_frame is None:
            if self._error or time.monotonic() > deadline:
                raise EtudeError(fault)
            time.sleep(0.01)
        return self.latest_frame

    def close(self) -> None:
        """Stop the reader thread."""
        self._stop_event.set()
        self._thread.join(0.5)  # a read from a dead V4L2 device can block for ten seconds

    def _run(self) -> None:
        while not self._stop_event.is_set():
            try:
                self._read_frames(self._source())
            except (EtudeError, OSError, RuntimeError) as error:  # the RealSense SDK raises RuntimeError
                self._error = str(error) if isinstance(error, EtudeError) else f"failed: {error}"
            self._stop_event.wait(0.3)

    def _read_frames(self, frames: Iterator[Frame | None]) -> None:
        open_time = time.monotonic()
        for frame in frames:
            if frame and frame.image.shape != self._shape:
                height, width, _ = self._shape
                actual_size = f"{frame.image.shape[1]}x{frame.image.shape[0]}"
                raise EtudeError(f"gives {actual_size}, but rig.toml has width={width} and height={height}")
            # Sensor noise makes all live frames differ, so an identical frame is a driver's stale buffer.
            if frame and not (self.latest_frame and np.array_equal(frame.image, self.latest_frame.image)):
                self.latest_frame = Frame(frame.image, frame.time - self._latency_s)
                self._last_arrival_time = time.monotonic()
                self._error = None
            if (
                self._stop_event.is_set()
                or time.monotonic() - max(open_time, self._last_arrival_time) > REOPEN_TIMEOUT_S
            ):
                return


def _make_frame_source(settings: CameraSettings, workspace: Workspace, python: str) -> FrameSource:
    path = workspace.resolve_path(settings.source)
    if settings.kind == "plugin":
        return lambda: loader.stream_frames(settings, python, workspace.root)
    if settings.kind == "opencv":
        from etude_robot.cameras import opencv

        return lambda: opencv.stream_frames(path, settings)
    if settings.kind == "emulated":
        from etude_robot.cameras import emulated

        return lambda: emulated.stream_frames(path)
    try:
        from etude_robot.cameras import realsense
    except ImportError as error:
        raise EtudeError(f"RealSense cameras need Etude's `realsense` extra and libusb ({error}).") from error
    return lambda: realsense.stream_frames(lambda: realsense.find_device(settings.source), settings)


class CameraSet:
    """The `Cameras` of a rig. `latencies_s`, by camera name, defaults to the workspace's measured latencies."""

    def __init__(
        self, workspace: Workspace, rig_config: RigConfig, latencies_s: Mapping[str, float] | None = None
    ) -> None:
        if latencies_s is None:
            latencies_s = (workspace.calibration_store.read("latency", Latency) or Latency()).cameras
        self.streams = [
            CameraStream(
                name, settings, _make_frame_source(settings, workspace, rig_config.python), latencies_s.get(name, 0.0)
            )
            for name, settings in rig_config.cameras.items()
        ]

    def wait_for_frames(self) -> dict[str, Frame]:
        """Block until every camera has a current frame, and return the frames by camera name."""
        return {stream.name: stream.wait_for_frame() for stream in self.streams}

    @property
    def fault(self) -> str | None:
        """The faults of all cameras, or None."""
        return " ".join(filter(None, (stream.fault for stream in self.streams))) or None

    def capture_frames(self, required: bool) -> dict[str, Frame]:
        """Return each camera's latest frame without blocking. `required` has no effect on real cameras."""
        return {stream.name: stream.latest_frame for stream in self.streams if stream.latest_frame}

    def close(self) -> None:
        """Stop all reader threads."""
        for stream in self.streams:
            stream.close()
