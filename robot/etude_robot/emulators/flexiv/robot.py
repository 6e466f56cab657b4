"""A Rizon 4s behind flexivrdk's interface. Methods with the SDK's names check its modes, ranges and readiness."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from etude_robot.drivers.flexiv.pose_conversion import matrix_to_rdk_pose, rdk_pose_to_matrix
from etude_robot.drivers.industrial.kinematic_models import RIZON
from etude_robot.drivers.industrial.kinematics import compute_twist, solve_joint_step
from etude_robot.emulators.flexiv.sdk_proxy import Mode, OperationalStatus, SdkValue
from etude_robot.emulators.industrial.scene import FINGER_TRAVEL_M
from etude_robot.emulators.industrial.simulation import RIGID_STIFFNESS_NM_RAD, PeakRateTracker, WorkcellSimulation

SERIAL_NUMBER = "Rizon4s-000000"
GRIPPER_NAME = "Flexiv-GN01"
# Both stiffnesses are plausible values, not measured ones.
JOINT_STIFFNESS_NM_RAD = [6000.0, 6000.0, 4200.0, 4200.0, 1500.0, 1500.0, 1500.0]
CARTESIAN_STIFFNESS = [10_000.0] * 3 + [1500.0] * 3
FORCE_SENSOR_BIAS_N = np.array([2.0, -1.5, 4.0, 0, 0, 0])  # of a sensor that has not been zeroed
COLLISION_FORCE_N = 200.0
BRAKE_RELEASE_TIME_S = 0.3
COMPLIANCE_MM_PER_N = 0.02  # per cycle, for force above the contact limit
FloatSequence = Sequence[float]


def _require_in_range(values: ArrayLike, low: ArrayLike, high: ArrayLike, size: int) -> np.ndarray:
    array = np.atleast_1d(np.array(values, float))
    if array.shape != (size,) or not ((np.asarray(low) <= array) & (array <= np.asarray(high))).all():
        raise ValueError(f"Expected {size} values from {low!r} to {high!r}, but got {array.tolist()}")
    return array


class Robot:
    period_s = 0.008

    def __init__(self, simulation: WorkcellSimulation, version: tuple[int, int]) -> None:
        self.simulation = simulation
        self._version = version
        self.estop_pressed = False
        self.pendant_enabled = False
        self.faulted = False
        self.alarm_history: list[str] = []
        self.command_peaks = PeakRateTracker(0.01)  # assumes commands at 100 Hz
        self._mode = Mode.IDLE
        self._bias = FORCE_SENSOR_BIAS_N
        self._enabled_duration_s = -math.inf
        self._velocity = np.zeros(7)  # degrees/s
        self._target: np.ndarray | None = None  # joint angles [7] in degrees, or a frame [4, 4]
        self._speeds = np.zeros(7)
        self._accelerations = np.full(7, 500.0)
        self._max_contact_force_n = math.inf

    def raise_alarm(self, alarm: str) -> None:
        if not self.faulted:
            self.alarm_history.append(alarm)
            self.simulation.setpoint = self.simulation.joint_positions
            self._velocity = np.zeros(7)
        self.faulted = True

    def run_cycle(self) -> None:
        """Advance the setpoint toward the target by `period_s`."""
        simulation = self.simulation
        period_s = self.period_s
        self._enabled_duration_s += period_s
        if self.estop_pressed:
            self._enabled_duration_s = -math.inf
        if np.linalg.norm(simulation.force) > COLLISION_FORCE_N and self._velocity.any():
            self.raise_alarm("collision")
        if not self.operational():
            self.Stop()
        desired_velocity = np.zeros(7)
        if self._target is not None and self._mode == Mode.NRT_CARTESIAN_MOTION_FORCE:
            self._velocity = self._compute_cartesian_step(self._target) / period_s
        else:
            if self._target is not None:
                distance = np.abs(self._target - simulation.setpoint)
                max_speed = np.minimum(
                    np.minimum(self._speeds, distance / (2 * period_s)), np.sqrt(self._accelerations * distance)
                )
                desired_velocity = np.sign(self._target - simulation.setpoint) * max_speed
            max_velocity_change = period_s * self._accelerations
            self._velocity += np.clip(desired_velocity - self._velocity, -max_velocity_change, max_velocity_change)
        simulation.setpoint = simulation.setpoint + period_s * self._velocity

    def _compute_cartesian_step(self, target: np.ndarray) -> np.ndarray:
        """Return the joint step [7] in degrees toward the frame `target` [4, 4], within the speed and force limits."""
        frame, jacobian = self.simulation.kinematics.compute_frame_and_jacobian(self.simulation.setpoint)
        twist = compute_twist(frame, target)
        twist /= max(2, *np.linalg.norm(twist.reshape(2, 3), axis=1) / self._speeds[:2] / self.period_s)
        if force := np.linalg.norm(self.simulation.force):
            force_direction = self.simulation.force / force
            twist[:3] += (
                max(0, COMPLIANCE_MM_PER_N * (force - self._max_contact_force_n) - twist[:3] @ force_direction)
                * force_direction
            )
        return solve_joint_step(jacobian, twist)

    def _require_ready(self, *modes: Mode) -> None:
        if not self.operational():
            raise RuntimeError("The robot is not operational")
        if modes and self._mode not in modes:
            raise RuntimeError("The robot is not in the correct control mode")

    def open(self, robot_sn: str, network_interface_whitelist: Sequence[str] = ()) -> None:
        if robot_sn.replace(" ", "") != SERIAL_NUMBER:
            raise RuntimeError(f"No robot {robot_sn} was found")

    def connected(self) -> bool:
        return True

    def info(self) -> SdkValue:
        ranges = {"q_min": RIZON.joint_low, "q_max": RIZON.joint_high, "dq_max": RIZON.max_speed_deg_s}
        fields = {"model_name": "Rizon4s", "K_q_nom": JOINT_STIFFNESS_NM_RAD, "K_x_nom": CARTESIAN_STIFFNESS}
        return SdkValue(
            "RobotInfo", fields=fields | {name: np.radians(bounds).tolist() for name, bounds in ranges.items()}
        )

    def states(self) -> SdkValue:
        simulation = self.simulation
        fields = {
            "q": np.radians(simulation.joint_positions).tolist(),
            "tcp_pose": matrix_to_rdk_pose(simulation.get_site_frame("tip")),
        }
        return SdkValue(
            "RobotStates",
            fields=fields | {"ext_wrench_in_world": (simulation.compute_contact_wrench() + self._bias).tolist()},
        )

    def mode(self) -> Mode:
        return self._mode

    def fault(self) -> bool:
        return self.faulted

    def operational(self) -> bool:
        return self.operational_status() == OperationalStatus.READY

    def operational_status(self) -> OperationalStatus:
        causes = (
            (self.estop_pressed, OperationalStatus.ESTOP_NOT_RELEASED),
            (self.faulted, OperationalStatus.MINOR_FAULT),
            (self.pendant_enabled, OperationalStatus.IN_MANUAL_MODE),
            (self._enabled_duration_s < 0, OperationalStatus.NOT_ENABLED),
            (self._enabled_duration_s < BRAKE_RELEASE_TIME_S, OperationalStatus.RELEASING_BRAKE),
        )
        return next((status for cause, status in causes if cause), OperationalStatus.READY)

    def ClearFault(self, timeout_sec: int = 30) -> bool:
        self.faulted = False
        self._enabled_duration_s = -math.inf
        return True

    def Enable(self) -> None:
        if self.estop_pressed:
            raise RuntimeError("E-stop is not released")
        self._enabled_duration_s = max(0, self._enabled_duration_s)

    def Stop(self) -> None:
        self._mode = Mode.IDLE
        self._target = None

    def SwitchMode(self, mode: Mode) -> None:
        self._require_ready()
        self._mode = Mode(mode)
        self._target = None
        self._max_contact_force_n = math.inf
        self.simulation.setpoint = self.simulation.joint_positions
        self.simulation.set_stiffness(
            RIGID_STIFFNESS_NM_RAD if mode == Mode.NRT_JOINT_POSITION else JOINT_STIFFNESS_NM_RAD
        )
        self.command_peaks.reset_history(self.simulation.joint_positions)

    def ExecutePrimitive(self, primitive_name: str, input_params: dict[str, object]) -> None:
        self._require_ready(Mode.NRT_PRIMITIVE_EXECUTION)
        if primitive_name == "ZeroFTSensor":
            self._bias = -self.simulation.compute_contact_wrench()
        else:
            self.raise_alarm(f"unknown primitive {primitive_name}")

    def primitive_states(self) -> dict[str, int]:
        return {"terminated": 1}

    def SetJointImpedance(self, K_q: FloatSequence) -> None:
        self._require_ready(Mode.NRT_JOINT_IMPEDANCE)
        self.simulation.set_stiffness(_require_in_range(K_q, 0, JOINT_STIFFNESS_NM_RAD, 7))

    def SetCartesianImpedance(self, K_x: FloatSequence) -> None:
        self._require_ready(Mode.NRT_CARTESIAN_MOTION_FORCE)
        self.simulation.set_stiffness(
            np.multiply(
                JOINT_STIFFNESS_NM_RAD, _require_in_range(K_x, 0, CARTESIAN_STIFFNESS, 6)[0] / CARTESIAN_STIFFNESS[0]
            )
        )

    def SetMaxContactWrench(self, max_wrench: FloatSequence) -> None:
        self._require_ready(Mode.NRT_CARTESIAN_MOTION_FORCE)
        self._max_contact_force_n = _require_in_range(max_wrench, 0, math.inf, 6)[:3].min()

    def SendJointPosition(self, positions: FloatSequence, *profiles: FloatSequence) -> None:
        if len(profiles) != 3 + (self._version < (1, 8)):
            raise TypeError("SendJointPosition(): incompatible function arguments")
        self._require_ready(Mode.NRT_JOINT_POSITION, Mode.NRT_JOINT_IMPEDANCE)
        for final_rate in profiles[:-2]:
            _require_in_range(final_rate, 0, 0, 7)  # a nonzero final velocity is not emulated
        self._speeds, self._accelerations = (
            np.degrees(_require_in_range(limit, 1e-9, math.inf, 7)) for limit in profiles[-2:]
        )
        self._target = np.degrees(_require_in_range(positions, -math.inf, math.inf, 7))
        self.command_peaks.add_point(self._target)
        if (self._target < RIZON.joint_low).any() or (self._target > RIZON.joint_high).any():
            self.raise_alarm("joint limit")

    def SendCartesianMotionForce(
        self, pose: FloatSequence, *, max_linear_vel: float = 0.5, max_angular_vel: float = 1
    ) -> None:
        self._require_ready(Mode.NRT_CARTESIAN_MOTION_FORCE)
        self._target = rdk_pose_to_matrix(_require_in_range(pose, -2, 2, 7).tolist())
        self._speeds = np.array([1000 * max_linear_vel, math.degrees(max_angular_vel)])


class Gripper:
    def __init__(self, simulation: WorkcellSimulation) -> None:
        self._simulation = simulation
        self._enabled = False

    def _require_ready(self) -> None:
        if not self._enabled:
            raise RuntimeError("No gripper is enabled")

    def open(self, robot: object) -> None:
        self._enabled = False

    def Enable(self, name: str) -> None:
        if name != GRIPPER_NAME:
            raise ValueError(f"Gripper {name} does not exist")
        self._enabled = True

    def Init(self) -> None:
        self._require_ready()
        self._simulation.grip = 0.0

    def params(self) -> SdkValue:
        ranges = {"width": (0.0, 2 * FINGER_TRAVEL_M), "vel": (0.001, 0.4), "force": (-80.0, 80.0)}
        fields = {f"{end}_{name}": bounds[end == "max"] for name, bounds in ranges.items() for end in ("min", "max")}
        return SdkValue("GripperParams", fields=fields)

    def states(self) -> SdkValue:
        return SdkValue("GripperStates", fields={"width": self._simulation.gripper_width_m, "is_moving": False})

    def Move(self, width: float, velocity: float, force_limit: float) -> None:
        self._require_ready()
        _require_in_range([width, velocity, force_limit], (0, 0.001, -80), (2 * FINGER_TRAVEL_M, 0.4, 80), 3)
        self._simulation.grip = 1 - width / (2 * FINGER_TRAVEL_M)
