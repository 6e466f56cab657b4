"""Turns joint targets into one point for each controller cycle, within speed, acceleration and jerk limits.

Every path ends at rest, and is validated point by point before it replaces the current one. The arm therefore always
has a valid stopping path, whether or not another target arrives.
"""

import math

import numpy as np
from ruckig import ControlInterface, InputParameter, Result, Ruckig, RuckigError, Synchronization, Trajectory

from etude_core.schema.robot_spec import WorkcellSpec
from etude_robot.drivers.industrial.kinematic_models import KINEMATIC_MODELS
from etude_robot.drivers.industrial.kinematics import Kinematics, compute_rotation_angle

TRACKING_SPEED_FRACTION = 0.92  # of the speed limits; above TARGET_SPEED_FRACTION, so that the arm catches up
MAX_TRAJECTORY_DURATION_S = 5.0
# Fractions of the distance and of the speed. A shorter path overshoots less; the next target covers the rest.
_PLANNING_ATTEMPTS = ((1.0, 1.0), (1.0, 0.7), (0.4, 0.7))


class TrajectoryLimits:
    """The limits of `workcell`, widened to include the arm's initial `joints`."""

    def __init__(self, workcell: WorkcellSpec, joints: np.ndarray) -> None:
        self._workcell = workcell
        self._kinematics = Kinematics(KINEMATIC_MODELS[workcell.model], workcell.tcp_offset)
        initial_values = np.append(self._kinematics.compute_tcp_frame(joints)[:3, 3], joints)
        low = np.append(workcell.low, workcell.joint_low)
        high = np.append(workcell.high, workcell.joint_high)
        self._low = np.where(initial_values < low, initial_values - 0.1, low)
        self._high = np.where(initial_values > high, initial_values + 0.1, high)

    def compute_min_step_duration(self, path: np.ndarray) -> float:
        """Return the seconds that the slowest step of `path` [points, joints] takes at the speed limits."""
        return self._compute_step_duration(path, self._kinematics.compute_tcp_frame(path))

    def allows_path(self, path: np.ndarray, period_s: float = math.inf) -> bool:
        """Return whether `path` [points, joints], with a point every `period_s`, is within all limits."""
        frames = self._kinematics.compute_tcp_frame(path)
        values = np.hstack([frames[:, :3, 3], path])
        return (
            bool(((self._low <= values) & (values <= self._high)).all())
            and self._compute_step_duration(path, frames) <= period_s
        )

    def _compute_step_duration(self, path: np.ndarray, frames: np.ndarray) -> float:
        return max(
            np.linalg.norm(np.diff(frames[:, :3, 3], axis=0), axis=1).max() / self._workcell.tool_speed,
            compute_rotation_angle(frames[:-1], frames[1:]).max() / self._workcell.angular_speed,
            np.abs(np.diff(path, axis=0)).max() / self._workcell.joint_speed,
        )


class TrajectoryGenerator:
    """An online trajectory generator that starts at rest at `joints`, in degrees."""

    def __init__(self, workcell: WorkcellSpec, joints: np.ndarray, period_s: float, rate_limits: np.ndarray) -> None:
        """`rate_limits` holds each joint's speed, acceleration and jerk limits [3, joints]."""
        self._limits = TrajectoryLimits(workcell, joints)
        self._period_s = period_s
        self._max_speeds = rate_limits[0]
        # Never set intermediate positions: ruckig sends those to its vendor's server.
        self._ruckig = Ruckig(len(joints))
        self._ruckig_input = InputParameter(len(joints))
        self._ruckig_input.max_acceleration = rate_limits[1].tolist()
        self._ruckig_input.max_jerk = rate_limits[2].tolist()
        self._ruckig_input.synchronization = Synchronization.Phase
        self._trajectory: Trajectory = None
        self._path = joints[None].copy()
        self._index = 0

    @property
    def is_moving(self) -> bool:
        """Whether the current path has points left."""
        return self._index < len(self._path) - 1

    def step(self) -> np.ndarray:
        """Advance by one cycle and return its joint angles [joints]."""
        self._index += self.is_moving
        return self._path[self._index]

    def set_target(self, target: np.ndarray) -> None:
        """Replan toward the joint angles `target` [joints]. The current path is kept if no new one is valid."""
        if np.array_equal(target, self._path[-1]):
            return
        current_joints = self._path[self._index]
        ruckig_input = self._ruckig_input
        duration_s = (
            max(self._limits.compute_min_step_duration(np.array([current_joints, target])), 1e-9)
            / TRACKING_SPEED_FRACTION
        )
        speeds = np.clip(
            np.abs(target - current_joints) / duration_s,
            0.02 * self._max_speeds,
            TRACKING_SPEED_FRACTION * self._max_speeds,
        )
        ruckig_input.control_interface = ControlInterface.Position
        for distance_fraction, speed_scale in _PLANNING_ATTEMPTS:
            end_joints = (
                target if distance_fraction == 1 else current_joints + distance_fraction * (target - current_joints)
            )
            ruckig_input.target_position = end_joints.tolist()
            ruckig_input.max_velocity = (speed_scale * speeds).tolist()
            if self._try_replan(MAX_TRAJECTORY_DURATION_S, end_joints):
                return

    def stop_motion(self) -> None:
        """Brake as fast as the limits allow.

        The current path is kept if it ends sooner, or if braking violates a limit.
        """
        if self.is_moving:
            self._ruckig_input.control_interface = ControlInterface.Velocity
            self._try_replan((len(self._path) - 2 - self._index) * self._period_s)

    def _try_replan(self, max_duration_s: float, end_joints: np.ndarray | None = None) -> bool:
        ruckig_input = self._ruckig_input
        current_joints = self._path[self._index]
        zeros = [0.0] * len(current_joints)
        current_state = (
            self._trajectory.at_time(self._index * self._period_s)
            if self.is_moving
            else (current_joints.tolist(), zeros, zeros)
        )
        ruckig_input.current_position, ruckig_input.current_velocity, ruckig_input.current_acceleration = current_state
        trajectory = Trajectory(len(current_joints))
        try:
            if (
                self._ruckig.calculate(ruckig_input, trajectory) != Result.Working
                or not 0 < trajectory.duration <= max_duration_s
            ):
                return False
        except RuckigError:
            return False
        times = np.minimum(
            np.arange(math.ceil(trajectory.duration / self._period_s) + 1) * self._period_s, trajectory.duration
        )
        path = np.array([trajectory.at_time(time)[0] for time in times.tolist()])
        if end_joints is not None:
            path[-1] = end_joints  # it differs by rounding only
        if not self._limits.allows_path(path, self._period_s):
            return False
        self._trajectory = trajectory
        self._path = path
        self._index = 0
        return True
