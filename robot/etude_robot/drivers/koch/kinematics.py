"""The Koch v1.1 follower's links. Lengths and travel are those of MuJoCo Menagerie's `low_cost_robot_arm`.

The rig's frame lies on the table: x forward, y left, z up, in metres. With all angles zero the arm stands in the
square pose: upper arm upright, forearm and closed gripper level and forward. Positive angles turn the base right,
lean the upper arm back, lower the forearm, raise the gripper, roll it clockwise and open it.
"""

import numpy as np

from etude_core.schema.robot_spec import KochClearance

SHOULDER_HEIGHT_M = 0.0563
# In the arm's vertical plane a link is the complex number forward + up * j, so a rotation is a multiplication.
UPPER_ARM_LINK_M = 0.0148 + 0.1083j
FOREARM_LINK_M = 0.1005 + 0.0027j
GRIPPER_LINK_M = 0.113 + 0j
JOINT_RANGES_RAD = ((-2.2, 2.2), (-1.57, 0.6), (-1.57, 1.45), (-2.0, 2.0), (-3.1, 3.1), (0.0, 1.2))

# Collision spheres: the fraction along each of the three links, and the radius in meters.
_LINK_SPHERES = np.array(
    [
        [0.0, 0.0, 0.0, 0.035],
        [0.35, 0.0, 0.0, 0.03],
        [0.7, 0.0, 0.0, 0.03],
        [1.0, 0.0, 0.0, 0.027],
        [1.0, 0.33, 0.0, 0.025],
        [1.0, 0.67, 0.0, 0.025],
        [1.0, 1.0, 0.0, 0.026],
        [1.0, 1.0, 0.42, 0.024],
        [1.0, 1.0, 0.68, 0.014],
        [1.0, 1.0, 0.84, 0.011],
        [1.0, 1.0, 0.96, 0.007],
    ]
)
_LINK_VECTORS_M = np.array([UPPER_ARM_LINK_M, FOREARM_LINK_M, GRIPPER_LINK_M])
# The moving finger, as forward + left * j in the gripper's frame: its hinge, and three spheres when it is closed.
_FINGER_HINGE_M = 0.058 - 0.014j
_FINGER_SPHERE_OFFSETS_M = (0.055 + 0.011j) * np.array([0.35, 0.68, 0.93])
_SPHERE_RADII_M = np.concatenate([_LINK_SPHERES[:, 3], [0.013, 0.011, 0.007]])


def compute_sphere_centers(base: tuple[float, float, float], angles: np.ndarray) -> np.ndarray:
    """Return the collision spheres' centers [..., spheres, 3] in meters, in the rig's frame.

    `angles` [..., 6] are in radians. `base` is x and y in meters and the yaw in radians.
    """
    pan = angles[..., :1]
    roll = angles[..., 4:5]
    opening = angles[..., 5:]
    directions = np.exp(1j * np.cumsum(angles[..., 1:4] * [1, -1, 1], axis=-1))
    links = directions * _LINK_VECTORS_M
    finger = _FINGER_HINGE_M + _FINGER_SPHERE_OFFSETS_M * np.exp(-1j * opening)
    wrist = links[..., :2].sum(-1, keepdims=True)
    finger_in_plane = wrist + directions[..., 2:] * (finger.real + 1j * finger.imag * np.sin(roll))
    in_plane = np.concatenate([links @ _LINK_SPHERES[:, :3].T, finger_in_plane], axis=-1)
    base_xy = in_plane.real.astype(complex)
    base_xy[..., len(_LINK_SPHERES) :] += 1j * finger.imag * np.cos(roll)
    rig_xy = complex(*base[:2]) + base_xy * np.exp(1j * (base[2] - pan))
    return np.stack([rig_xy.real, rig_xy.imag, SHOULDER_HEIGHT_M + in_plane.imag], axis=-1)


def compute_clearance_margins(clearance: KochClearance, poses: np.ndarray) -> np.ndarray:
    """Return the margins [..., limits] in meters at the normalized joint values `poses` [..., joints].

    The limits are each arm's clearance above the table, and then the gap between two arms. A violation is negative.
    """
    sphere_centers = [
        compute_sphere_centers(mount.base, poses[..., 6 * index : 6 * index + 6] * mount.scale + mount.offset)
        for index, mount in enumerate(clearance.mounts)
    ]
    margins = [(centers[..., 2] - _SPHERE_RADII_M).min(-1) - clearance.table_clearance_m for centers in sphere_centers]
    if len(sphere_centers) == 2:
        offsets = sphere_centers[0][..., :, None, :] - sphere_centers[1][..., None, :, :]
        distances = np.linalg.norm(offsets, axis=-1)
        margins.append((distances - _SPHERE_RADII_M[:, None] - _SPHERE_RADII_M).min((-2, -1)) - clearance.arm_gap_m)
    return np.stack(margins, axis=-1)
