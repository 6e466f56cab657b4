"""The MuJoCo scene of an industrial arm, in its world frame: capsules, a gripper, a table, objects and a camera."""

from dataclasses import dataclass

import mujoco
import numpy as np

from etude_core.schema.robot_spec import Vector
from etude_robot.drivers.industrial.kinematic_models import LR_MATE, RIZON, KinematicModel
from etude_robot.emulators.common.mjcf import LIGHT_XML, make_table_texture, make_visual_xml

TIMESTEP_S = 0.002
TCP_OFFSET_MM = (0.0, 0.0, 150.0)
FINGER_TRAVEL_M = 0.035  # of each finger
ROTOR_INERTIAS_KG_M2 = (3.17, 3.17, 1.38, 1.38, 0.13, 0.13, 0.13)  # of MuJoCo Menagerie's Rizon 4s, for both arms
PAD_POSITION_M = (0.0, -0.11)  # from the table's center


@dataclass(frozen=True)
class WorkcellScene:
    kinematic_model: KinematicModel
    table_center_mm: Vector  # on the table's surface
    color: str


WORKCELL_SCENES = {
    "fanuc": WorkcellScene(LR_MATE, (550, 0, -330), ".98 .8 .05 1"),
    "flexiv": WorkcellScene(RIZON, (600, -100, 0), ".9 .9 .92 1"),
}


def _format_numbers(values: object) -> str:
    return " ".join(map(str, np.ravel(np.asarray(values))))


def _make_body_tag(origin: Vector) -> str:
    position_m = np.divide(origin[:3], 1000)
    return f'<body pos="{_format_numbers(position_m)}" euler="{_format_numbers(origin[3:])}" gravcomp="1">'


def _make_link_xml(end: Vector, radius: float) -> str:
    end_m = np.divide(end[:3], 1000)
    shape = f'type="capsule" fromto="0 0 0 {_format_numbers(end_m)}"' if any(end[:3]) else 'type="sphere"'
    return f'<geom class="link" {shape} size="{radius}"/>'


def _make_finger_xml(side: int) -> str:
    return f"""
    <body name="finger{side}" pos="0 {side * (FINGER_TRAVEL_M + 0.005)} .11" gravcomp="1">
      <joint name="finger{side}" type="slide" axis="0 {-side} 0" range="0 {FINGER_TRAVEL_M}"
        armature="1" damping="100"/>
      <geom size=".01 .005 .04" rgba=".1 .1 .1 1" mass=".05" condim="4" friction="1 .02 .001" contype="2"/>
    </body>"""


def _make_arm_xml(model: KinematicModel) -> str:
    links = (
        _make_body_tag(origin)
        + f'<joint name="j{index}" axis="{_format_numbers(axis)}" armature="{ROTOR_INERTIAS_KG_M2[index]}"/>'
        + _make_link_xml(end, 0.065 - 0.005 * index)
        for index, (origin, end, axis) in enumerate(zip(model.origins, model.origins[1:], model.axes, strict=False))
    )
    return f"""{"".join(links)}{_make_body_tag(model.origins[-1])}
    <site name="flange" group="4"/>
    <site name="tip" pos="{_format_numbers(np.divide(TCP_OFFSET_MM, 1000))}" group="4"/>
    <geom size=".022 .048 .035" pos="0 0 .035" rgba=".35 .37 .4 1" mass=".5" contype="2"/>
    {_make_finger_xml(1)}{_make_finger_xml(-1)}{"</body>" * len(model.origins)}"""


def build_model(scene: WorkcellScene, width: int, height: int) -> mujoco.MjModel:
    """Compile the scene for images of `width` x `height` pixels. `qpos` has the arm's joints, then the fingers."""
    table_center_m = np.divide(scene.table_center_mm, 1000)
    joint_actuators = "".join(f'<position joint="j{index}"/>' for index in range(len(scene.kinematic_model.axes)))
    finger_actuators = "".join(f'<position joint="finger{side}" kp="3000" forcerange="-20 20"/>' for side in (1, -1))
    xml = f"""
<mujoco>
  <compiler eulerseq="XYZ"/>
  <option timestep="{TIMESTEP_S}" integrator="implicitfast" cone="elliptic" impratio="5"/>
  <statistic extent="2"/>
  {make_visual_xml(width, height, stack_count=8)}
  <default>
    <geom type="box" solref=".01 1"/>
    <default class="link"><geom rgba="{scene.color}" mass="1" contype="0" conaffinity="0"/></default>
  </default>
  <asset><texture name="cloth" type="2d" file="cloth.png"/><material name="cloth" texture="cloth"/></asset>
  <worldbody>
    {LIGHT_XML}
    {_make_arm_xml(scene.kinematic_model)}
    <geom class="link" type="cylinder" size=".08 .15" pos="0 0 {table_center_m[2] + 0.15}"/>
    <body pos="{_format_numbers(table_center_m)}">
      <geom type="plane" size=".8 .8 1" material="cloth" conaffinity="3"/>
      <geom class="link" type="cylinder" size=".045 .0005" pos="{_format_numbers(PAD_POSITION_M)} 0"
        rgba=".1 .7 .3 1"/>
      <camera name="front" pos=".36 .1 .36" xyaxes="-.27 .96 0 -.62 -.17 .76" fovy="42"/>
      <body name="button" pos="0 0 -.02" gravcomp="1">
        <joint name="button_x" type="slide" axis="1 0 0" armature="1e6" damping="1e7"/>
        <joint name="button_y" type="slide" axis="0 1 0" armature="1e6" damping="1e7"/>
        <joint name="button" type="slide" axis="0 0 -1" range="0 .04" stiffness="200" damping="5"/>
        <geom type="sphere" size=".05" rgba=".9 .1 .1 1"
          mass=".05" contype="0" conaffinity="2" condim="1" priority="1"/>
      </body>
    </body>
    <body name="cube"><freejoint name="cube"/>
      <geom size=".018 .018 .018" rgba=".1 .3 .9 1" mass=".05" conaffinity="3"/>
    </body>
  </worldbody>
  <actuator>{joint_actuators}{finger_actuators}</actuator>
</mujoco>"""
    return mujoco.MjModel.from_xml_string(xml, {"cloth.png": make_table_texture()})
