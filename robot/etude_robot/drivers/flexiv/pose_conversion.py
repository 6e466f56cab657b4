"""The SDK's poses: x, y and z in metres, and then a quaternion with its real part first."""

from collections.abc import Sequence

import numpy as np


def rdk_pose_to_matrix(pose: Sequence[float]) -> np.ndarray:
    """Convert the SDK's `pose` [7] to a homogeneous transform [4, 4] in mm."""
    w = pose[3]
    vector = np.array(pose[4:])
    cross = np.cross(np.eye(3), vector)
    frame = np.eye(4)
    frame[:3, :3] += 2 * (w * cross + cross @ cross) / (w * w + vector @ vector)
    frame[:3, 3] = np.multiply(1000, pose[:3])
    return frame


def matrix_to_rdk_pose(frame: np.ndarray) -> list[float]:
    """Convert a homogeneous transform [4, 4] in mm to the SDK's pose [7]."""
    rotation = frame[:3, :3]
    # Four times the quaternion's outer product with itself. Its longest row is the best conditioned.
    outer = np.empty((4, 4))
    outer[0, 0] = 1 + rotation.trace()
    outer[0, 1:] = (rotation[2, 1] - rotation[1, 2], rotation[0, 2] - rotation[2, 0], rotation[1, 0] - rotation[0, 1])
    outer[1:, 0] = outer[0, 1:]
    outer[1:, 1:] = rotation + rotation.T + (1 - rotation.trace()) * np.eye(3)
    row = outer[outer.diagonal().argmax()]
    return [*(frame[:3, 3] / 1000).tolist(), *(row / np.linalg.norm(row)).tolist()]
