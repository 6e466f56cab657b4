"""The Koch scene's tasks: instruction, success condition and scripted policy."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import mujoco
import numpy as np

from etude_robot.emulators.koch import scripted_policies
from etude_robot.emulators.koch.objects import compute_cube_pad_distance, get_cube_contacts, get_object_height
from etude_robot.emulators.koch.scene import PAD_RADIUS_M, PILLAR_HALF_HEIGHT_M
from etude_robot.emulators.koch.scripted_policies import ToolState

READY_POSE_RAD = (0.0, 0.2, 0.1, -1.3, 0.0, 0.05)  # the joint angles that demonstrations start from
MAX_RESTING_SPEED_M_S = 0.005

type ScriptedPolicy = Callable[[mujoco.MjData, ToolState], ToolState]  # from the current tool command to a goal


@dataclass(frozen=True)
class Task:
    instruction: str
    check_success: Callable[[mujoco.MjData], bool]
    policies: Mapping[str, ScriptedPolicy]  # by the side of each arm that moves
    hold_time_s: float = 0.0  # for which `check_success` must be true without interruption


def _is_button_pressed(color: str, data: mujoco.MjData) -> bool:
    return bool(data.joint(color).qpos[0] > 0.006)


def _is_cube_placed(data: mujoco.MjData) -> bool:
    """Return whether the cube is at rest on the pad and touches nothing else."""
    return (
        compute_cube_pad_distance(data) < PAD_RADIUS_M
        and bool(np.linalg.norm(data.joint("cube").qvel[:3]) < MAX_RESTING_SPEED_M_S)
        and get_cube_contacts(data) == {"table"}
    )


_press_red = partial(scripted_policies.press_button, "red")
_press_green = partial(scripted_policies.press_button, "green")

TASKS = {
    "press-red": Task(
        instruction="press the red button",
        check_success=partial(_is_button_pressed, "red"),
        policies={"left": _press_red},
    ),
    "press-green": Task(
        instruction="press the green button",
        check_success=partial(_is_button_pressed, "green"),
        policies={"right": _press_green},
    ),
    "press-both": Task(
        instruction="press both buttons at once",
        check_success=lambda data: _is_button_pressed("red", data) and _is_button_pressed("green", data),
        policies={"left": _press_red, "right": _press_green},
    ),
    "close-drawer": Task(
        instruction="close the drawer",
        check_success=lambda data: bool(data.joint("drawer").qpos[0] < 0.01),
        policies={"right": scripted_policies.close_drawer},
    ),
    "topple-pillar": Task(
        instruction="knock the pillar over",
        check_success=lambda data: get_object_height(data, "pillar") < 0.6 * PILLAR_HALF_HEIGHT_M,
        policies={"right": scripted_policies.topple_pillar},
    ),
    "push-cube": Task(
        instruction="push the cube onto the yellow pad",
        check_success=lambda data: compute_cube_pad_distance(data) < PAD_RADIUS_M,
        policies={"left": scripted_policies.push_cube},
    ),
    "lift-cube": Task(
        instruction="pick up the cube",
        check_success=lambda data: get_object_height(data, "cube") > 0.05,
        policies={"left": scripted_policies.lift_cube},
    ),
    "pick-place": Task(
        instruction="put the cube on the yellow pad",
        check_success=_is_cube_placed,
        policies={"left": scripted_policies.place_cube},
        hold_time_s=0.2,
    ),
}
