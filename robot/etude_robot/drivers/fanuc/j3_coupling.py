"""Converts J3, which a controller measures from the horizon or from the upper arm, and verifies the convention."""

import numpy as np

from etude_core.errors import EtudeError
from etude_core.schema.robot_spec import WorkcellSpec
from etude_robot.drivers.industrial.backend import POSITION_TOLERANCE_MM
from etude_robot.drivers.industrial.kinematic_models import LR_MATE
from etude_robot.drivers.industrial.kinematics import Kinematics, compute_rotation_angle, xyzwpr_to_matrix

ORIENTATION_TOLERANCE_DEG = 1.5
_J3_MASK = np.eye(6)[2]
_FLANGE_KINEMATICS = Kinematics(LR_MATE)


def from_controller_angles(joints: np.ndarray, j3_from_horizon: bool) -> np.ndarray:
    """Convert the controller's `joints` [6], in degrees, so that J3 is relative to the upper arm."""
    return joints + j3_from_horizon * joints[1] * _J3_MASK


def to_controller_angles(joints: np.ndarray, j3_from_horizon: bool) -> np.ndarray:
    """Convert `joints` [6], in degrees with J3 relative to the upper arm, to the controller's convention."""
    return joints - j3_from_horizon * joints[1] * _J3_MASK


def check_pose(workcell: WorkcellSpec, reported_joints: np.ndarray, pose: np.ndarray, j3_from_horizon: bool) -> None:
    """Raise `EtudeError` unless `reported_joints` [6] put the flange or the TCP at the reported xyzwpr `pose` [6]."""

    def compute_pose_error(from_horizon: bool) -> tuple[float, float]:
        nominal_frame = _FLANGE_KINEMATICS.compute_tcp_frame(from_controller_angles(reported_joints, from_horizon))
        reported_frame = xyzwpr_to_matrix(pose)
        positions = np.array([nominal_frame[:3, 3], (nominal_frame @ (*workcell.tcp_offset, 1))[:3]])
        position_errors = positions - pose[:3]
        return np.linalg.norm(position_errors, axis=1).min(), float(
            compute_rotation_angle(nominal_frame, reported_frame)
        )

    position_error_mm, angle_error_deg = compute_pose_error(j3_from_horizon)
    if position_error_mm < POSITION_TOLERANCE_MM and angle_error_deg < ORIENTATION_TOLERANCE_DEG:
        return
    if np.less(compute_pose_error(not j3_from_horizon), (POSITION_TOLERANCE_MM, ORIENTATION_TOLERANCE_DEG)).all():
        other_convention = "link" if j3_from_horizon else "horizon"
        raise EtudeError(
            f'The controller uses the other J3 convention; set fanuc.j3 = "{other_convention}" in rig.toml.'
        )
    raise EtudeError(
        "The controller's pose differs from that of an LR Mate 200iD/7L with its joints; select user frame 0 and a "
        "tool frame of zeros on the pendant, and check the arm's model and mastering."
    )
