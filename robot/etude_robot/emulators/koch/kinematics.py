"""Forward and inverse kinematics of a follower's tool center point (TCP), in the scene's frame."""

import cmath
import math

import numpy as np

from etude_robot.drivers.koch.kinematics import FOREARM_LINK_M, GRIPPER_LINK_M, SHOULDER_HEIGHT_M, UPPER_ARM_LINK_M
from etude_robot.emulators.koch.scene import BASE_POSITIONS_M

_MAX_WRIST_DISTANCE_M = 0.95 * (abs(UPPER_ARM_LINK_M) + abs(FOREARM_LINK_M))  # keeps the elbow off its singularity


def _compute_triangle_angle(side_a: float, side_b: float, opposite_side: float) -> float:
    """Return the angle in rad between two sides, by the law of cosines; 0 or pi if no such triangle exists."""
    cosine = (side_a**2 + side_b**2 - opposite_side**2) / max(2 * side_a * side_b, 1e-12)
    return math.acos(min(1.0, max(-1.0, cosine)))


def compute_tcp_position(side: str, joint_angles: np.ndarray) -> np.ndarray:
    """Return the TCP position [3] in m for `joint_angles` [6] in rad."""
    pan, lift, elbow, wrist = joint_angles[:4].tolist()
    in_plane = (
        UPPER_ARM_LINK_M * cmath.exp(1j * lift)
        + FOREARM_LINK_M * cmath.exp(1j * (lift - elbow))
        + GRIPPER_LINK_M * cmath.exp(1j * (lift - elbow + wrist))
    )
    horizontal = complex(*BASE_POSITIONS_M[side]) + in_plane.real * cmath.exp(-1j * pan)
    return np.array([horizontal.real, horizontal.imag, SHOULDER_HEIGHT_M + in_plane.imag])


def solve_inverse_kinematics(side: str, tcp_position: np.ndarray, gripper_angle: float) -> np.ndarray:
    """Return joint angles [6] in rad for `tcp_position` [3] in m, with no wrist roll.

    The gripper points as far down as the reach allows. The angles are continuous in the position, and not clipped.
    """
    x, y, z = tcp_position.tolist()
    horizontal = complex(x, y) - complex(*BASE_POSITIONS_M[side])
    tcp = complex(abs(horizontal), z - SHOULDER_HEIGHT_M)  # in the arm's plane, from the shoulder
    pitch = cmath.phase(tcp) - _compute_triangle_angle(abs(tcp), abs(GRIPPER_LINK_M), _MAX_WRIST_DISTANCE_M)
    pitch = max(pitch, -math.pi / 2)
    wrist = tcp - GRIPPER_LINK_M * cmath.exp(1j * pitch)
    shoulder_angle = _compute_triangle_angle(abs(UPPER_ARM_LINK_M), abs(wrist), abs(FOREARM_LINK_M))
    lift = cmath.phase(wrist) + shoulder_angle - cmath.phase(UPPER_ARM_LINK_M)
    forearm_pitch = cmath.phase((wrist - UPPER_ARM_LINK_M * cmath.exp(1j * lift)) / FOREARM_LINK_M)
    return np.array([-cmath.phase(horizontal), lift, lift - forearm_pitch, pitch - forearm_pitch, 0, gripper_angle])
