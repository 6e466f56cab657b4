"""Forward and inverse kinematics of a serial arm, in mm and degrees.

A frame is a homogeneous transform [4, 4] in the arm's world frame. A twist [6] is a translation and a rotation vector.
The TCP is the tool center point.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from etude_core.schema.robot_spec import Vector
from etude_robot.drivers.industrial.kinematic_models import KinematicModel

CHARACTERISTIC_LENGTH_MM = 300.0  # the translation that is weighted equally with one radian
_TWIST_WEIGHTS = np.array([math.degrees(1 / CHARACTERISTIC_LENGTH_MM)] * 3 + [1.0] * 3)
_DAMPING = 1e-5
_IK_TOLERANCE = 1e-3  # weighted degrees: 5 micrometres


def xyzwpr_to_matrix(xyzwpr: ArrayLike) -> np.ndarray:
    """Convert x, y, z, w, p, r to a frame whose rotation is Rz(r) Ry(p) Rx(w)."""
    x, y, z, *angles = np.asarray(xyzwpr, float).tolist()
    (cw, cp, cr) = np.cos(np.radians(angles)).tolist()
    (sw, sp, sr) = np.sin(np.radians(angles)).tolist()
    return np.array(
        [
            [cr * cp, cr * sp * sw - sr * cw, cr * sp * cw + sr * sw, x],
            [sr * cp, sr * sp * sw + cr * cw, sr * sp * cw - cr * sw, y],
            [-sp, cp * sw, cp * cw, z],
            [0, 0, 0, 1],
        ]
    )


def matrix_to_xyzwpr(frame: np.ndarray) -> np.ndarray:
    """Convert `frame` to x, y, z, w, p, r [6]: the inverse of `xyzwpr_to_matrix`."""
    cos_pitch = math.hypot(frame[0, 0], frame[1, 0])
    if cos_pitch > 1e-7:
        w = math.atan2(frame[2, 1], frame[2, 2])
        r = math.atan2(frame[1, 0], frame[0, 0])
    else:  # gimbal lock: w and r rotate about the same axis
        w = math.atan2(-frame[1, 2], frame[1, 1])
        r = 0.0
    return np.array([*frame[:3, 3], *np.degrees([w, math.atan2(-frame[2, 0], cos_pitch), r])])


def compute_rotation_angle(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return the angle [...] in degrees between the orientations of two frames [..., 4, 4]."""
    change = after[..., :3, :3] - before[..., :3, :3]
    chord = np.linalg.norm(change, axis=(-2, -1))
    return np.degrees(2 * np.arcsin(np.minimum(chord / math.sqrt(8), 1)))


def compute_twist(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return the twist from the frame `before` to the frame `after`. It is accurate for rotations of a few degrees."""
    rotation = after[:3, :3] @ before[:3, :3].T
    scaled_axis = np.array(
        [rotation[2, 1] - rotation[1, 2], rotation[0, 2] - rotation[2, 0], rotation[1, 0] - rotation[0, 1]]
    )
    translation = after[:3, 3] - before[:3, 3]
    rotation_vector = np.degrees(scaled_axis / 2)
    return np.concatenate([translation, rotation_vector])


def solve_joint_step(jacobian: np.ndarray, twist: np.ndarray, nullspace_step: np.ndarray | float = 0.0) -> np.ndarray:
    """Return the joint step [joints] nearest to `nullspace_step` that produces `twist`, by damped least squares."""
    weighted_jacobian = _TWIST_WEIGHTS[:, None] * jacobian
    preferred_step = np.zeros(jacobian.shape[1]) + nullspace_step
    gram_matrix = weighted_jacobian @ weighted_jacobian.T + _DAMPING * np.eye(6)
    return preferred_step + weighted_jacobian.T @ np.linalg.solve(
        gram_matrix, _TWIST_WEIGHTS * twist - weighted_jacobian @ preferred_step
    )


def compute_min_singular_value(jacobian: np.ndarray) -> float:
    """Return the weighted Jacobian's smallest singular value: about 0.4 in a typical pose, and 0 at a singularity."""
    return float(np.linalg.svd(_TWIST_WEIGHTS[:, None] * jacobian, compute_uv=False)[-1])


class Kinematics:
    """The kinematics of `model`, with the TCP at `tcp_offset` in the flange's frame."""

    def __init__(self, model: KinematicModel, tcp_offset: Vector = (0, 0, 0)) -> None:
        self.model = model
        *origins, flange = map(xyzwpr_to_matrix, model.origins)
        self._axes = np.array(model.axes, float)
        cross = np.zeros((len(origins), 4, 4))
        cross[:, :3, :3] = np.cross(np.eye(3), self._axes[:, None])
        # Rodrigues' formula, with each joint's origin multiplied in.
        self._joint_origins = np.array(origins)
        self._sine_terms = self._joint_origins @ cross
        self._versine_terms = self._joint_origins @ cross @ cross
        self._last_link_to_tcp = flange @ xyzwpr_to_matrix((*tcp_offset, 0, 0, 0))
        self._tool_down_frame = xyzwpr_to_matrix((0, 0, 0, 180, 0, model.heading_deg))

    def _compute_link_frames(self, joints: np.ndarray) -> np.ndarray:
        angles = np.radians(joints)[..., None, None]
        link_frames = (
            self._joint_origins + np.sin(angles) * self._sine_terms + (1 - np.cos(angles)) * self._versine_terms
        )
        for index in range(1, len(self._axes)):
            link_frames[..., index, :, :] = link_frames[..., index - 1, :, :] @ link_frames[..., index, :, :]
        return link_frames

    def compute_tcp_frame(self, joints: np.ndarray) -> np.ndarray:
        """Return the TCP frame [..., 4, 4] for the angles `joints` [..., joints]."""
        return self._compute_link_frames(joints)[..., -1, :, :] @ self._last_link_to_tcp

    def compute_frame_and_jacobian(self, joints: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the TCP frame, and the Jacobian [6, joints]: the TCP twist per degree of each joint."""
        link_frames = self._compute_link_frames(joints)
        frame = link_frames[-1] @ self._last_link_to_tcp
        (a, b, c) = (link_frames[:, :3, :3] @ self._axes[..., None])[..., 0].T
        (x, y, z) = (frame - link_frames)[:, :3, 3].T
        return frame, np.array([*np.radians([b * z - c * y, c * x - a * z, a * y - b * x]), a, b, c])

    def compute_tcp_pose(self, joints: np.ndarray) -> np.ndarray:
        """Return the TCP's x, y, z, and its roll, pitch and yaw about the world's axes from pointing straight down."""
        return matrix_to_xyzwpr(self.compute_tcp_frame(joints) @ self._tool_down_frame.T)

    def pose_to_matrix(self, pose: np.ndarray) -> np.ndarray:
        """Convert a `pose` [6], as `compute_tcp_pose` returns it, to a frame."""
        return xyzwpr_to_matrix(pose) @ self._tool_down_frame

    def solve_inverse_kinematics(
        self, target_frame: np.ndarray, joints: np.ndarray, low: ArrayLike, high: ArrayLike
    ) -> np.ndarray | None:
        """Return joint angles within `low` and `high` that put the TCP at `target_frame`, or None without convergence.

        The iteration starts from `joints`, so the target must be near their TCP frame.
        """
        is_unclamped = np.ones(len(joints), bool)
        for iteration in range(6):
            frame, jacobian = self.compute_frame_and_jacobian(joints)
            error_twist = compute_twist(frame, target_frame)
            if (error_norm := np.abs(_TWIST_WEIGHTS * error_twist).max()) < _IK_TOLERANCE:
                return joints
            # A redundant joint would drift over many resets, so bias it toward the rest pose while the TCP moves.
            nullspace_step = (
                (iteration == 0)
                * is_unclamped
                * error_norm
                * np.clip(np.subtract(self.model.rest_pose, joints) / 60, -0.5, 0.5)
            )
            unclamped_joints = joints + solve_joint_step(jacobian * is_unclamped, error_twist, nullspace_step)
            joints = np.clip(unclamped_joints, low, high)
            is_unclamped &= joints == unclamped_joints
        return None
