"""Places the scene's objects and reads their ground-truth state. Horizontal positions are complex: x + y j, in m."""

import mujoco
import numpy as np

from etude_robot.emulators.koch.scene import CUBE_HALF_SIZE_M, PILLAR_HALF_HEIGHT_M

START_CENTERS_M = {"cube": 0.16 + 0.185j, "pad": 0.15 + 0.07j, "pillar": 0.16 - 0.1j}
START_RANGE_M = 0.06  # on either side of the center, along x and y
MIN_CUBE_PAD_DISTANCE_M = 0.07


def reset_objects(data: mujoco.MjData, seed: int) -> None:
    """Place the cube, the pad and the pillar uniformly around their centers, and open the drawer by 40 to 55 mm."""
    rng = np.random.default_rng(seed)
    while True:
        positions = {
            name: center + complex(*rng.uniform(-START_RANGE_M, START_RANGE_M, 2))
            for name, center in START_CENTERS_M.items()
        }
        if abs(positions["cube"] - positions["pad"]) >= MIN_CUBE_PAD_DISTANCE_M:
            break
    for name, height in (("cube", CUBE_HALF_SIZE_M), ("pillar", PILLAR_HALF_HEIGHT_M)):
        data.joint(name).qpos = [positions[name].real, positions[name].imag, height, 1, 0, 0, 0]
        data.joint(name).qvel = 0
    data.joint("pad_x").qpos = positions["pad"].real
    data.joint("pad_y").qpos = positions["pad"].imag
    data.joint("drawer").qpos = rng.uniform(0.04, 0.055)


def get_object_position(data: mujoco.MjData, name: str) -> complex:
    """Return the horizontal position of the cube, the pad or the pillar."""
    return complex(*data.body(name).xpos[:2])


def get_object_height(data: mujoco.MjData, name: str) -> float:
    """Return the height in m of the object's center above the table."""
    return float(data.body(name).xpos[2])


def compute_cube_pad_distance(data: mujoco.MjData) -> float:
    """Return the horizontal distance in m between the two centers."""
    return abs(get_object_position(data, "cube") - get_object_position(data, "pad"))


def get_cube_contacts(data: mujoco.MjData) -> set[str]:
    """Return the names of the geoms that touch the cube. An unnamed geom gives the empty string."""
    cube_id = data.geom("cube").id
    pairs = data.contact.geom.tolist()
    return {data.geom(sum(pair) - cube_id).name for pair in pairs if cube_id in pair}
