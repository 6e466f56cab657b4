"""The table in MuJoCo, and photographs of single objects."""

from collections.abc import Sequence

import mujoco
import numpy as np

from benchmarks.environments.tabletop.objects import COLORS, SceneObject

HOME_POSITION_M = (0.0, -0.2, 0.14)
_TEXTURES = {
    "plain": 'builtin="flat" rgb2="{rgb}"',
    "checkered": 'builtin="checker" rgb2="0.95 0.95 0.95"',
    "speckled": 'builtin="flat" rgb2="{rgb}" mark="random" markrgb="0 0 0" random="0.2"',
}
_MJCF_TEMPLATE = """<mujoco>
<option timestep="0.00625" gravity="0 0 0"/>
<visual><global offwidth="{side}" offheight="{side}"/>
<quality shadowsize="0" offsamples="0" numslices="14" numstacks="8"/>
<headlight ambient="0.45 0.45 0.45" diffuse="0.3 0.3 0.3" specular="0 0 0"/></visual>
<asset>{assets}</asset>
<worldbody>
<light pos="0.3 -0.5 1" dir="-0.3 0.5 -1" directional="true" diffuse="0.45 0.45 0.45" castshadow="false"/>
<geom type="box" size="2 2 0.01" pos="0 0 -0.01" rgba="{table} 1" contype="0" conaffinity="0"/>
<camera name="front" pos="0 0.52 0.78" xyaxes="-1 0 0 0 -0.83 0.555" fovy="32"/>
<body name="hand" mocap="true" pos="{hand}">
<geom type="capsule" fromto="0 0 0.012 0 0 0.06" size="0.01" rgba="0.25 0.25 0.27 1"/>
<geom type="box" size="0.03 0.006 0.012" pos="0 0 0.014" rgba="0.25 0.25 0.27 1"/>
<geom type="capsule" fromto="0 0 0.06 0 -0.35 0.4" size="0.014" rgba="0.7 0.7 0.72 1" contype="0" conaffinity="0"/>
</body>
{bodies}
</worldbody></mujoco>"""
_JOINTS = "".join(f'<joint type="slide" axis="{axis}" damping="20"/>' for axis in ("1 0 0", "0 1 0"))


def _format_numbers(values: Sequence[float] | np.ndarray, scale: float = 1) -> str:
    return " ".join(f"{scale * value:.4f}" for value in values)


def build_model(
    object_poses: list[tuple[SceneObject, np.ndarray]],
    image_size_px: int,
    table: Sequence[float] = (0.62, 0.55, 0.46),
    end_effector_position: Sequence[float] = HOME_POSITION_M,
) -> mujoco.MjModel:
    """Return the scene for `object_poses`. Each object has two slide joints, so it cannot rotate."""
    assets = []
    bodies = []
    for index, (scene_object, (x, y, yaw_rad)) in enumerate(object_poses):
        rgb = _format_numbers(COLORS[scene_object.color])
        texture = _TEXTURES[scene_object.pattern].format(rgb=rgb)
        assets.append(f'<texture name="t{index}" type="cube" width="12" rgb1="{rgb}" {texture}/>')
        assets.append(f'<material name="m{index}" texture="t{index}"/>')
        geoms = "".join(
            f'<geom type="{kind}" size="{_format_numbers(size, 0.01)}" '
            f'pos="{_format_numbers(position, 0.01)}" material="m{index}"/>'
            for kind, size, position in scene_object.geoms
        )
        frame = f'<frame euler="0 0 {np.degrees(yaw_rad)}">{geoms}</frame>'
        bodies.append(f'<body name="object{index}" pos="{x} {y} 0">{_JOINTS}{frame}</body>')
    parts = {
        "assets": "".join(assets),
        "bodies": "".join(bodies),
        "table": _format_numbers(table),
        "hand": _format_numbers(end_effector_position),
    }
    return mujoco.MjModel.from_xml_string(_MJCF_TEMPLATE.format(side=image_size_px, **parts))


def render_object_image(
    scene_object: SceneObject, seed: int, out_of_domain: bool, image_size_px: int = 160
) -> np.ndarray:
    """Render the object alone at a random yaw. If `out_of_domain`, use a low camera and another table color."""
    rng = np.random.default_rng(seed)
    object_poses = [(scene_object, np.array([0, 0, rng.uniform(0, 2 * np.pi)]))]
    table = {"table": (rng.uniform(0.3, 0.9),) * 3} if out_of_domain else {}
    model = build_model(object_poses, image_size_px, end_effector_position=(0, 0, -1), **table)
    camera = mujoco.MjvCamera()
    camera.lookat = (0, 0, 0.028)
    camera.distance = rng.uniform(0.13, 0.16)
    camera.azimuth = rng.uniform(0, 360) if out_of_domain else -90
    camera.elevation = -25 if out_of_domain else -56
    mujoco.mj_forward(model, data := mujoco.MjData(model))
    with mujoco.Renderer(model, image_size_px, image_size_px) as renderer:
        renderer.update_scene(data, camera)
        return renderer.render()


def render_target_mask(object_poses: list[tuple[SceneObject, np.ndarray]], image_size_px: int) -> np.ndarray:
    """Return a bool mask [image_size_px, image_size_px] of the camera's pixels that show the first object."""
    mujoco.mj_forward(model := build_model(object_poses, image_size_px), data := mujoco.MjData(model))
    with mujoco.Renderer(model, image_size_px, image_size_px) as renderer:
        renderer.enable_segmentation_rendering()
        renderer.update_scene(data, "front")
        return model.geom_bodyid[renderer.render()[..., 0]] == model.body("object0").id
