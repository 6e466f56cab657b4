"""A SpaceMouse or a gamepad, read as Linux input events. Neither moves the arm unless its enable button is held.

The events are unpacked here, without `evdev`, because the emulator sends them through a pipe.
"""

import contextlib
import fcntl
import os
import select
import struct
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from etude_core.config.rigs.industrial import TeleopSettings
from etude_core.errors import EtudeError
from etude_core.storage.workspace import Workspace

INPUT_EVENT_STRUCT = struct.Struct("llHHi")  # seconds, microseconds, type, code, value
EV_SYN, EV_KEY, EV_REL, EV_ABS = range(4)
_SYN_DROPPED = 3  # a sync code: the kernel lost events, and one may have been the button's release
_AXIS_INFO = struct.Struct("6i")  # value, minimum, maximum, and three more
_GET_AXIS_INFO = 0x80184540  # EVIOCGABS, to which the axis is added
DEAD_ZONE_FRACTION = 0.1
RELATIVE_AXIS_TIMEOUT_S = 0.1  # a relative axis does not report its return to zero


@dataclass(frozen=True)
class InputMapping:
    """The Linux event codes of a device's axes and buttons."""

    axes: tuple[tuple[int, int], ...]  # the code and the sign for right, away and up, and for the rotations about them
    enable_button: int
    grip_button: int
    axis_range: int | None  # of every axis, in each direction; None queries the device


INPUT_MAPPINGS = {
    "spacemouse": InputMapping(
        ((0, 1), (1, -1), (2, -1), (3, 1), (4, -1), (5, -1)), enable_button=0x100, grip_button=0x101, axis_range=350
    ),
    # The left stick, right stick vertical, the D-pad and right stick horizontal; the left shoulder button, and A.
    "gamepad": InputMapping(
        ((0, 1), (1, -1), (4, -1), (17, 1), (16, 1), (3, -1)), enable_button=0x136, grip_button=0x130, axis_range=None
    ),
}


class TeleopInputDevice:
    """Reads the event device at `path` on a thread, and reopens it after a disconnect."""

    def __init__(self, kind: str, path: Path) -> None:
        self._mapping = INPUT_MAPPINGS[kind]
        self._path = path
        # By axis code: the deflection in [-1, 1] and its expiry time.
        self._deflections: dict[int, tuple[float, float]] = {}
        self._stop_event = threading.Event()
        self.is_connected = False
        self.enable_held = False
        self.grip_press_time = -np.inf  # of the last press while the enable button was held
        try:
            self._open_device()
        except OSError as error:
            raise EtudeError(
                f"The {kind} {path} cannot be opened ({error.strerror}); check teleop.source, and join the input group."
            ) from error
        self._thread = threading.Thread(target=self._run, name=kind, daemon=True)
        self._thread.start()

    def get_velocity(self) -> np.ndarray:
        """Return the twist [6] in the operator's frame, as fractions in [-1, 1].

        It is zero unless the enable button is held.
        """
        deflections, expiry_time = np.transpose([self._deflections.get(code, (0, 0)) for code, _ in self._mapping.axes])
        deflections = (
            np.clip(deflections, -1, 1) * [sign for _, sign in self._mapping.axes] * (time.monotonic() < expiry_time)
        )
        return (
            self.enable_held
            * np.sign(deflections)
            * np.maximum(np.abs(deflections) - DEAD_ZONE_FRACTION, 0)
            / (1 - DEAD_ZONE_FRACTION)
        )

    def close(self) -> None:
        """Stop the reader thread and close the device."""
        self._stop_event.set()
        self._thread.join()

    def _open_device(self) -> None:
        self._fd = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            self._axis_ranges = {code: self._read_axis_range(code) for code, _ in self._mapping.axes}
        except OSError:
            os.close(self._fd)
            raise
        self.is_connected = True

    def _read_axis_range(self, code: int) -> tuple[int, int]:
        if axis_range := self._mapping.axis_range:
            return -axis_range, axis_range
        return _AXIS_INFO.unpack(fcntl.ioctl(self._fd, _GET_AXIS_INFO + code, bytes(_AXIS_INFO.size)))[1:3]

    def _run(self) -> None:
        while self.is_connected or not self._stop_event.wait(0.3):
            with contextlib.suppress(OSError):
                if not self.is_connected:
                    self._open_device()
                try:
                    self._read_events()
                finally:
                    self.is_connected = False
                    self.enable_held = False
                    self._deflections = {}
                    os.close(self._fd)

    def _read_events(self) -> None:
        while not self._stop_event.is_set():
            if select.select([self._fd], [], [], 0.1)[0]:
                events = os.read(self._fd, 64 * INPUT_EVENT_STRUCT.size)
                if not events or len(events) % INPUT_EVENT_STRUCT.size:
                    return
                for _, _, event_type, code, value in INPUT_EVENT_STRUCT.iter_unpack(events):
                    self._handle_event(event_type, code, value)

    def _handle_event(self, event_type: int, code: int, value: int) -> None:
        if (event_type, code) == (EV_SYN, _SYN_DROPPED):
            self.enable_held = False
            self._deflections = {}
        elif (event_type, code) == (EV_KEY, self._mapping.enable_button):
            self.enable_held = bool(value)
        elif (event_type, code, value) == (EV_KEY, self._mapping.grip_button, 1) and self.enable_held:
            self.grip_press_time = time.monotonic()
        elif event_type in (EV_REL, EV_ABS) and code in self._axis_ranges:
            low, high = self._axis_ranges[code]
            expiry_time = time.monotonic() + RELATIVE_AXIS_TIMEOUT_S if event_type == EV_REL else np.inf
            self._deflections[code] = (2 * value - low - high) / max(1, high - low), expiry_time


@contextlib.contextmanager
def open_input_device(workspace: Workspace, settings: TeleopSettings) -> Iterator[TeleopInputDevice | None]:
    """Open the device of `settings` for the duration of the context. Yields None for `keys`."""
    if settings.device == "keys":
        yield None
    else:
        with contextlib.closing(TeleopInputDevice(settings.device, workspace.resolve_path(settings.source))) as device:
            yield device
