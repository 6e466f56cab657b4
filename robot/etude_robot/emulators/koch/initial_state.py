"""The initial state of the emulator's 24 servos: mounted, calibrated and at rest."""

import numpy as np

from etude_robot.drivers.dynamixel import registers as reg
from etude_robot.drivers.koch.calibration import (
    FULL_TURN_JOINTS,
    JOINT_NAMES,
    RADIANS_PER_COUNT,
    SERVO_IDS,
    Calibration,
    MotorCalibration,
)
from etude_robot.drivers.koch.kinematics import JOINT_RANGES_RAD
from etude_robot.drivers.koch.servo_setup import SERVO_MODELS
from etude_robot.emulators.koch.dynamixel_servo import EmulatedServo

ARM_NAMES = ("left_follower", "right_follower", "left_leader", "right_leader")
REST_POSE_RAD = (0.0, 0.6, 1.07, -0.83, 0.0, 0.04)  # folded, and stable without torque


def _make_mounting_offsets(arm: str) -> list[int]:
    """Return each joint's encoder count at angle zero. They are random, so some joints span the encoder's zero."""
    return np.random.default_rng(ARM_NAMES.index(arm)).integers(reg.COUNTS_PER_REVOLUTION, size=6).tolist()


def _get_direction(arm: str, joint: str) -> int:
    return -1 if arm.endswith("leader") and joint == "elbow_flex" else 1  # as on the real leader


def make_calibration(arm: str) -> Calibration:
    """Return the exact calibration of `arm`, which its servos' registers hold at the start."""
    motors = []
    for servo, joint, mounting_offset, (low, high), rest in zip(
        SERVO_IDS, JOINT_NAMES, _make_mounting_offsets(arm), JOINT_RANGES_RAD, REST_POSE_RAD, strict=True
    ):
        direction = _get_direction(arm, joint)
        half_range = round((high - low) / 2 / RADIANS_PER_COUNT)
        # After power-up at rest the position is within its range; elsewhere it can be off by a revolution.
        rest_count = round(rest / RADIANS_PER_COUNT)
        middle_count = round((low + high) / 2 / RADIANS_PER_COUNT)
        offset = (
            2047 + rest_count - middle_count - (direction * mounting_offset + rest_count) % reg.COUNTS_PER_REVOLUTION
        )
        count_range = (
            (0, reg.COUNTS_PER_REVOLUTION - 1) if joint in FULL_TURN_JOINTS else (2047 - half_range, 2047 + half_range)
        )
        motors.append(MotorCalibration(servo, int(direction < 0), offset, *count_range))
    return Calibration(tuple(motors))


def make_servos(arm: str) -> list[EmulatedServo]:
    """Return the six calibrated servos of `arm`, at the rest pose."""
    servos = []
    servo_parameters = zip(
        JOINT_NAMES,
        SERVO_MODELS[arm.split("_")[1]],
        _make_mounting_offsets(arm),
        REST_POSE_RAD,
        make_calibration(arm).motors,
        strict=True,
    )
    for joint, model, mounting_offset, angle, motor in servo_parameters:
        servo = EmulatedServo(model, mounting_offset, angle, _get_direction(arm, joint))
        servo[reg.ID] = motor.id
        servo[reg.BAUD_RATE] = 3
        servo[reg.DRIVE_MODE] = motor.drive_mode
        servo[reg.HOMING_OFFSET] = motor.homing_offset
        servo[reg.MIN_POSITION_LIMIT] = motor.range_min
        servo[reg.MAX_POSITION_LIMIT] = motor.range_max
        servo.reboot(0)
        servos.append(servo)
    return servos
