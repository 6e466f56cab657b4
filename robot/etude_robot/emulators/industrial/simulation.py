"""An industrial arm's dynamics: servos that follow a setpoint, and the extrema of its true motion."""

import mujoco
import numpy as np
from numpy.typing import ArrayLike

from etude_robot.drivers.industrial.kinematics import Kinematics
from etude_robot.emulators.industrial import scene, tasks
from etude_robot.emulators.industrial.scene import FINGER_TRAVEL_M, TCP_OFFSET_MM, TIMESTEP_S

SERVO_LAG_S = 0.05  # by which the servos lag their setpoint
RIGID_STIFFNESS_NM_RAD = 30_000.0


class PeakRateTracker:
    """Tracks each joint's peak speed, acceleration and jerk over a series of points."""

    def __init__(self, period_s: float) -> None:
        self.peak_rates: np.ndarray | float = 0.0
        self._period_s = period_s
        self._previous_rates: list[np.ndarray] = []

    def reset_history(self, point: np.ndarray) -> None:
        """Start a series at rest at `point` [joints]."""
        self._previous_rates = [point, 0 * point, 0 * point]

    def add_point(self, point: np.ndarray) -> np.ndarray:
        """Return the absolute speed, acceleration and jerk [3, joints] at `point` [joints]."""
        rates = [point]
        for previous_rate in self._previous_rates:
            rates.append((rates[-1] - previous_rate) / self._period_s)
        self._previous_rates = rates[:3]
        current_rates = np.abs(rates[1:])
        self.peak_rates = np.maximum(self.peak_rates, current_rates)
        return current_rates


class WorkcellSimulation:
    def __init__(self, kind: str, width: int, height: int) -> None:
        workcell = scene.WORKCELL_SCENES[kind]
        self.model = scene.build_model(workcell, width, height)
        self.data = mujoco.MjData(self.model)
        self.kinematics = Kinematics(workcell.kinematic_model, TCP_OFFSET_MM)
        self.table_center_mm = np.array(workcell.table_center_mm, float)
        self.setpoint = np.array(workcell.kinematic_model.rest_pose, float)  # degrees
        self.grip = 0.0  # from 0 for open to 1 for closed
        self._joint_count = len(self.setpoint)
        self._gripper_bodies = slice(self._joint_count + 1, self._joint_count + 4)
        for pose in np.linspace(
            self.kinematics.compute_tcp_pose(self.setpoint),
            [*self.table_center_mm + np.array([0, 0, 150]), 0, 0, 0],
            30,
        ):
            solution = self.kinematics.solve_inverse_kinematics(
                self.kinematics.pose_to_matrix(pose),
                self.setpoint,
                workcell.kinematic_model.joint_low,
                workcell.kinematic_model.joint_high,
            )
            assert solution is not None
            self.setpoint = solution
        self.force = np.zeros(3)  # N, on the gripper
        self.set_stiffness(RIGID_STIFFNESS_NM_RAD)
        self.set_joint_positions(self.setpoint)
        self.reset_scene("press-button", 0)
        self.reset_extrema()

    def set_stiffness(self, stiffness: ArrayLike) -> None:
        """Set the servos' stiffness in N m/rad, for all joints or for each."""
        gain = self.model.actuator_gainprm[: self._joint_count]
        bias = self.model.actuator_biasprm[: self._joint_count]
        gain[:, 0] = stiffness
        bias[:, 1] = -gain[:, 0]
        bias[:, 2] = -SERVO_LAG_S * gain[:, 0]

    def set_joint_positions(self, joints: np.ndarray) -> None:
        """Place the arm at rest at `joints` [joints], in degrees."""
        self.setpoint = joints
        self.data.qpos[: self._joint_count] = np.radians(joints)
        self.data.qvel[: self._joint_count] = 0
        mujoco.mj_forward(self.model, self.data)

    def reset_scene(self, task: str, seed: int) -> None:
        self.task = task
        self.succeeded = False
        tasks.reset_objects(self.data, self.table_center_mm, task, seed)

    def reset_extrema(self) -> None:
        self.min_tcp_position = self.tcp_position
        self.max_tcp_position = self.tcp_position
        self.tcp_speed = 0.0  # mm/s
        self.peak_tcp_speed = 0.0  # mm/s
        self.peak_force = 0.0  # N

    @property
    def joint_positions(self) -> np.ndarray:
        """The true joint angles [joints] in degrees."""
        return np.degrees(self.data.qpos[: self._joint_count])

    @property
    def tcp_position(self) -> np.ndarray:
        """The true TCP position [3] in mm, in the world frame."""
        return 1000 * self.data.site("tip").xpos

    @property
    def gripper_width_m(self) -> float:
        """The distance between the fingers."""
        return float(
            np.clip(2 * FINGER_TRAVEL_M - self.data.qpos[self._joint_count :][:2].sum(), 0, 2 * FINGER_TRAVEL_M)
        )

    @property
    def object_states(self) -> tasks.ObjectStates:
        return tasks.read_object_states(self.data, self.table_center_mm)

    def get_site_frame(self, site: str) -> np.ndarray:
        """Return the homogeneous transform [4, 4] of `site` in the world frame, in mm."""
        frame = np.eye(4)
        site_data = self.data.site(site)
        frame[:3, :3] = site_data.xmat.reshape(3, 3)
        frame[:3, 3] = 1000 * site_data.xpos
        return frame

    def compute_contact_wrench(self) -> np.ndarray:
        """Return the contact force in N and moment in N m [6] on the gripper, in world axes about the TCP."""
        moment, force = self.data.cfrc_ext[self._gripper_bodies].sum(0).reshape(2, 3)
        return np.append(force, moment + np.cross(self.data.subtree_com[1] - self.tcp_position / 1000, force))

    def step(self, period_s: float) -> None:
        """Advance the physics by `period_s`, and update the extrema and the success label."""
        model = self.model
        data = self.data
        previous_position = self.tcp_position
        data.ctrl[: self._joint_count] = np.radians(self.setpoint)
        data.ctrl[self._joint_count :] = self.grip * FINGER_TRAVEL_M
        mujoco.mj_step(model, data, round(period_s / TIMESTEP_S))
        mujoco.mj_rnePostConstraint(model, data)
        mujoco.mj_kinematics(model, data)
        position = self.tcp_position
        self.min_tcp_position = np.minimum(self.min_tcp_position, position)
        self.max_tcp_position = np.maximum(self.max_tcp_position, position)
        self.tcp_speed = float(np.linalg.norm(position - previous_position)) / period_s
        self.force = data.cfrc_ext[self._gripper_bodies, 3:].sum(0)
        self.peak_tcp_speed = max(self.peak_tcp_speed, self.tcp_speed)
        self.peak_force = max(self.peak_force, float(np.linalg.norm(self.force)))
        self.succeeded = self.succeeded or bool(tasks.TASKS[self.task].check_success(self.object_states))
