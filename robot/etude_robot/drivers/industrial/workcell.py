"""Derives an industrial arm's limits, state and action space from `rig.toml`."""

import math

import numpy as np

from etude_core.config.rig_config import RigConfig
from etude_core.errors import EtudeError
from etude_core.schema.robot_spec import PositionActionSpace, WorkcellSpec
from etude_robot.drivers.industrial.kinematic_models import KINEMATIC_MODELS

POSE_AXES = ("x", "y", "z", "roll", "pitch", "yaw")
# The wrench on the tool, in the world frame.
WRENCH_AXES = (
    "force_x",
    "force_y",
    "force_z",
    "torque_x",
    "torque_y",
    "torque_z",
)
GRIP_CLOSED = 100.0  # 0 is fully open
GRIP_TRAVEL_TIME_S = 0.4  # from open to closed
END_STOP_MARGIN_DEG = 2.0  # from the ends of the vendor's joint ranges

# Targets stay inside the limits by these margins, so that the smoothed path can round a corner and catch up.
BOX_MARGIN_MM = 2.0
JOINT_MARGIN_DEG = 0.5
TARGET_SPEED_FRACTION = 0.8


def require_box(rig_config: RigConfig) -> None:
    """Raise `EtudeError` unless `[cell]` sets the tool offset and all three ranges of the box."""
    required = {
        "tool_mm": rig_config.cell.tool_mm,
        "x_mm": rig_config.cell.x_mm,
        "y_mm": rig_config.cell.y_mm,
        "z_mm": rig_config.cell.z_mm,
    }
    for key, value in required.items():
        if value is None:
            raise EtudeError(f"The arm does not move until it has a tool and a box; set cell.{key} in rig.toml.")


def make_workcell(rig_config: RigConfig) -> WorkcellSpec:
    """Return the limits of `[cell]`. A missing range is unbounded, which is valid only for reading the arm."""
    settings = rig_config.cell
    model = KINEMATIC_MODELS[rig_config.kind]
    ranges_mm = [range_mm or (-math.inf, math.inf) for range_mm in (settings.x_mm, settings.y_mm, settings.z_mm)]
    return WorkcellSpec(
        model="fanuc" if rig_config.kind == "fanuc" else "flexiv",
        tcp_offset=settings.tool_mm or (0, 0, 0),
        low=tuple(range_mm[0] for range_mm in ranges_mm),
        high=tuple(range_mm[1] for range_mm in ranges_mm),
        joint_low=tuple(limit + END_STOP_MARGIN_DEG for limit in model.joint_low),
        joint_high=tuple(limit - END_STOP_MARGIN_DEG for limit in model.joint_high),
        joint_speed=settings.joint_speed_deg_s,
        tool_speed=settings.tool_speed_mm_s,
        angular_speed=settings.turn_speed_deg_s,
        force=rig_config.flexiv.force_n if rig_config.kind == "flexiv" else None,
    )


def get_joint_names(workcell: WorkcellSpec) -> tuple[str, ...]:
    """Return `j1`, `j2` and so on, for each joint."""
    return tuple(f"j{index + 1}" for index in range(len(workcell.joint_low)))


def get_state_names(workcell: WorkcellSpec, action_space: PositionActionSpace) -> tuple[str, ...]:
    """Return the state's names: the action axes first, and then the rest of the pose, the joints and any wrench."""
    return tuple(
        dict.fromkeys(
            (*action_space.names, *POSE_AXES, *get_joint_names(workcell), *(WRENCH_AXES if workcell.force else ()))
        )
    )


def make_action_space(rig_config: RigConfig, workcell: WorkcellSpec) -> PositionActionSpace:
    """Return the space of absolute TCP poses or joint angles, as `cell.actions` selects, followed by the grip."""
    if rig_config.cell.actions == "cartesian":
        names: tuple[str, ...] = POSE_AXES
        max_angles_deg = np.array([rig_config.cell.tilt_deg, rig_config.cell.tilt_deg, rig_config.cell.turn_deg])
        low = np.append(np.add(workcell.low, BOX_MARGIN_MM), -max_angles_deg)
        high = np.append(np.add(workcell.high, -BOX_MARGIN_MM), max_angles_deg)
        speeds = np.repeat([workcell.tool_speed, workcell.angular_speed], 3)
    else:
        names = get_joint_names(workcell)
        low = np.add(workcell.joint_low, JOINT_MARGIN_DEG)
        high = np.add(workcell.joint_high, -JOINT_MARGIN_DEG)
        speeds = np.full(len(names), workcell.joint_speed)
    max_steps = np.append(TARGET_SPEED_FRACTION * speeds, GRIP_CLOSED / GRIP_TRAVEL_TIME_S) / rig_config.rate_hz
    return PositionActionSpace(
        names=(*names, "grip"),
        low=(*low.tolist(), 0.0),
        high=(*high.tolist(), GRIP_CLOSED),
        max_step=tuple(max_steps.tolist()),
        gripper_axes=(len(names),),
    )
