"""Motion through flexivrdk. Each command is a nearby point with zero velocity, so the arm stops if commands stop."""

import contextlib
import importlib
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from etude_core.config.rig_config import RigConfig
from etude_core.config.rigs.industrial import FlexivSettings
from etude_core.errors import EtudeError
from etude_core.schema.robot_spec import WorkcellSpec
from etude_robot.control.clocks import RealTimeClock
from etude_robot.drivers.flexiv.pose_conversion import matrix_to_rdk_pose, rdk_pose_to_matrix
from etude_robot.drivers.industrial.backend import POSITION_TOLERANCE_MM, BackendSample, get_joint_rate_limits
from etude_robot.drivers.industrial.kinematic_models import RIZON
from etude_robot.drivers.industrial.kinematics import Kinematics
from etude_robot.drivers.industrial.trajectory_generator import TrajectoryGenerator
from etude_robot.drivers.industrial.workcell import END_STOP_MARGIN_DEG, GRIP_CLOSED

CYCLE_RATE_HZ = 100  # the highest rate that the SDK's non-real-time modes accept
READY_TIMEOUT_S = 10.0  # for the brakes to open, or for the force sensor to be zeroed
ACCELERATION_MARGIN = 3.0  # the arm's internal smoothing gets this multiple of the limit, so that it tracks the path
CONTACT_FORCE_FRACTION = 0.7  # of the force limit; the arm regulates contact to it under Cartesian control
RECOVERY_FORCE_MARGIN = 1.25  # after a fault is cleared in contact, this multiple of that force trips it again
CONTACT_MOMENT_ARM_M = 0.2  # converts the contact force limit to a moment limit
GRIP_DEADBAND = 3.0  # a smaller change of the grip is not sent
GRIPPER_INIT_TIMEOUT_S = 4.0  # for the gripper's homing
CONTROL_MODES = {
    "position": "NRT_JOINT_POSITION",
    "impedance": "NRT_JOINT_IMPEDANCE",
    "cartesian": "NRT_CARTESIAN_MOTION_FORCE",
}
ENABLE_PROMPT = "Enter enables the arm, zeroes its force sensor and may work its gripper. The tool must touch nothing."
STATUS_FAULT_MESSAGES = {
    "BOOTING": "The arm is still starting; wait for it.",
    "ESTOP_NOT_RELEASED": "An emergency stop is pressed; release it when the cell is safe.",
    "MINOR_FAULT": "The arm has a minor fault, such as a collision; Flexiv Elements names it.",
    "CRITICAL_FAULT": "The arm has a critical fault; Flexiv Elements names it, and it may need a restart.",
    "IN_REDUCED_STATE": "A safety input or plane has put the arm in its reduced state; leave the cell, or jog it back.",
    "IN_RECOVERY_STATE": "A joint is past its limit; run the recovery in Flexiv Elements.",
    "IN_MANUAL_MODE": "The arm is in manual mode; slide the motion bar's switch to Auto (Remote).",
    "IN_AUTO_MODE": "The arm is not in remote mode; turn that on in Flexiv Elements.",
    "UNKNOWN": "The arm's state is unknown; see Flexiv Elements.",
}
_SDK_ERRORS = (RuntimeError, ValueError)  # the Python types of the SDK's C++ exceptions


def load_sdk(settings: FlexivSettings, workspace_root: Path) -> Any:
    """Return the flexivrdk module, or a proxy for the emulator if `settings.emulator` is set."""
    if settings.emulator:
        from etude_robot.emulators.flexiv.sdk_proxy import SdkProxy

        return SdkProxy(workspace_root / Path(settings.emulator).expanduser())
    if not settings.serial:
        raise EtudeError("Set flexiv.serial in rig.toml to the arm's serial number, such as Rizon4s-123456.")
    try:
        return importlib.import_module("flexivrdk")
    except ImportError as error:
        raise EtudeError(f"A Flexiv arm needs Etude's `flexiv` extra ({error}).") from error


class RdkBackend:
    """The `MotionBackend` of a Rizon 4s, through the module `sdk`."""

    def __init__(self, rig_config: RigConfig, workcell: WorkcellSpec, sdk: Any) -> None:
        self.workcell = workcell
        self._settings = rig_config.flexiv
        self._sdk = sdk
        self._version = tuple(map(int, sdk.__version__.split(".")[:2]))
        if not (1, 7) <= self._version < (2, 0):
            raise EtudeError(f"flexivrdk is {sdk.__version__}; install the one from 1.7 to 1.9 that fits the arm.")
        self._rate_limits = get_joint_rate_limits(rig_config, 7)
        self._kinematics = Kinematics(RIZON, workcell.tcp_offset)
        self._mode = getattr(sdk.Mode, CONTROL_MODES[rig_config.flexiv.control])
        self._trajectory_generator: TrajectoryGenerator | None = None  # set while the arm accepts commands
        self._clock = RealTimeClock(CYCLE_RATE_HZ)
        self._gripper: Any = None
        self._measured_grip = 0.0
        self._sent_grip = 0.0
        self._target_grip = 0.0
        self._is_sensor_zeroed = False
        self._force_limit_n = math.inf

    @property
    def is_moving(self) -> bool:
        """Whether the current trajectory has points left."""
        return bool(self._trajectory_generator and self._trajectory_generator.is_moving)

    def connect(self) -> None:
        """Connect, verify the model and the TCP, and narrow the joint ranges and speeds to the arm's own."""
        settings = self._settings
        with self._translate_sdk_errors(
            "The arm cannot be reached; check flexiv.serial, the cable, and its RDK licence and version"
        ):
            self._robot = self._sdk.Robot(settings.serial, [settings.interface] if settings.interface else [])
            info = self._robot.info()
        if info.model_name.replace(" ", "").lower() != "rizon4s":
            raise EtudeError(f"The arm is a {info.model_name}, and Etude knows the links of the Rizon 4s only.")
        low = np.maximum(self.workcell.joint_low, np.degrees(info.q_min) + END_STOP_MARGIN_DEG)
        high = np.minimum(self.workcell.joint_high, np.degrees(info.q_max) - END_STOP_MARGIN_DEG)
        self.workcell = replace(self.workcell, joint_low=tuple(low.tolist()), joint_high=tuple(high.tolist()))
        speeds = np.minimum(self._rate_limits[0], np.degrees(info.dq_max))
        self._rate_limits[0] = speeds
        self._stiffness = settings.stiffness * np.array(
            info.K_x_nom if settings.control == "cartesian" else info.K_q_nom
        )
        if settings.gripper:
            with self._translate_sdk_errors(
                f"The gripper {settings.gripper} cannot be used; check its name in Flexiv Elements"
            ):
                self._gripper = self._sdk.Gripper(self._robot)
                self._gripper.Enable(settings.gripper)
                self._gripper_params = self._gripper.params()
        self._read_verified_joints()

    def enable_motion(self, clear_faults: bool) -> None:
        """Enable the arm and enter the configured control mode.

        Enabling may move the gripper, so without `clear_faults` it raises `EtudeError` with a prompt for the operator.
        """
        if self._trajectory_generator:
            return  # the fault came from the driver, and the arm is still enabled
        robot = self._robot
        control = self._settings.control
        with self._translate_sdk_errors("The arm could not be made ready"):
            if not clear_faults:
                raise EtudeError(self._get_status_fault() or ENABLE_PROMPT)
            if robot.fault():
                robot.ClearFault()
            if fault := self._get_status_fault():
                raise EtudeError(fault)
            was_disabled = not robot.operational()
            if was_disabled:
                robot.Enable()
                self._wait_until(robot.operational, "The arm's brakes did not open; see Flexiv Elements.")
            if not self._is_sensor_zeroed:
                self._initialize_tool(was_disabled)
            robot.SwitchMode(self._mode)
            joints = self._read_verified_joints()
            if control == "impedance":
                robot.SetJointImpedance(self._stiffness.tolist())
            elif control == "cartesian":
                force = CONTACT_FORCE_FRACTION * self._settings.force_n
                robot.SetCartesianImpedance(self._stiffness.tolist())
                robot.SetMaxContactWrench([force] * 3 + [force * CONTACT_MOMENT_ARM_M] * 3)
            self._sent_grip = self._read_grip() or 0.0
            self._target_grip = self._sent_grip
        self._force_limit_n = math.inf  # until the first reading, so that an arm in contact can leave it
        self._trajectory_generator = TrajectoryGenerator(
            workcell=self.workcell, joints=joints, period_s=1 / CYCLE_RATE_HZ, rate_limits=self._rate_limits
        )

    def run_cycle(self) -> BackendSample:
        """Wait for the next cycle, check the status and the force, and send the next point."""
        self._clock.advance_tick()
        robot = self._robot
        with self._translate_sdk_errors("The arm refused a command"):
            if not robot.connected():
                raise EtudeError("The link to the arm is lost; check its power and cable.")
            fault = None
            if not robot.operational():
                fault = self._get_status_fault() or (
                    "The arm has been disabled." if self._trajectory_generator else None
                )
            elif self._trajectory_generator and robot.mode() != self._mode:
                fault = "The arm left its mode of control; let nothing else command it."
            states = robot.states()
            joints = np.degrees(states.q)
            wrench = tuple(states.ext_wrench_in_world)
            if self._trajectory_generator and not fault:
                fault = self._check_force(joints, math.hypot(*wrench[:3]))
            if fault:
                self._trajectory_generator = None
            elif self._trajectory_generator:
                self._send_commands(self._trajectory_generator)
            return BackendSample(
                time=time.monotonic(), joints=joints, grip=self._read_grip(), fault=fault, wrench=wrench
            )

    def set_target(self, joints: np.ndarray, grip: float) -> None:
        """Replan toward `joints` [7] in degrees, and set `grip`. Ignored while motion is disabled."""
        if self._trajectory_generator:
            self._trajectory_generator.set_target(joints)
            # After a stop, the grip target restarts from the measured width. Sending it would loosen the grasp.
            if abs(grip - self._measured_grip) > GRIP_DEADBAND:
                self._target_grip = grip

    def stop_motion(self) -> None:
        """Replan to brake."""
        if self._trajectory_generator:
            self._trajectory_generator.stop_motion()

    def close(self) -> None:
        """Stop the arm if this backend controls it."""
        if self._trajectory_generator:
            with contextlib.suppress(*_SDK_ERRORS):
                self._robot.Stop()
        self._trajectory_generator = None

    @contextlib.contextmanager
    def _translate_sdk_errors(self, context_message: str) -> Iterator[None]:
        try:
            yield
        except (EtudeError, *_SDK_ERRORS) as error:
            self._trajectory_generator = None
            raise error if isinstance(error, EtudeError) else EtudeError(f"{context_message} ({error}).") from None

    def _get_status_fault(self) -> str | None:
        return STATUS_FAULT_MESSAGES.get(self._robot.operational_status().name)

    def _wait_until(self, condition: Callable[[], object], timeout_message: str) -> None:
        deadline = time.monotonic() + READY_TIMEOUT_S
        while not condition():
            if time.monotonic() > deadline:
                raise EtudeError(self._get_status_fault() or timeout_message)
            time.sleep(0.05)

    def _initialize_tool(self, was_disabled: bool) -> None:
        """Home the gripper and zero the force sensor.

        This runs only once, since after a fault the tool may be in contact or hold an object.
        """
        robot = self._robot
        if self._gripper and was_disabled:
            self._gripper.Init()
            start_time = time.monotonic()
            time.sleep(0.3)
            while self._gripper.states().is_moving and time.monotonic() < start_time + GRIPPER_INIT_TIMEOUT_S:
                time.sleep(0.05)
        robot.SwitchMode(self._sdk.Mode.NRT_PRIMITIVE_EXECUTION)
        robot.ExecutePrimitive("ZeroFTSensor", {})
        self._wait_until(lambda: robot.primitive_states()["terminated"], "The force sensor could not be zeroed.")
        self._is_sensor_zeroed = True

    def _read_verified_joints(self) -> np.ndarray:
        """Return the joint angles in degrees. Raises if the nominal TCP position differs from the arm's."""
        states = self._robot.states()
        joints = np.degrees(states.q)
        nominal_frame = self._kinematics.compute_tcp_frame(joints)
        reported_frame = rdk_pose_to_matrix(states.tcp_pose)
        if np.linalg.norm((nominal_frame - reported_frame)[:3, 3]) > POSITION_TOLERANCE_MM:
            tcp_offset = np.linalg.solve(Kinematics(RIZON).compute_tcp_frame(joints), reported_frame)[:3, 3]
            raise EtudeError(
                f"The arm reports its tool's tip at {np.rint(tcp_offset).astype(int).tolist()} mm; "
                "make cell.tool_mm and the tool that is selected in Flexiv Elements agree."
            )
        # Makes the first Cartesian command equal the reported pose.
        self._tcp_correction = np.linalg.solve(nominal_frame, reported_frame)
        return joints

    def _check_force(self, joints: np.ndarray, force: float) -> str | None:
        """Return a fault if `force` in N exceeds the limit, and command the measured `joints`.

        Smooth braking would keep pushing for centimeters.
        """
        limit_n = self._settings.force_n
        if force > self._force_limit_n:
            self._send_point(joints)
            return f"The tool met {force:.0f} N, over its limit of {limit_n:g} N; clear this, and back it away."
        self._force_limit_n = max(limit_n, min(self._force_limit_n, RECOVERY_FORCE_MARGIN * force))
        return None

    def _read_grip(self) -> float | None:
        if not self._gripper:
            return None
        gripper_params = self._gripper_params
        self._measured_grip = (
            GRIP_CLOSED
            * (gripper_params.max_width - self._gripper.states().width)
            / (gripper_params.max_width - gripper_params.min_width)
        )
        return self._measured_grip

    def _send_commands(self, trajectory_generator: TrajectoryGenerator) -> None:
        if trajectory_generator.is_moving:
            self._send_point(trajectory_generator.step())
        target_grip = self._target_grip
        sent_grip = self._sent_grip
        if self._gripper and (
            abs(target_grip - sent_grip) > GRIP_DEADBAND
            or (target_grip != sent_grip and target_grip in (0, GRIP_CLOSED))
        ):
            gripper_params = self._gripper_params
            self._sent_grip = target_grip
            width = np.interp(target_grip, (0, GRIP_CLOSED), (gripper_params.max_width, gripper_params.min_width))
            force = np.clip(self._settings.grip_force_n, gripper_params.min_force, gripper_params.max_force)
            self._gripper.Move(float(width), max(gripper_params.min_vel, gripper_params.max_vel / 2), float(force))

    def _send_point(self, joints: np.ndarray) -> None:
        speeds = np.radians(self._rate_limits[0])
        accelerations = ACCELERATION_MARGIN * np.radians(self._rate_limits[1])
        if self._settings.control == "cartesian":
            self._robot.SendCartesianMotionForce(
                matrix_to_rdk_pose(self._kinematics.compute_tcp_frame(joints) @ self._tcp_correction),
                max_linear_vel=self.workcell.tool_speed / 1000,
                max_angular_vel=math.radians(self.workcell.angular_speed),
            )
        else:
            zero_derivatives = [[0.0] * 7] * (2 if self._version < (1, 8) else 1)  # 1.7 takes an acceleration as well
            self._robot.SendJointPosition(
                np.radians(joints).tolist(), *zero_derivatives, speeds.tolist(), accelerations.tolist()
            )
