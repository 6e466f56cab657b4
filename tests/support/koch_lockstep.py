"""The Koch emulator's followers behind the real safety filter, stepped without real time, buses or rendering."""

import math

import mujoco
import numpy as np

from etude_core.config.rig_config import LimitSettings
from etude_core.schema.robot_spec import ArmMount, KochClearance, PositionActionSpace, RobotSpec
from etude_robot.control.safety_filter import filter_action
from etude_robot.drivers.koch.calibration import JOINT_NAMES
from etude_robot.drivers.koch.kinematics import JOINT_RANGES_RAD
from etude_robot.emulators.koch.demonstrator import ArmDemonstrator
from etude_robot.emulators.koch.dynamixel_servo import MAX_SPEED_RAD_S
from etude_robot.emulators.koch.physics import PHYSICS_PERIOD_S, KochPhysics
from etude_robot.emulators.koch.scene import BASE_POSITIONS_M
from etude_robot.emulators.koch.tasks import READY_POSE_RAD, TASKS

RATE_HZ = 30
JOINT_SLICES = {"left": slice(0, 6), "right": slice(6, 12)}


def _make_robot_spec() -> RobotSpec:
    """Return the limits of a default rig file, for actions that are joint angles in rad."""
    limits = LimitSettings()
    names = tuple(f"{side}_{joint}" for side in BASE_POSITIONS_M for joint in JOINT_NAMES)
    low, high = zip(*JOINT_RANGES_RAD * 2, strict=True)
    speeds_deg_s = (*[limits.speed_deg_s] * 5, limits.gripper_speed_deg_s) * 2
    max_step = tuple(math.radians(speed) / RATE_HZ for speed in speeds_deg_s)
    mounts = tuple(ArmMount(base=(*base, 0), scale=(1,) * 6, offset=(0,) * 6) for base in BASE_POSITIONS_M.values())
    return RobotSpec(
        kind="koch",
        rate_hz=RATE_HZ,
        cameras=(),
        state_names=names,
        action_space=PositionActionSpace(names=names, low=low, high=high, max_step=max_step),
        chunk_ticks=1,
        lead_ticks=0,
        clearance=KochClearance(mounts, limits.table_clearance_mm / 1000, limits.arm_gap_mm / 1000),
    )


class LockstepKoch:
    """Commands are joint angles [12] in rad: the left arm's, then the right arm's."""

    def __init__(self, task: str, image_size: tuple[int, int] = (32, 32)) -> None:
        self.physics = KochPhysics(*image_size)
        self.physics.task = task
        self.spec = _make_robot_spec()
        self.reset(seed=0)

    def reset(self, seed: int, pose: np.ndarray | None = None) -> None:
        """Place the objects for layout `seed`, and both arms at `pose` [6] in rad, by default the ready pose."""
        self.command = np.tile(READY_POSE_RAD if pose is None else pose, 2)  # the last one that passed the filter
        self.tick_count = 0
        self._setpoints = self.command.copy()
        mujoco.mj_resetData(self.physics.model, self.physics.data)
        self.physics.data.qpos[:12] = self.command
        self.physics.reset_scene(seed)
        policies = TASKS[self.physics.task].policies
        self._demonstrators = {side: ArmDemonstrator(side, policy) for side, policy in policies.items()}

    def compute_expert_command(self) -> np.ndarray:
        """Return the task's scripted command for the current state. Call it once a tick: it filters its velocity."""
        command = self.command.copy()
        for side, demonstrator in self._demonstrators.items():
            joints = JOINT_SLICES[side]
            command[joints] = demonstrator.compute_command(self.physics.data, command[joints], 1 / RATE_HZ)
        return command

    def step(self, command: np.ndarray) -> None:
        """Pass `command` through the safety filter, and advance by one tick."""
        filtered_command = filter_action(self.spec, tuple(command), self.command)
        if filtered_command is None:
            raise ValueError(f"command must be 12 finite angles, but is {command}")
        self.command = filtered_command
        self.tick_count += 1
        max_step = MAX_SPEED_RAD_S * PHYSICS_PERIOD_S
        while self.physics.data.time < self.tick_count / RATE_HZ - PHYSICS_PERIOD_S / 2:
            self._setpoints += (self.command - self._setpoints).clip(-max_step, max_step)
            self.physics.step_physics(self._setpoints)
