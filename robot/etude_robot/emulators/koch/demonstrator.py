"""Turns a scripted policy's tool goals into smooth joint commands for one arm."""

import mujoco
import numpy as np

from etude_robot.drivers.koch.kinematics import JOINT_RANGES_RAD
from etude_robot.emulators.koch.kinematics import compute_tcp_position, solve_inverse_kinematics
from etude_robot.emulators.koch.scripted_policies import ToolState
from etude_robot.emulators.koch.tasks import ScriptedPolicy

POSITION_GAIN_PER_S = 3.3
MAX_TOOL_SPEED_M_S = 0.085
MAX_GRIPPER_SPEED_RAD_S = 0.8
VELOCITY_TIME_CONSTANT_S = 0.07  # of the low-pass filter on the tool and gripper velocities
POSTURE_TIME_CONSTANT_S = 0.3  # with which the gripper's pitch and roll converge to those of the inverse kinematics
MAX_POSTURE_SPEED_RAD_S = 0.6
_JOINT_LOW_RAD, _JOINT_HIGH_RAD = np.transpose(JOINT_RANGES_RAD)


class ArmDemonstrator:
    def __init__(self, side: str, policy: ScriptedPolicy) -> None:
        self._side = side
        self._policy = policy
        self._velocity = np.zeros(4)  # of the TCP in m/s, and of the gripper in rad/s

    def compute_command(self, data: mujoco.MjData, previous_command: np.ndarray, period_s: float) -> np.ndarray:
        """Return the joint command [6] in rad that follows `previous_command` [6] after `period_s`."""
        position = compute_tcp_position(self._side, previous_command)
        gripper_angle = float(previous_command[5])
        goal = self._policy(data, ToolState(complex(*position[:2]), float(position[2]), gripper_angle))
        error = np.array([goal.position.real, goal.position.imag, goal.height, goal.gripper_angle])
        error -= (*position, gripper_angle)
        velocity = POSITION_GAIN_PER_S * error
        velocity[:3] /= max(1.0, float(np.linalg.norm(velocity[:3])) / MAX_TOOL_SPEED_M_S)
        velocity[3] /= max(1.0, abs(velocity[3]) / MAX_GRIPPER_SPEED_RAD_S)
        self._velocity += (velocity - self._velocity) * min(1.0, period_s / VELOCITY_TIME_CONSTANT_S)
        step = self._velocity * period_s
        posture_error = previous_command - solve_inverse_kinematics(self._side, position, gripper_angle)
        command = solve_inverse_kinematics(self._side, position + step[:3], gripper_angle + step[3])
        time_constant_s = max(POSTURE_TIME_CONSTANT_S, np.abs(posture_error).max() / MAX_POSTURE_SPEED_RAD_S)
        command += posture_error * max(0.0, 1 - period_s / time_constant_s)
        return command.clip(_JOINT_LOW_RAD, _JOINT_HIGH_RAD)
