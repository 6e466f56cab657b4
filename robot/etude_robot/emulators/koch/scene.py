"""The emulator's MuJoCo scene: two Koch followers made of boxes, a table, objects and three cameras."""

import mujoco

from etude_robot.cameras.charuco import BOARD_SIZE_M, render_board_image
from etude_robot.drivers.koch.calibration import JOINT_NAMES
from etude_robot.drivers.koch.kinematics import (
    FOREARM_LINK_M,
    GRIPPER_LINK_M,
    JOINT_RANGES_RAD,
    SHOULDER_HEIGHT_M,
    UPPER_ARM_LINK_M,
)
from etude_robot.emulators.common.mjcf import LIGHT_XML, encode_png, make_table_texture, make_visual_xml

BASE_POSITIONS_M = {"left": (0.0, 0.14), "right": (0.0, -0.14)}
TIMESTEP_S = 0.0025
STALL_TORQUES_NM = (1.4, 1.4, 0.5, 0.5, 0.5, 0.4)
BUTTON_POSITIONS_M = {"red": (0.035, 0.29), "green": (0.035, -0.29)}  # too far apart for one arm
DRAWER_FRONT_POSITION_M = (0.235, -0.24)  # when closed
PAD_RADIUS_M = 0.035
CUBE_HALF_SIZE_M = 0.012
PILLAR_HALF_HEIGHT_M = 0.03
_BOARD_MARGIN_M = 0.01  # white border around the ChArUco squares
# Above the gripper, pitched 15 degrees toward the fingertips.
_WRIST_CAMERA_XML = '<camera name="wrist" pos="0 0 .035" xyaxes="0 -1 0 .259 0 .966" fovy="90"/>'


def _make_arm_xml(side: str) -> str:
    def make_joint_xml(index: int, axis: str) -> str:
        low, high = JOINT_RANGES_RAD[index]
        return f'<joint name="{side}_{JOINT_NAMES[index]}" axis="{axis}" range="{low} {high}"/>'

    def make_link_xml(end: complex, half_width: float, mass: float) -> str:
        motor = f'<geom size=".014 .016 .014" rgba=".08 .08 .08 1" mass="{mass / 2}"/>'
        size = f"{half_width} {half_width}"
        return f'{motor}<geom fromto="0 0 0 {end.real} 0 {end.imag}" size="{size}" mass="{mass / 2}"/>'

    finger = 'size=".027 .002 .005" friction="1.5 .02 .001" condim="4" mass=".006"'
    return f"""
    <body name="{side}" pos="{BASE_POSITIONS_M[side][0]} {BASE_POSITIONS_M[side][1]} 0" childclass="arm">
      <geom size=".025 .025 .018" pos="0 0 .018" contype="0" conaffinity="0"/>
      <body pos="0 0 {SHOULDER_HEIGHT_M}">{make_joint_xml(0, "0 0 -1")}
        <geom size=".016 .02 .008" pos="0 0 -.012" mass=".05" contype="0" conaffinity="0"/>
        <body>{make_joint_xml(1, "0 -1 0")}{make_link_xml(UPPER_ARM_LINK_M, 0.011, 0.05)}
          <body pos="{UPPER_ARM_LINK_M.real} 0 {UPPER_ARM_LINK_M.imag}">
            {make_joint_xml(2, "0 1 0")}{make_link_xml(FOREARM_LINK_M, 0.01, 0.064)}
            <body pos="{FOREARM_LINK_M.real} 0 {FOREARM_LINK_M.imag}">
              {make_joint_xml(3, "0 -1 0")}{make_link_xml(0.04 + 0j, 0.01, 0.02)}
              <body pos=".045 0 0">{make_joint_xml(4, "1 0 0")}
                <geom size=".008 .014 .012" pos=".004 0 0" rgba=".08 .08 .08 1" mass=".023"/>
                {_WRIST_CAMERA_XML if side == "left" else ""}
                <geom name="{side}_fixed_finger" pos="{GRIPPER_LINK_M.real - 0.072} .003 0" {finger}/>
                <site name="{side}_tip" pos="{GRIPPER_LINK_M.real - 0.045} 0 0" group="4"/>
                <body pos=".013 -.014 0">{make_joint_xml(5, "0 0 -1")}
                  <geom name="{side}_moving_finger" pos=".028 .006 0" euler="0 0 .2" {finger}/>
    </body></body></body></body></body></body></body>"""


def _make_button_xml(color: str, rgba: str) -> str:
    return f"""
    <body name="{color}" pos="{BUTTON_POSITIONS_M[color][0]} {BUTTON_POSITIONS_M[color][1]} 0" gravcomp="1">
      <joint name="{color}" type="slide" axis="0 0 -1" range="0 .012" stiffness="25" damping="1"/>
      <geom type="cylinder" size=".022 .008" pos="0 0 .022" rgba="{rgba}" mass=".02"/>
    </body>"""


def build_model(width: int, height: int) -> mujoco.MjModel:
    """Compile the scene for images of `width` x `height` pixels. `qpos[:12]` holds the left, then the right arm."""
    actuators = "".join(
        f'<motor joint="{side}_{joint}" ctrlrange="{-torque} {torque}"/>'
        for side in BASE_POSITIONS_M
        for joint, torque in zip(JOINT_NAMES, STALL_TORQUES_NM, strict=True)
    )
    board_half_size = " ".join(str(side / 2 + _BOARD_MARGIN_M) for side in BOARD_SIZE_M)
    drawer_x, drawer_y = DRAWER_FRONT_POSITION_M
    xml = f"""
<mujoco>
  <compiler angle="radian"/>
  <option timestep="{TIMESTEP_S}" integrator="implicitfast" cone="elliptic" impratio="30"/>
  <statistic extent="1"/>
  {make_visual_xml(width, height)}
  <default>
    <geom type="box" solref=".006 1"/>
    <default class="arm">
      <geom rgba=".92 .92 .9 1"/>
      <joint armature=".003" damping=".14" frictionloss=".01"/>
    </default>
  </default>
  <asset>
    <texture name="cloth" type="2d" file="cloth.png"/><material name="cloth" texture="cloth"/>
    <texture name="board" type="2d" file="board.png"/><material name="board" texture="board" emission=".3"/>
  </asset>
  <worldbody>
    <geom name="table" type="plane" size=".45 .55 1" pos=".15 0 0" material="cloth"/>
    {LIGHT_XML}
    <camera name="top" pos=".14 0 .55" xyaxes="0 -1 0 1 0 0" fovy="48"/>
    <camera name="side" pos=".58 .05 .32" xyaxes="-.08 1 0 -.55 -.044 .83" fovy="48"/>
    {"".join(_make_arm_xml(side) for side in BASE_POSITIONS_M)}
    {_make_button_xml("red", ".85 .12 .1 1")}{_make_button_xml("green", ".1 .7 .2 1")}
    <body name="cube"><freejoint name="cube"/>
      <geom name="cube" size="{CUBE_HALF_SIZE_M} {CUBE_HALF_SIZE_M} {CUBE_HALF_SIZE_M}" rgba=".1 .3 .9 1" mass=".015"/>
    </body>
    <body name="pillar"><freejoint name="pillar"/>
      <geom size=".008 .008 {PILLAR_HALF_HEIGHT_M}" rgba=".95 .5 .1 1" mass=".02"/>
    </body>
    <body name="pad">
      <joint name="pad_x" type="slide" axis="1 0 0"/><joint name="pad_y" type="slide" axis="0 1 0"/>
      <geom type="cylinder" size="{PAD_RADIUS_M} .0005" rgba=".95 .85 .2 1" contype="0" conaffinity="0"/>
    </body>
    <body name="drawer" pos="{drawer_x} {drawer_y} .022" gravcomp="1">
      <joint name="drawer" type="slide" axis="-1 0 0" range="0 .06" damping="2" frictionloss=".1"/>
      <geom size=".035 .028 .018" pos=".035 0 0" rgba=".6 .25 .7 1" mass=".05"/>
    </body>
    <geom size=".04 .034 .024" pos="{drawer_x + 0.045} {drawer_y} .024"
      rgba=".3 .2 .15 1" contype="0" conaffinity="0"/>
    <body name="board" mocap="true" pos="0 0 -1">
      <geom type="plane" size="{board_half_size} 1" material="board" contype="0" conaffinity="0"/>
    </body>
  </worldbody>
  <actuator>{actuators}</actuator>
</mujoco>"""
    return mujoco.MjModel.from_xml_string(
        xml, {"cloth.png": make_table_texture(), "board.png": encode_png(render_board_image(4000, _BOARD_MARGIN_M))}
    )
