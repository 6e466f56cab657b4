"""The safety filter of an industrial arm: the box, TCP speed, contact force, joint ranges and singularities.

Units are mm, degrees, newtons and seconds, in the arm's world frame. The TCP is the tool center point.
"""

import numpy as np

from etude_core.schema.robot_spec import PositionActionSpace, RobotSpec, Vector, WorkcellSpec
from etude_robot.drivers.industrial.kinematic_models import KINEMATIC_MODELS
from etude_robot.drivers.industrial.kinematics import (
    Kinematics,
    compute_min_singular_value,
    compute_rotation_angle,
    compute_twist,
    solve_joint_step,
)
from etude_robot.drivers.industrial.workcell import (
    BOX_MARGIN_MM,
    JOINT_MARGIN_DEG,
    POSE_AXES,
    TARGET_SPEED_FRACTION,
    WRENCH_AXES,
    get_joint_names,
)
from etude_robot.interfaces import Setpoint

BOX_TOLERANCE_MM = 5.0  # outside the box, beyond which the arm faults; a compliant arm deflects slightly
# Thresholds on the smallest singular value of the weighted Jacobian.
SINGULARITY_SLOWDOWN_THRESHOLD = 0.15
SINGULARITY_STOP_THRESHOLD = 0.04
CONTACT_FORCE_FRACTION = 0.5  # of the force limit, above which motion into the contact is blocked
MAX_TRACKING_LAG_S = 0.45  # travel time by which a target may lead the arm before it slows; it stops at twice that
ARRIVAL_TOLERANCE_MM = 1.0  # the angular tolerance in degrees is a fifth of this

# Tried in order: the full step, its translation only, and its rotation only.
_STEP_AXIS_MASKS = np.array([[1, 1, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1]])


class WorkcellSafetyFilter:
    """Enforces the limits of `workcell`. It is stateless, so that a journal replays exactly."""

    def __init__(self, spec: RobotSpec, workcell: WorkcellSpec) -> None:
        assert isinstance(spec.action_space, PositionActionSpace)
        self._workcell = workcell
        self._max_step = np.array(spec.action_space.max_step)
        self._kinematics = Kinematics(KINEMATIC_MODELS[workcell.model], workcell.tcp_offset)
        self._is_cartesian = spec.action_space.names[:6] == POSE_AXES
        self._joint_indices = _find_state_indices(spec, get_joint_names(workcell))
        self._position_indices = _find_state_indices(spec, POSE_AXES[:3])
        self._force_indices = _find_state_indices(spec, WRENCH_AXES[:3])
        # Travel time at the speed limits that one action may cover.
        self._time_budget_s = TARGET_SPEED_FRACTION / spec.rate_hz
        self._box_bounds = np.add(workcell.low, BOX_MARGIN_MM), np.add(workcell.high, -BOX_MARGIN_MM)
        self._joint_bounds = (
            np.add(workcell.joint_low, JOINT_MARGIN_DEG),
            np.add(workcell.joint_high, -JOINT_MARGIN_DEG),
        )

    def get_joint_positions(self, state: np.ndarray) -> np.ndarray:
        """Return the joint angles [joints] in `state` [state_dim]."""
        return state[self._joint_indices]

    def detect_fault(self, state: np.ndarray) -> str | None:
        """Return a fault message if `state` is outside the box or a joint's range by more than the tolerance."""
        tcp_position = state[self._position_indices]
        joints = self.get_joint_positions(state)
        workcell = self._workcell
        violation_mm = np.maximum(workcell.low - tcp_position, tcp_position - workcell.high)
        if violation_mm.max() > BOX_TOLERANCE_MM:
            axis = POSE_AXES[violation_mm.argmax()]
            return f"The tool is outside the box along {axis}; jog it back in with the pendant."
        violation_deg = np.maximum(workcell.joint_low - joints, joints - workcell.joint_high)
        if violation_deg.max() > JOINT_MARGIN_DEG:
            return f"Joint {violation_deg.argmax() + 1} is at the end of its range; jog it back with the pendant."
        return None

    def has_arrived(self, state: np.ndarray, joints: np.ndarray) -> bool:
        """Return whether the measured TCP pose of `state` is within tolerance of that of the target `joints`."""
        translation, rotation, _ = self._compute_tracking_error(state, joints)
        return max(translation, 5 * rotation) < ARRIVAL_TOLERANCE_MM

    def velocity_to_action(self, velocity: Vector, previous: np.ndarray, joints: np.ndarray) -> Vector:
        """Return the action that moves from the `previous` action and its `joints` at `velocity` for one tick.

        `velocity` [7] holds the TCP twist and the grip rate, as fractions in [-1, 1] of their speed limits. The result
        is empty if it has the wrong length or is not finite.
        """
        if len(velocity) != len(POSE_AXES) + 1 or not np.isfinite(velocity).all():
            return ()
        fractions = np.clip(velocity, -1, 1)
        max_speeds = np.repeat([self._workcell.tool_speed, self._workcell.angular_speed], 3)
        step = fractions[:6] * max_speeds * self._time_budget_s
        if not self._is_cartesian:
            step = solve_joint_step(self._kinematics.compute_frame_and_jacobian(joints)[1], step)
            excess = np.abs(step / self._max_step[:-1]).max()
            step /= max(1, excess)
        return tuple((previous + np.append(step, fractions[6] * self._max_step[-1])).tolist())

    def clamp_to_workcell(
        self, action: np.ndarray, previous: Setpoint, state: np.ndarray, speed_scale: float
    ) -> Setpoint:
        """Return the setpoint that moves from `previous` as far toward `action` [action_dim] as is safe.

        `speed_scale` is the usable fraction of the speed limits. The grip, which is the last axis, passes unchanged.
        """
        previous_action, joints = previous
        setpoint = None
        if (action[:-1] != previous_action[:-1]).any():
            force = state[self._force_indices]
            force_limit_n = self._workcell.force
            is_in_contact = force_limit_n and np.linalg.norm(force) > CONTACT_FORCE_FRACTION * force_limit_n
            contact_normal = force / np.linalg.norm(force) if is_in_contact else np.zeros(3)
            limit_step = self._limit_cartesian_step if self._is_cartesian else self._limit_joint_step
            setpoint = limit_step(
                action[:-1], (previous_action[:-1], joints), state, contact_normal, speed_scale * self._time_budget_s
            )
        target, joints = setpoint or (previous_action[:-1], joints)
        return np.append(target, action[-1]), joints

    def _compute_tracking_error(self, state: np.ndarray, joints: np.ndarray) -> tuple[float, float, float]:
        """Return the TCP's translation error, its rotation error and the largest joint error."""
        measured_joints = self.get_joint_positions(state)
        measured_frame, target_frame = self._kinematics.compute_tcp_frame(np.array([measured_joints, joints]))
        # A redundant arm under Cartesian control chooses its own joint angles.
        joint_error = 0.0 if self._is_cartesian and len(joints) > 6 else np.abs(joints - measured_joints).max()
        return (
            float(np.linalg.norm((target_frame - measured_frame)[:3, 3])),
            float(compute_rotation_angle(measured_frame, target_frame)),
            joint_error,
        )

    def _compute_min_duration(self, translation: float, rotation: float, joint_step: float) -> float:
        """Return the time in seconds that a move takes at the speed limits."""
        workcell = self._workcell
        return max(
            translation / workcell.tool_speed, rotation / workcell.angular_speed, joint_step / workcell.joint_speed
        )

    def _compute_step_fraction(
        self, step: np.ndarray, twist: np.ndarray, joints: np.ndarray, state: np.ndarray, time_budget_s: float
    ) -> float:
        """Return the fraction of the joint `step`, whose TCP motion is `twist`, that fits in `time_budget_s`.

        The budget shrinks while the arm lags behind, which bounds the distance between the arm and its target.
        """
        translation, rotation = np.linalg.norm(twist.reshape(2, 3), axis=1)
        duration_s = self._compute_min_duration(translation, rotation, np.abs(step).max())
        lag_s = self._compute_min_duration(*self._compute_tracking_error(state, joints))
        if (
            lag_s > MAX_TRACKING_LAG_S
            and self._compute_min_duration(*self._compute_tracking_error(state, joints + 0.01 * step)) > lag_s
        ):
            time_budget_s *= (2 - lag_s / MAX_TRACKING_LAG_S) * (lag_s < 1.95 * MAX_TRACKING_LAG_S)
        return 1.0 if duration_s <= time_budget_s else time_budget_s / duration_s

    def _limit_cartesian_step(
        self,
        target: np.ndarray,
        previous: Setpoint,
        state: np.ndarray,
        contact_normal: np.ndarray,
        time_budget_s: float,
    ) -> Setpoint | None:
        """Return the safe pose [6] toward `target` with its joint angles, or None if no part of the step is safe.

        `contact_normal` [3] is the unit direction of the contact force, or zero without contact.
        """
        pose, joints = previous
        frame, jacobian = self._kinematics.compute_frame_and_jacobian(joints)
        if (normal_step := (target - pose)[:3] @ contact_normal) < 0:
            box = _widen_bounds(self._box_bounds, pose[:3])
            target = np.append(np.clip(target[:3] - normal_step * contact_normal, *box), target[3:])
        singular_value = compute_min_singular_value(jacobian)
        for axis_mask in _STEP_AXIS_MASKS:
            next_pose = np.where(axis_mask, target, pose)
            twist = compute_twist(frame, self._kinematics.pose_to_matrix(next_pose))
            step = solve_joint_step(jacobian, twist)
            fraction = self._compute_step_fraction(step, twist, joints, state, time_budget_s)
            if (
                singular_value < SINGULARITY_SLOWDOWN_THRESHOLD
                and compute_min_singular_value(self._kinematics.compute_frame_and_jacobian(joints + fraction * step)[1])
                < singular_value
            ):
                margin = singular_value - SINGULARITY_STOP_THRESHOLD
                ramp = margin / (SINGULARITY_SLOWDOWN_THRESHOLD - SINGULARITY_STOP_THRESHOLD)
                speed_scale = max(0.1, ramp) if margin > 0 else 0.0
                fraction = self._compute_step_fraction(step, twist, joints, state, speed_scale * time_budget_s)
            next_pose = next_pose if fraction == 1 else pose + fraction * (next_pose - pose)
            if (next_pose != pose).any():
                solution = self._kinematics.solve_inverse_kinematics(
                    self._kinematics.pose_to_matrix(next_pose), joints, *_widen_bounds(self._joint_bounds, joints)
                )
                max_joint_step = self._workcell.joint_speed * time_budget_s / TARGET_SPEED_FRACTION
                if solution is not None and np.abs(solution - joints).max() <= max_joint_step:
                    return next_pose, solution
        return None

    def _limit_joint_step(
        self,
        target: np.ndarray,
        previous: Setpoint,
        state: np.ndarray,
        contact_normal: np.ndarray,
        time_budget_s: float,
    ) -> Setpoint | None:
        """Return the safe joint angles toward `target`, as both parts of a setpoint, or None if there are none."""
        joints = previous[1]
        frame, jacobian = self._kinematics.compute_frame_and_jacobian(joints)
        step = target - joints
        box = _widen_bounds(self._box_bounds, frame[:3, 3])
        fraction = self._compute_step_fraction(step, jacobian @ step, joints, state, time_budget_s)
        target = target if fraction == 1 else joints + fraction * step
        tcp_position = self._kinematics.compute_tcp_frame(target)[:3, 3]
        normal_step = min(0, (tcp_position - frame[:3, 3]) @ contact_normal)
        allowed_position = np.clip(tcp_position - normal_step * contact_normal, *box)
        if (allowed_position != tcp_position).any():
            # Slide along the wall, 0.05 mm inside it, and keep the requested rotation.
            offset = allowed_position - tcp_position
            correction = np.append(offset + 0.05 * np.sign(offset), np.zeros(3))
            sliding_step = target + solve_joint_step(jacobian, correction) - joints
            twist = jacobian @ sliding_step
            target = joints + sliding_step * self._compute_step_fraction(
                sliding_step, twist, joints, state, time_budget_s
            )
            is_stalled = np.abs(sliding_step).max() < 0.05 * fraction * np.abs(step).max()
            if is_stalled or not _is_within_bounds(self._kinematics.compute_tcp_frame(target)[:3, 3], box):
                return None
        return (target, target) if _is_within_bounds(target, _widen_bounds(self._joint_bounds, joints)) else None


def _find_state_indices(spec: RobotSpec, names: tuple[str, ...]) -> list[int]:
    return [spec.state_names.index(name) for name in names if name in spec.state_names]


def _widen_bounds(bounds: tuple[np.ndarray, np.ndarray], current_values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Extend `bounds` to include `current_values`, so that a value beyond a limit can only move back."""
    return np.minimum(bounds[0], current_values), np.maximum(bounds[1], current_values)


def _is_within_bounds(values: np.ndarray, bounds: tuple[np.ndarray, np.ndarray]) -> bool:
    return bool(((bounds[0] <= values) & (values <= bounds[1])).all())
