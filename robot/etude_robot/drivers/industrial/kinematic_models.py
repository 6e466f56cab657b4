"""The arms' link geometry and joint ranges, from the vendors' `fanuc_description` and `flexiv_description`."""

from dataclasses import dataclass

from etude_core.schema.robot_spec import Vector


@dataclass(frozen=True)
class KinematicModel:
    """A serial chain of revolute joints, in mm and degrees."""

    origins: tuple[Vector, ...]  # x, y, z, w, p, r of each joint in the link before it, and last of the flange
    axes: tuple[Vector, ...]
    joint_low: Vector
    joint_high: Vector
    max_speed_deg_s: Vector
    rest_pose: Vector  # a pose with the tool down, far from limits and singularities
    heading_deg: float  # of the flange's x axis in that pose


_Y_AXIS = (0, 1, 0)
_Z_AXIS = (0, 0, 1)

# The world's origin is at the height of J2. J3 is measured from the upper arm, and not from the horizon.
LR_MATE = KinematicModel(
    origins=(
        (0, 0, 0, 0, 0, 0),
        (50, 0, 0, 0, 0, 0),
        (0, 0, 440, 0, 0, 0),
        (0, 0, 35, 0, 0, 0),
        (420, 0, 0, 0, 0, 0),
        (0, 0, 0, 0, 0, 0),
        (80, 0, 0, 180, -90, 0),
    ),
    axes=(_Z_AXIS, _Y_AXIS, (0, -1, 0), (-1, 0, 0), (0, -1, 0), (-1, 0, 0)),
    joint_low=(-170, -100, -70, -190, -125, -360),
    joint_high=(170, 145, 213, 190, 125, 360),
    max_speed_deg_s=(370, 310, 410, 550, 545, 1000),
    rest_pose=(0, 20, -15, 0, -55, 0),
    heading_deg=0,
)

RIZON = KinematicModel(
    origins=(
        (0, 0, 155, 0, 0, 180),
        (0, 30, 210, 0, 0, 0),
        (0, 35, 205, 0, 0, 0),
        (-20, -30, 190, 0, 0, 180),
        (-20, 25, 195, 0, 0, 180),
        (0, 30, 190, 0, 0, 0),
        (-15, 73, 110, 0, -90, 0),
        (0, 0, 124, 0, 0, 180),
    ),
    axes=(_Z_AXIS, _Y_AXIS, _Z_AXIS, _Y_AXIS, _Z_AXIS, _Y_AXIS, _Z_AXIS),
    joint_low=(-165, -135, -175, -112, -175, -85, -175),
    joint_high=(165, 135, 175, 159, 175, 265, 175),
    max_speed_deg_s=(120, 120, 140, 140, 280, 280, 280),
    rest_pose=(0, -40, 0, 90, 0, 40, 0),
    heading_deg=180,
)

KINEMATIC_MODELS = {"fanuc": LR_MATE, "flexiv": RIZON}
