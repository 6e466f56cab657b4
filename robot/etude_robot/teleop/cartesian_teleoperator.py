"""Teleoperation of an industrial arm: a TCP velocity from an input device and from the terminal's keys."""

import math
import time
from collections.abc import Callable

import numpy as np

from etude_core.config.rig_config import RigConfig
from etude_robot.drivers.industrial.kinematics import xyzwpr_to_matrix
from etude_robot.drivers.industrial.workcell import GRIP_TRAVEL_TIME_S, POSE_AXES, TARGET_SPEED_FRACTION
from etude_robot.teleop.input_devices import TeleopInputDevice

DEGREES_PER_MM = 0.4  # rotation of a jog step for each mm of `teleop.step_mm`
JOG_STEP_TIMEOUT_S = 0.5  # after which the remainder of a jog step is dropped
GRIP_COMMAND_DURATION_S = 1.5 * GRIP_TRAVEL_TIME_S
GRIP_OPEN_THRESHOLD = 20.0  # above it the gripper may hold an object, so the button opens it


class CartesianTeleoperator:
    """A `Teleoperator` that adds key jogs to the deflection of `device`.

    `get_grip` returns the current grip, from 0 (open) to 100.
    """

    def __init__(self, rig_config: RigConfig, device: TeleopInputDevice | None, get_grip: Callable[[], float]) -> None:
        self._device = device
        self._get_grip = get_grip
        self._operator_to_world = xyzwpr_to_matrix((0, 0, 0, 0, 0, rig_config.teleop.turn_deg))[:3, :3]
        seconds_per_step_mm = np.repeat(
            [1 / rig_config.cell.tool_speed_mm_s, DEGREES_PER_MM / rig_config.cell.turn_speed_deg_s], 3
        )
        # The duration of one jog step on each axis, in ticks at full speed.
        self._jog_step_ticks = (
            rig_config.teleop.step_mm * seconds_per_step_mm * rig_config.rate_hz / TARGET_SPEED_FRACTION
        )
        self._remaining_ticks = np.zeros(6)
        self._jog_press_times = np.full(6, -math.inf)
        self._grip_direction = 0
        self._grip_press_time = -math.inf

    def jog_axis(self, axis: str, direction: int) -> None:
        """Start one step along `axis` in `direction`, 1 or -1.

        It replaces the remainder of the previous step, so key repeats do not accumulate.
        """
        if axis == "grip":
            self._grip_direction = direction
            self._grip_press_time = time.monotonic()
        elif axis in POSE_AXES:
            index = POSE_AXES.index(axis)
            self._remaining_ticks[index] = direction * self._jog_step_ticks[index]
            self._jog_press_times[index] = time.monotonic()

    def get_action(self) -> np.ndarray | None:
        """Return the world-frame TCP twist and the grip rate [7], as fractions of their speed limits.

        Returns None while the device is disconnected. Each call consumes one tick of any jog step.
        """
        now = time.monotonic()
        device = self._device
        velocity = np.clip(self._remaining_ticks, -1, 1) * (now - self._jog_press_times < JOG_STEP_TIMEOUT_S)
        self._remaining_ticks -= velocity
        if device:
            if not device.is_connected:
                return None
            velocity = np.clip(velocity + device.get_velocity(), -1, 1)
            if device.grip_press_time > self._grip_press_time:
                self._grip_direction = 1 if self._get_grip() < GRIP_OPEN_THRESHOLD else -1
                self._grip_press_time = device.grip_press_time
        grip_rate = self._grip_direction * (now - self._grip_press_time < GRIP_COMMAND_DURATION_S)
        return np.append(velocity.reshape(2, 3) @ self._operator_to_world.T, grip_rate)

    def mirror_action(self, action: np.ndarray | None) -> None:
        """Do nothing: a velocity command starts from the arm's current pose at a takeover."""
