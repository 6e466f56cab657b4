"""The industrial scenes' tasks, on ground-truth positions in mm from the table's center."""

from collections.abc import Callable
from dataclasses import dataclass

import mujoco
import numpy as np

from etude_robot.emulators.industrial.scene import PAD_POSITION_M

CONTACT_HEIGHT_MM = 10.0  # of the TCP when it presses, pushes or grasps


@dataclass(frozen=True)
class Waypoint:
    position_mm: tuple[float, float, float]
    tolerance_mm: float = 5.0
    gripper_closed: bool = True


READY_WAYPOINT = Waypoint((0, 0, 110), tolerance_mm=3)


@dataclass(frozen=True)
class ObjectStates:
    button: np.ndarray  # [3]: x, y and depression, in mm
    cube: np.ndarray  # [3]: x, y and z, in mm


def read_object_states(data: mujoco.MjData, table_center_mm: np.ndarray) -> ObjectStates:
    button = np.array([data.joint(name).qpos[0] for name in ("button_x", "button_y", "button")])
    return ObjectStates(1000 * button, 1000 * data.joint("cube").qpos[:3] - table_center_mm)


def reset_objects(data: mujoco.MjData, table_center_mm: np.ndarray, task: str, seed: int) -> None:
    """Place the object of `task` at random near the table's center, and the other object out of its way."""
    random_offset = np.random.default_rng(seed).uniform(-1, 1, 2)
    parked_position = np.array([-0.08, 0.19])
    button, cube = (
        (0.06 * random_offset, parked_position) if task == "press-button" else (parked_position, 0.03 * random_offset)
    )
    data.joint("button_x").qpos, data.joint("button_y").qpos = button
    data.joint("cube").qpos = [*(table_center_mm / 1000 + (*cube, 0.018)), 1, 0, 0, 0]
    data.joint("cube").qvel = 0


def _make_press_waypoints(objects: ObjectStates) -> list[Waypoint]:
    x, y, _ = objects.button
    return [Waypoint((x, y, 45), tolerance_mm=30), Waypoint((x, y, CONTACT_HEIGHT_MM))]


def _make_push_waypoints(objects: ObjectStates) -> list[Waypoint]:
    pad = np.multiply(PAD_POSITION_M, 1000)
    direction = pad - objects.cube[:2]
    direction /= np.linalg.norm(direction)
    (x, y) = objects.cube[:2] - 50 * direction
    (end_x, end_y) = pad - 25 * direction
    return [
        Waypoint((x, y, 60), tolerance_mm=10),
        Waypoint((x, y, CONTACT_HEIGHT_MM + 5)),
        Waypoint((end_x, end_y, CONTACT_HEIGHT_MM + 5)),
    ]


def _make_lift_waypoints(objects: ObjectStates) -> list[Waypoint]:
    x, y, _ = objects.cube
    descent = [Waypoint((x, y, 60), gripper_closed=False), Waypoint((x, y, CONTACT_HEIGHT_MM), gripper_closed=False)]
    return [*descent, Waypoint((x, y, CONTACT_HEIGHT_MM)), Waypoint((x, y, 90), tolerance_mm=15)]


@dataclass(frozen=True)
class Task:
    instruction: str
    check_success: Callable[[ObjectStates], bool]
    make_waypoints: Callable[[ObjectStates], list[Waypoint]]


TASKS = {
    "press-button": Task("press the red button", lambda objects: objects.button[2] > 12, _make_press_waypoints),
    "push-cube": Task(
        "push the cube onto the green pad",
        lambda objects: bool(np.linalg.norm(objects.cube[:2] - np.multiply(PAD_POSITION_M, 1000)) < 35),
        _make_push_waypoints,
    ),
    "lift-cube": Task("pick up the cube", lambda objects: objects.cube[2] > 60, _make_lift_waypoints),
}
