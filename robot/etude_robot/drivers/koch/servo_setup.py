"""Validates, configures and enables the six servos of one arm."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from etude_core.config.rig_config import RigConfig
from etude_core.config.rigs.koch import LimitSettings
from etude_core.errors import EtudeError
from etude_core.storage.workspace import Workspace
from etude_robot.drivers.dynamixel import registers as reg
from etude_robot.drivers.dynamixel.bus import SETUP_MAX_ATTEMPTS, DynamixelBus
from etude_robot.drivers.koch.calibration import JOINT_NAMES, SERVO_IDS, Calibration

ArmRole = Literal["follower", "leader"]

SERVO_MODELS = {"follower": [reg.XL430_W250] * 2 + [reg.XL330_M288] * 4, "leader": [reg.XL330_M077] * 6}
# A leader's current is limited, so that the operator can always overpower it.
OPERATING_MODES = {
    "follower": [reg.EXTENDED_POSITION_MODE] * 5 + [reg.CURRENT_BASED_POSITION_MODE],
    "leader": [reg.CURRENT_BASED_POSITION_MODE] * 6,
}
GOAL_CURRENTS_MA = {"follower": {6: 500}, "leader": dict.fromkeys(SERVO_IDS[:5], 300) | {6: 100}}
FAST_READ_MIN_FIRMWARE = 47
WATCHDOG_REGISTER_VALUE = 25  # 0.5 s, in units of 20 ms
SPEED_LIMIT_MARGIN = 1.25  # the ratio of the servos' speed limit to the safety filter's
REBOOT_TIME_S = 0.5
TEMPERATURE_HYSTERESIS_C = 5  # below the limit, before an overheated servo is used again


@dataclass(frozen=True)
class ArmDevice:
    """A leader or follower, as the rig file describes it."""

    name: str
    role: ArmRole
    port: Path
    calibration_path: Path

    def open_bus(self) -> DynamixelBus:
        """Open the arm's serial port. Raises `EtudeError` with the likely fix."""
        try:
            return DynamixelBus(self.port)
        except OSError as error:
            fix = (
                "plug it in, or run `etude calibrate ports`"
                if not self.port.exists()
                else "close other programs that use it, and join the dialout group"
            )
            raise EtudeError(f"{self.name}: cannot open the port {self.port}; {fix}.") from error


def list_devices(workspace: Workspace, rig_config: RigConfig) -> list[ArmDevice]:
    """Return the followers, and then any leaders in the same order."""
    entries: list[tuple[str, ArmRole, str, str]] = [
        (f"{side}_follower", "follower", arm.follower, arm.follower_calibration)
        for side, arm in rig_config.arms.items()
    ]
    entries += [
        (f"{side}_leader", "leader", arm.leader, arm.leader_calibration)
        for side, arm in rig_config.arms.items()
        if arm.leader
    ]
    return [
        ArmDevice(
            name, role, workspace.resolve_path(port), workspace.resolve_path(calibration or f"calibration/{name}.json")
        )
        for name, role, port, calibration in entries
    ]


def map_to_servo_ids(values: np.ndarray | list[int]) -> dict[int, int]:
    """Return `values` [6] as integers, by servo ID."""
    return dict(zip(SERVO_IDS, map(int, values), strict=True))


def identify_servos(bus: DynamixelBus, device: ArmDevice) -> None:
    """Require six servos of the models of `device.role`, and enable Fast Sync Read if their firmware has it."""
    if unresponsive_joints := [
        joint
        for joint, servo_id in zip(JOINT_NAMES, SERVO_IDS, strict=True)
        if not bus.ping(servo_id, SETUP_MAX_ATTEMPTS // 2)
    ]:
        raise EtudeError(
            f"{device.name}: no answer from {', '.join(unresponsive_joints)}; check the power and cables, "
            "and give new servos their IDs with `etude calibrate motors`."
        )
    models, firmware = bus.read(SERVO_IDS, reg.MODEL_NUMBER, reg.FIRMWARE_VERSION)
    if models != SERVO_MODELS[device.role]:
        raise EtudeError(f"{device.name}: the servos on {device.port} are not a Koch {device.role}'s; swapped ports?")
    bus.supports_fast_sync_read = min(firmware) >= FAST_READ_MIN_FIRMWARE


def _get_register_values(calibration: Calibration) -> dict[reg.Register, list[int]]:
    return {
        reg.DRIVE_MODE: [motor.drive_mode for motor in calibration.motors],
        reg.HOMING_OFFSET: list(calibration.homing_offsets),
        reg.MAX_POSITION_LIMIT: calibration.max_positions.tolist(),
        reg.MIN_POSITION_LIMIT: calibration.min_positions.tolist(),
    }


def store_calibration(bus: DynamixelBus, calibration: Calibration) -> None:
    """Write `calibration` to the servos' EEPROM. Torque must be disabled."""
    for register, values in _get_register_values(calibration).items():
        bus.write(register, map_to_servo_ids(values))


def check_calibration(bus: DynamixelBus, device: ArmDevice, calibration: Calibration) -> None:
    """Raise `EtudeError` unless the servos' EEPROM matches `calibration`."""
    expected_values = _get_register_values(calibration)
    differs = (np.array(bus.read(SERVO_IDS, *expected_values)) != list(expected_values.values())).any(0)
    if differs.any():
        raise EtudeError(
            f"{device.name}: {', '.join(np.array(JOINT_NAMES)[differs])} hold another calibration than "
            f"{device.calibration_path}; if the port and the file are right, run `etude calibrate restore`."
        )


def read_positions_and_offsets(
    bus: DynamixelBus, device: ArmDevice, calibration: Calibration
) -> tuple[np.ndarray, np.ndarray]:
    """Return the reported positions [6] and the revolution offsets [6] to add to them, in encoder counts.

    Raises `EtudeError` if a joint is outside its calibrated range.
    """
    reported_positions = np.array(bus.read(SERVO_IDS, reg.PRESENT_POSITION)[0])
    revolution_offsets = calibration.compute_revolution_offset(reported_positions)
    if out_of_range_joints := calibration.find_out_of_range_joints(reported_positions + revolution_offsets):
        raise EtudeError(
            f"{device.name}: {', '.join(out_of_range_joints)} is outside its calibrated range; "
            "run `etude calibrate joints`."
        )
    return reported_positions, revolution_offsets


def describe_servo_faults(errors: list[int], torque_enabled: list[int], expect_torque: bool) -> list[str]:
    """Describe each servo that has a hardware error or, with `expect_torque`, has no torque."""
    faults = []
    for joint, error, has_torque in zip(JOINT_NAMES, errors, torque_enabled, strict=True):
        causes = " and ".join(cause for bit, cause in reg.HARDWARE_ERROR_DESCRIPTIONS.items() if error & bit)
        if error or (expect_torque and not has_torque):
            faults.append(f"{joint} reports {causes or 'no torque'}{'' if has_torque else ' and lost torque'}")
    return faults


def describe_overheated_servos(temperatures: list[int], limit_c: int) -> list[str]:
    """Describe each servo whose temperature in °C exceeds `limit_c`."""
    return [
        f"{joint} is at {temperature_c} °C and must cool"
        for joint, temperature_c in zip(JOINT_NAMES, temperatures, strict=True)
        if temperature_c > limit_c
    ]


def set_operating_modes(bus: DynamixelBus, device: ArmDevice) -> None:
    """Set each servo's operating mode and a return delay of 0.

    Only values that differ are written, since an EEPROM write requires torque off and wears the memory.
    """
    delays, modes, torque_enabled = bus.read(SERVO_IDS, reg.RETURN_DELAY_TIME, reg.OPERATING_MODE, reg.TORQUE_ENABLE)
    expected_modes = map_to_servo_ids(OPERATING_MODES[device.role])
    misconfigured_ids = [
        servo_id
        for servo_id, delay, mode in zip(SERVO_IDS, delays, modes, strict=True)
        if delay or mode != expected_modes[servo_id]
    ]
    if device.role == "follower" and any(map_to_servo_ids(torque_enabled)[servo_id] for servo_id in misconfigured_ids):
        raise EtudeError(f"{device.name} is powered in another mode; support the arm and switch it off and on.")
    bus.write(reg.TORQUE_ENABLE, dict.fromkeys(misconfigured_ids, 0))
    bus.write(reg.RETURN_DELAY_TIME, dict.fromkeys(misconfigured_ids, 0))
    bus.write(reg.OPERATING_MODE, {servo_id: expected_modes[servo_id] for servo_id in misconfigured_ids})


def reboot_faulted_servos(bus: DynamixelBus, device: ArmDevice, limits: LimitSettings) -> None:
    """Reboot the servos that shut down, which already have no torque.

    The others keep holding. Raises `EtudeError` if a servo is overheated or its error persists.
    """
    if overheated := describe_overheated_servos(
        bus.read(SERVO_IDS, reg.PRESENT_TEMPERATURE)[0], limits.temperature_c - TEMPERATURE_HYSTERESIS_C
    ):
        raise EtudeError(f"{device.name}: {'; '.join(overheated)}.")
    torque_enabled, errors = bus.read(SERVO_IDS, reg.TORQUE_ENABLE, reg.HARDWARE_ERROR_STATUS)
    if shut_down_ids := [
        servo_id
        for servo_id, has_torque, error in zip(SERVO_IDS, torque_enabled, errors, strict=True)
        if error and not has_torque
    ]:
        for servo_id in shut_down_ids:
            bus.reboot_servo(servo_id)
        time.sleep(REBOOT_TIME_S)
        torque_enabled, errors = bus.read(SERVO_IDS, reg.TORQUE_ENABLE, reg.HARDWARE_ERROR_STATUS)
    if faults := describe_servo_faults(errors, torque_enabled, expect_torque=False):
        raise EtudeError(f"{device.name}: {'; '.join(faults)}; check its supply, then switch it off and on.")


def get_max_speeds(limits: LimitSettings) -> np.ndarray:
    """Return each joint's speed limit [6], in degrees per second."""
    return np.array([limits.speed_deg_s] * 5 + [limits.gripper_speed_deg_s])


def configure_servos(bus: DynamixelBus, device: ArmDevice, limits: LimitSettings) -> None:
    """Reset the bus watchdog, and set the profile velocities, the goal currents and a follower's elbow gains."""
    bus.write(reg.BUS_WATCHDOG, dict.fromkeys(SERVO_IDS, 0))  # a tripped watchdog rejects goals
    bus.write(
        reg.PROFILE_VELOCITY,
        map_to_servo_ids(np.ceil(SPEED_LIMIT_MARGIN * get_max_speeds(limits) / reg.VELOCITY_UNIT_DEG_S)),
    )
    bus.write(reg.GOAL_CURRENT, GOAL_CURRENTS_MA[device.role])
    if device.role == "follower":
        # The elbow has the highest load for its size, and sags with the factory gains.
        for register, gain in ((reg.P_GAIN, 1500), (reg.I_GAIN, 0), (reg.D_GAIN, 600)):
            bus.write(register, {3: gain})


def set_torque(bus: DynamixelBus, torque_enabled: list[int]) -> np.ndarray:
    """Enable or disable each servo's torque, and return the reported positions [6] in counts.

    Each goal is first set to the present position, since the servo would otherwise move to a stale goal.
    """
    reported_positions = np.array(bus.read(SERVO_IDS, reg.PRESENT_POSITION)[0])
    bus.write(reg.GOAL_POSITION, map_to_servo_ids(reported_positions))
    bus.write(reg.TORQUE_ENABLE, map_to_servo_ids(torque_enabled))
    return reported_positions
