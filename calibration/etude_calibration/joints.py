"""Guided calibration of one arm's joints. No calibration is written to a servo until every step has succeeded."""

import contextlib

import numpy as np

from etude_calibration.prompter import Prompter, TableRows
from etude_core.storage.calibration_store import JointGeometry
from etude_robot.drivers.dynamixel import registers as reg
from etude_robot.drivers.dynamixel.bus import DynamixelBus
from etude_robot.drivers.koch import servo_setup
from etude_robot.drivers.koch.calibration import (
    FULL_TURN_JOINTS,
    JOINT_NAMES,
    MIN_RANGE_COUNTS,
    SERVO_IDS,
    Calibration,
    MotorCalibration,
)
from etude_robot.drivers.koch.servo_setup import ArmDevice, map_to_servo_ids

CENTER_POSITION = 2047
MIN_MOVE_COUNTS = 150  # about 13 degrees
SQUARE_POSE_PROMPT = (
    "Hold it in the square pose: facing forward, upper arm upright, forearm and gripper level, "
    "gripper closed with its moving finger on the arm's right."
)
DIRECTION_PROMPT = (
    "From there, move every joint by 20 degrees or more: turn the base right, lean the upper arm back, lower the "
    "forearm, raise the gripper, roll it clockwise as seen from the base, and open it."
)
RANGE_SWEEP_PROMPT = (
    "Move the shoulder, elbow, wrist and gripper slowly to both of their stops, then lay the arm down and let go."
)


def _wrap_counts(counts: np.ndarray) -> np.ndarray:
    """Wrap encoder `counts` into [-2048, 2048)."""
    half_revolution = reg.COUNTS_PER_REVOLUTION // 2
    return (counts + half_revolution) % reg.COUNTS_PER_REVOLUTION - half_revolution


class _PositionTracker:
    """Unwraps the servos' positions, in encoder counts, and tracks their extremes."""

    def __init__(self, bus: DynamixelBus, initial_positions: np.ndarray) -> None:
        self._bus = bus
        self.positions = initial_positions
        self.min_positions = initial_positions
        self.max_positions = initial_positions

    def read_positions(self) -> np.ndarray:
        """Read the servos and return their unwrapped positions [6]."""
        change = self._bus.read(SERVO_IDS, reg.PRESENT_POSITION)[0] - self.positions
        self.positions = self.positions + _wrap_counts(change)
        self.min_positions = np.minimum(self.min_positions, self.positions)
        self.max_positions = np.maximum(self.max_positions, self.positions)
        return self.positions

    def poll_table(self) -> TableRows:
        """Read the servos and return the table that the operator sees."""
        self.read_positions()
        degrees = np.rint((self.max_positions - self.min_positions) * 360 / reg.COUNTS_PER_REVOLUTION).astype(int)
        columns = (
            JOINT_NAMES,
            self.min_positions.tolist(),
            self.positions.tolist(),
            self.max_positions.tolist(),
            degrees.tolist(),
        )
        return [("joint", "lowest", "now", "highest", "degrees swept"), *zip(*columns, strict=True)]


def _disable_torque(bus: DynamixelBus, device: ArmDevice, prompter: Prompter) -> None:
    servo_setup.identify_servos(bus, device)
    if any(bus.read(SERVO_IDS, reg.TORQUE_ENABLE)[0]):
        prompter.prompt_operator(f"{device.name}: support the arm, because its torque is about to go off.")
        bus.write(reg.TORQUE_ENABLE, dict.fromkeys(SERVO_IDS, 0))


def _measure_zero_and_direction(
    tracker: _PositionTracker, device: ArmDevice, prompter: Prompter
) -> tuple[np.ndarray, np.ndarray]:
    """Return each joint's position in the square pose, in counts, and the sign of its positive direction."""
    prompter.prompt_operator(f"{device.name}: {SQUARE_POSE_PROMPT}", tracker.poll_table)
    zero_positions = tracker.read_positions()
    request = DIRECTION_PROMPT
    while True:
        prompter.prompt_operator(f"{device.name}: {request}", tracker.poll_table)
        displacement = tracker.read_positions() - zero_positions
        if not (unmoved_joints := np.array(JOINT_NAMES)[np.abs(displacement) < MIN_MOVE_COUNTS]).size:
            return zero_positions, np.sign(displacement)
        request = f"{', '.join(unmoved_joints)} has not moved enough. {DIRECTION_PROMPT}"


def measure_geometry(device: ArmDevice, prompter: Prompter) -> JointGeometry:
    """Measure the joints' zero positions and directions. The arm's calibration, such as LeRobot's, is kept."""
    calibration = Calibration.load(device.calibration_path)
    with contextlib.closing(device.open_bus()) as bus:
        _disable_torque(bus, device, prompter)
        servo_setup.check_calibration(bus, device, calibration)
        reported_positions, revolution_offsets = servo_setup.read_positions_and_offsets(bus, device, calibration)
        zero_positions, direction = _measure_zero_and_direction(
            _PositionTracker(bus, reported_positions + revolution_offsets), device, prompter
        )
    return JointGeometry(tuple(zero_positions.tolist()), tuple(direction.tolist()), calibration.homing_offsets)


def calibrate_joints(device: ArmDevice, prompter: Prompter) -> tuple[Calibration, JointGeometry]:
    """Measure the joints' ranges and geometry, write the calibration to the servos, and return both.

    Each range is centered after the sweep, so that none spans the encoder's wrap. A reversed joint gets drive mode 1.
    """
    is_full_turn = np.isin(JOINT_NAMES, FULL_TURN_JOINTS)
    with contextlib.closing(device.open_bus()) as bus:
        _disable_torque(bus, device, prompter)
        tracker = _PositionTracker(bus, np.array(bus.read(SERVO_IDS, reg.PRESENT_POSITION)[0]))
        zero_positions, direction = _measure_zero_and_direction(tracker, device, prompter)
        request = RANGE_SWEEP_PROMPT
        while True:
            prompter.prompt_operator(f"{device.name}: {request}", tracker.poll_table)
            tracker.read_positions()
            swept_counts = np.where(
                is_full_turn, reg.COUNTS_PER_REVOLUTION - 1, tracker.max_positions - tracker.min_positions
            )
            if not (incomplete_joints := np.array(JOINT_NAMES)[swept_counts < 2 * MIN_RANGE_COUNTS]).size:
                break
            request = f"{', '.join(incomplete_joints)} has not reached both stops. {RANGE_SWEEP_PROMPT}"

        center_positions = np.where(is_full_turn, zero_positions, (tracker.min_positions + tracker.max_positions) // 2)
        drive_modes = (np.array(bus.read(SERVO_IDS, reg.DRIVE_MODE)[0]) & 1) ^ (direction < 0)
        servo_setup.set_operating_modes(bus, device)
        bus.write(reg.HOMING_OFFSET, dict.fromkeys(SERVO_IDS, 0))
        expected_positions = CENTER_POSITION + direction * (tracker.positions - center_positions)
        bus.write(reg.DRIVE_MODE, map_to_servo_ids(drive_modes))
        # Read back, so that nothing depends on how the servo counts in reverse.
        homing_offsets = _wrap_counts(expected_positions - bus.read(SERVO_IDS, reg.PRESENT_POSITION)[0])
        position_limits = np.clip(
            np.sort(
                CENTER_POSITION + direction * ([tracker.min_positions, tracker.max_positions] - center_positions), 0
            ),
            0,
            reg.COUNTS_PER_REVOLUTION - 1,
        )
        position_limits[:, is_full_turn] = [[0], [reg.COUNTS_PER_REVOLUTION - 1]]
        calibration = Calibration(
            tuple(
                MotorCalibration(*row)
                for row in np.column_stack([SERVO_IDS, drive_modes, homing_offsets, *position_limits]).tolist()
            )
        )
        servo_setup.store_calibration(bus, calibration)
    square_pose_positions = CENTER_POSITION + direction * (zero_positions - center_positions)
    return calibration, JointGeometry(
        tuple(square_pose_positions.tolist()), (1,) * len(JOINT_NAMES), calibration.homing_offsets
    )


def restore_calibration(device: ArmDevice, prompter: Prompter) -> None:
    """Write the arm's calibration file into its servos."""
    calibration = Calibration.load(device.calibration_path)
    with contextlib.closing(device.open_bus()) as bus:
        _disable_torque(bus, device, prompter)
        servo_setup.set_operating_modes(bus, device)
        servo_setup.store_calibration(bus, calibration)
