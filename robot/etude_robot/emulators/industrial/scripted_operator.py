"""A scripted operator on a SpaceMouse, whose input events reach the real driver through a named pipe."""

import contextlib
import os
from collections import deque
from pathlib import Path

import numpy as np

from etude_robot.emulators.industrial.simulation import WorkcellSimulation
from etude_robot.emulators.industrial.tasks import Waypoint
from etude_robot.teleop.input_devices import DEAD_ZONE_FRACTION, EV_ABS, EV_KEY, INPUT_EVENT_STRUCT, INPUT_MAPPINGS

FULL_DEFLECTION_DISTANCE_MM = 60.0  # from a waypoint, beyond which the deflection saturates
GRIPPER_WAIT_S = 0.9  # for the gripper to open or close
UPDATE_PERIOD_S = 0.03  # between two deflections
_SPACEMOUSE = INPUT_MAPPINGS["spacemouse"]


class ScriptedOperator:
    def __init__(self, simulation: WorkcellSimulation, path: Path) -> None:
        os.mkfifo(path)
        self._pipe_fd = os.open(path, os.O_RDWR | os.O_NONBLOCK)  # open for reading too, so that it needs no reader
        self._simulation = simulation
        self._next_update_time = 0.0
        self._waypoints: deque[Waypoint] = deque()

    @property
    def is_busy(self) -> bool:
        return bool(self._waypoints)

    def follow_waypoints(self, waypoints: list[Waypoint]) -> None:
        """Release the SpaceMouse, and replace the remaining waypoints."""
        self._waypoints = deque(waypoints)
        self.send_deflection(np.zeros(6), enable_held=False)

    def send_deflection(self, deflection: np.ndarray, enable_held: bool, grip_pressed: bool = False) -> None:
        """Write the input events for `deflection` [6], in fractions from -1 to 1, and for both buttons."""
        assert _SPACEMOUSE.axis_range
        values = np.rint(_SPACEMOUSE.axis_range * deflection).astype(int).tolist()
        events = [(EV_ABS, code, sign * value) for (code, sign), value in zip(_SPACEMOUSE.axes, values, strict=True)]
        events += [(EV_KEY, _SPACEMOUSE.enable_button, enable_held), (EV_KEY, _SPACEMOUSE.grip_button, grip_pressed)]
        with contextlib.suppress(BlockingIOError):
            os.write(self._pipe_fd, b"".join(INPUT_EVENT_STRUCT.pack(0, 0, *event) for event in events))

    def step(self, now: float) -> None:
        """Deflect the SpaceMouse toward the next waypoint. `now` is the monotonic time in s."""
        if not self._waypoints or now < self._next_update_time:
            return
        simulation = self._simulation
        waypoint = self._waypoints[0]
        self._next_update_time = now + UPDATE_PERIOD_S
        offset_mm = waypoint.position_mm + simulation.table_center_mm - simulation.tcp_position
        distance = np.linalg.norm(offset_mm)
        if waypoint.gripper_closed != (simulation.grip > 0.3):
            self.send_deflection(np.zeros(6), enable_held=True, grip_pressed=True)
            self._next_update_time = now + GRIPPER_WAIT_S
        elif distance > waypoint.tolerance_mm:
            fractions = offset_mm / max(FULL_DEFLECTION_DISTANCE_MM, distance)
            self.send_deflection(
                np.append(DEAD_ZONE_FRACTION * np.sign(fractions) + (1 - DEAD_ZONE_FRACTION) * fractions, np.zeros(3)),
                enable_held=True,
            )
        else:
            self._waypoints.popleft()
            if not self._waypoints:
                self.follow_waypoints([])
