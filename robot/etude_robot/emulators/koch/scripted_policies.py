"""Feedback policies that compute a tool goal from the ground-truth state, so they can start from any state.

Horizontal positions and directions are complex: x + y j. Lengths are in m.
"""

from dataclasses import dataclass, replace

import mujoco
import numpy as np

from etude_robot.emulators.koch.objects import (
    compute_cube_pad_distance,
    get_cube_contacts,
    get_object_height,
    get_object_position,
)
from etude_robot.emulators.koch.scene import (
    BASE_POSITIONS_M,
    BUTTON_POSITIONS_M,
    CUBE_HALF_SIZE_M,
    DRAWER_FRONT_POSITION_M,
)

GRIPPER_CLOSED_RAD = 0.0
GRIPPER_OPEN_RAD = 0.9
GRASP_HEIGHT_M = 0.006
GRASP_OFFSET_M = 0.02  # from the cube's center to the TCP, so that the fixed finger descends beside the cube
LIFT_HEIGHT_M = 0.08
RELEASE_HEIGHT_M = 0.018  # of the cube's center; a tilted cube touches the table at up to 17 mm
RELEASE_RADIUS_M = 0.025  # around the pad's center


@dataclass(frozen=True)
class ToolState:
    """A TCP position and a gripper angle: either a command or a goal."""

    position: complex
    height: float
    gripper_angle: float  # rad


def _approach(tool: ToolState, goal: ToolState, travel_height: float) -> ToolState:
    """Return the next goal on a path that rises to `travel_height`, moves across and descends onto `goal`."""
    offset = goal.position - tool.position
    height = min(travel_height, goal.height + 3 * max(0, abs(offset) - 0.003))
    horizontal_share = min(1, max(0, 1 - (height - tool.height - 0.01) / 0.02))
    return replace(goal, position=tool.position + horizontal_share * offset, height=height)


def _push(tool: ToolState, position: complex, direction: complex, height: float, travel_height: float) -> ToolState:
    """Descend behind `position`, then push it along the unit vector `direction`."""
    offset = (position - tool.position) / direction  # along and across the push
    if -0.01 < offset.real < 0.05 and abs(offset.imag) < 0.012 and tool.height < height + 0.008:
        return ToolState(position + (0.002 + 1j * offset.imag) * direction, height, GRIPPER_CLOSED_RAD)
    return _approach(tool, ToolState(position - 0.034 * direction, height, GRIPPER_CLOSED_RAD), travel_height)


def press_button(color: str, data: mujoco.MjData, tool: ToolState) -> ToolState:
    position = complex(*BUTTON_POSITIONS_M[color])
    if abs(position - tool.position) < 0.012:
        return ToolState(position, 0.012, GRIPPER_CLOSED_RAD)
    return _approach(tool, ToolState(position, 0.03, GRIPPER_CLOSED_RAD), travel_height=0.075)


def close_drawer(data: mujoco.MjData, tool: ToolState) -> ToolState:
    front = complex(*DRAWER_FRONT_POSITION_M) - data.joint("drawer").qpos[0]
    return _push(tool, front + 0.008, direction=1, height=0.02, travel_height=0.075)


def topple_pillar(data: mujoco.MjData, tool: ToolState) -> ToolState:
    top = data.body("pillar").xpos + 0.025 * data.body("pillar").xmat[2::3]
    return _push(tool, complex(*top[:2]), direction=1j, height=0.048, travel_height=0.08)


def push_cube(data: mujoco.MjData, tool: ToolState) -> ToolState:
    cube = get_object_position(data, "cube")
    offset = get_object_position(data, "pad") - cube
    if abs(offset) < 0.015:
        return tool
    return _push(tool, cube, direction=offset / abs(offset), height=0.009, travel_height=0.05)


def _get_left_direction(position: complex) -> complex:
    """Return the unit vector from the left arm's moving finger to its fixed finger, with the TCP at `position`."""
    outward = position - complex(*BASE_POSITIONS_M["left"])
    return 1j * outward / abs(outward)


def _is_cube_between_fingers(data: mujoco.MjData, margin_m: float = 0.0) -> bool:
    tcp = data.site("left_tip")
    along, left, across = (data.body("cube").xpos - tcp.xpos) @ tcp.xmat.reshape(3, 3)
    return bool(-0.03 < along < margin_m - 0.001 and -0.027 < left < -0.004 and abs(across) < 0.008 + margin_m)


def _is_cube_grasped(data: mujoco.MjData) -> bool:
    is_lifted = get_object_height(data, "cube") > RELEASE_HEIGHT_M
    is_pinched = {"left_fixed_finger", "left_moving_finger"} <= get_cube_contacts(data)
    return (is_lifted or is_pinched) and _is_cube_between_fingers(data, margin_m=0.01)


def _grasp_cube(data: mujoco.MjData, tool: ToolState) -> ToolState:
    if _is_cube_between_fingers(data):
        return ToolState(tool.position, GRASP_HEIGHT_M, GRIPPER_CLOSED_RAD)
    cube = get_object_position(data, "cube")
    is_open = data.joint("left_gripper").qpos[0] > 0.7 * GRIPPER_OPEN_RAD
    # Fingers that rest on top of the cube must rise before they can move sideways.
    is_blocked = data.site("left_tip").xpos[2] > 0.02 and get_cube_contacts(data) - {"table"} and tool.height < 0.015
    height = GRASP_HEIGHT_M if is_open and not is_blocked else 0.04
    goal = ToolState(cube + GRASP_OFFSET_M * _get_left_direction(cube), height, GRIPPER_OPEN_RAD)
    return _approach(tool, goal, travel_height=0.05)


def lift_cube(data: mujoco.MjData, tool: ToolState) -> ToolState:
    if _is_cube_grasped(data):
        return ToolState(tool.position, LIFT_HEIGHT_M, GRIPPER_CLOSED_RAD)
    return _grasp_cube(data, tool)


def place_cube(data: mujoco.MjData, tool: ToolState) -> ToolState:
    cube = get_object_position(data, "cube")
    cube_height = get_object_height(data, "cube")
    if compute_cube_pad_distance(data) < RELEASE_RADIUS_M and cube_height < RELEASE_HEIGHT_M:
        if data.joint("left_gripper").qpos[0] < 0.7 * GRIPPER_OPEN_RAD:
            return replace(tool, gripper_angle=GRIPPER_OPEN_RAD)
        return ToolState(cube + GRASP_OFFSET_M * _get_left_direction(cube), 0.05, GRIPPER_OPEN_RAD)
    if not _is_cube_grasped(data):
        return _grasp_cube(data, tool)
    tcp = data.site("left_tip").xpos
    goal = ToolState(
        position=get_object_position(data, "pad") + complex(*tcp[:2]) - cube,
        height=float(np.clip(CUBE_HALF_SIZE_M + tcp[2] - cube_height, 0.005, 0.02)),
        gripper_angle=GRIPPER_CLOSED_RAD,
    )
    return _approach(tool, goal, travel_height=0.055)
