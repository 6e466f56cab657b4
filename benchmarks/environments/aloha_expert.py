"""A scripted expert for ALOHA's cube transfer: waypoints of each gripper, solved by closed-form inverse kinematics."""

from typing import NamedTuple

import numpy as np

# The ViperX 300's dimensions in gym-aloha's model.
SHOULDER_HEIGHT_M = 0.12705
UPPER_ARM_M = (0.05955, 0.3)  # forward and up, at a shoulder angle of 0
FOREARM_LENGTH_M = 0.3
HAND_LENGTH_M = 0.205  # from the wrist's pitch axis to the grasp point between the fingers
LEFT_BASE_M = (-0.469, 0.5)  # faces +x
RIGHT_BASE_M = (0.469, 0.5)  # faces -x

CUBE_CENTER_HEIGHT_M = 0.02
GRASP_PITCH_RAD = 1.1
HANDOVER_POSITION_M = (0.0, 0.5, 0.22)
GRIPPER_OPEN = 1.0
GRIPPER_CLOSED = 0.0


class Waypoint(NamedTuple):
    step: int
    position_m: np.ndarray  # [3], of the grasp point in the world frame
    pitch_rad: float  # positive downward
    roll_rad: float
    gripper: float


def solve_inverse_kinematics(waypoint: Waypoint, base_m: tuple[float, float]) -> np.ndarray:
    """Return the targets [7] of the arm at `base_m`: six joint angles in rad, with the elbow up, and the gripper."""
    forward_m, left_m = -np.sign(base_m[0]) * (waypoint.position_m[:2] - base_m)
    # The wrist's position relative to the shoulder, in the arm's vertical plane.
    radius_m = np.hypot(forward_m, left_m) - HAND_LENGTH_M * np.cos(waypoint.pitch_rad)
    height_m = waypoint.position_m[2] + HAND_LENGTH_M * np.sin(waypoint.pitch_rad) - SHOULDER_HEIGHT_M
    distance_m = np.hypot(radius_m, height_m)
    upper_arm_length_m = np.hypot(*UPPER_ARM_M)
    cosine = (upper_arm_length_m**2 + distance_m**2 - FOREARM_LENGTH_M**2) / (2 * upper_arm_length_m * distance_m)
    elevation_rad = np.arctan2(height_m, radius_m) + np.arccos(cosine)
    shoulder_rad = np.arctan2(UPPER_ARM_M[1], UPPER_ARM_M[0]) - elevation_rad
    forearm_pitch_rad = np.arctan2(
        upper_arm_length_m * np.sin(elevation_rad) - height_m, radius_m - upper_arm_length_m * np.cos(elevation_rad)
    )
    waist_rad = np.arctan2(left_m, forward_m)
    elbow_rad = forearm_pitch_rad - shoulder_rad
    wrist_rad = waypoint.pitch_rad - forearm_pitch_rad
    return np.array([waist_rad, shoulder_rad, elbow_rad, 0.0, wrist_rad, waypoint.roll_rad, waypoint.gripper])


def _interpolate_arm(start_pose: np.ndarray, waypoints: list[Waypoint], base_m: tuple[float, float]) -> np.ndarray:
    """Return the targets [steps, 7] that pass through `waypoints`, linear in joint space between them."""
    steps = [0, *(waypoint.step for waypoint in waypoints)]
    poses = np.array([start_pose, *(solve_inverse_kinematics(waypoint, base_m) for waypoint in waypoints)])
    return np.column_stack([np.interp(np.arange(1, steps[-1] + 1), steps, axis) for axis in poses.T])


def plan_cube_transfer(start_pose: np.ndarray, cube_position_m: np.ndarray) -> np.ndarray:
    """Return the actions [steps, 14] in which the right arm picks up the cube and the left arm takes it.

    `start_pose` [14] is the environment's `agent_pos`, and `cube_position_m` [2] is the cube's position on the table.
    """
    cube_m = np.array([*cube_position_m, CUBE_CENTER_HEIGHT_M])
    handover_m = np.array(HANDOVER_POSITION_M)
    up = np.array([0.0, 0.0, 1.0])
    left_forward = np.array([1.0, 0.0, 0.0])
    right_waypoints = [
        Waypoint(60, cube_m + 0.09 * up, GRASP_PITCH_RAD, 0.0, GRIPPER_OPEN),
        Waypoint(90, cube_m, GRASP_PITCH_RAD, 0.0, GRIPPER_OPEN),
        Waypoint(115, cube_m, GRASP_PITCH_RAD, 0.0, GRIPPER_CLOSED),
        Waypoint(175, handover_m, 0.3, 0.0, GRIPPER_CLOSED),
        Waypoint(240, handover_m, 0.3, 0.0, GRIPPER_CLOSED),
    ]
    left_waypoints = [
        Waypoint(175, handover_m - 0.09 * left_forward, 0.0, np.pi / 2, GRIPPER_OPEN),
        Waypoint(210, handover_m, 0.0, np.pi / 2, GRIPPER_OPEN),
        Waypoint(240, handover_m, 0.0, np.pi / 2, GRIPPER_CLOSED),
    ]
    left_actions = _interpolate_arm(start_pose[:7], left_waypoints, LEFT_BASE_M)
    right_actions = _interpolate_arm(start_pose[7:], right_waypoints, RIGHT_BASE_M)
    return np.hstack([left_actions, right_actions])
