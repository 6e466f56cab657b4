"""An arm's joint calibration, in LeRobot's file format, and the conversions that it defines."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import msgspec
import numpy as np

from etude_core.errors import EtudeError
from etude_core.storage.atomic_io import write_atomically
from etude_core.storage.calibration_store import JointGeometry
from etude_robot.drivers.dynamixel.registers import COUNTS_PER_REVOLUTION
from etude_robot.drivers.koch.kinematics import JOINT_RANGES_RAD

JOINT_NAMES = ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper")
SERVO_IDS = (1, 2, 3, 4, 5, 6)
FULL_TURN_JOINTS = ("shoulder_pan", "wrist_roll")  # calibrated as 0 to 4095, whatever their travel
NORMALIZED_LOW = np.array([-100.0] * 5 + [0.0])
NORMALIZED_HIGH = np.full(6, 100.0)
MIN_RANGE_COUNTS = 200  # about 18 degrees
RANGE_TOLERANCE_COUNTS = 150  # allowed beyond the calibrated range, since a sweep rarely reaches the end stops
RADIANS_PER_COUNT = 2 * math.pi / COUNTS_PER_REVOLUTION


class MotorCalibration(msgspec.Struct, frozen=True):
    """One joint's entry in a calibration file. The offset and the range are in encoder counts."""

    id: int
    drive_mode: int
    homing_offset: int
    range_min: int
    range_max: int

    def get_validation_error(self, expected_id: int) -> str | None:
        """Return a phrase that describes the first invalid field, or None."""
        if self.id != expected_id:
            return f"has ID {self.id}, not {expected_id}"
        if self.drive_mode not in (0, 1):
            return f"has drive_mode {self.drive_mode}, not 0 or 1"
        if abs(self.homing_offset) > 255 * COUNTS_PER_REVOLUTION:
            return f"has homing_offset {self.homing_offset}, more than a servo can hold"
        if self.range_min > self.range_max:
            return f"has range_min {self.range_min} above range_max {self.range_max}"
        if self.range_min < 0 or self.range_max >= COUNTS_PER_REVOLUTION:
            return f"has a range, {self.range_min} to {self.range_max}, that wraps past the encoder's 0 to 4095"
        if self.range_max - self.range_min < MIN_RANGE_COUNTS:
            return f"has a range of only {self.range_max - self.range_min} counts, so it was not swept"
        return None


@dataclass(frozen=True)
class Calibration:
    """The calibration of an arm's six servos.

    The servos apply the homing offset and the drive mode themselves, so no conversion here applies them again.
    """

    motors: tuple[MotorCalibration, ...]

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read and validate `path`. Raises `EtudeError` that names each invalid joint."""
        fix = "run `etude calibrate joints`"
        try:
            entries = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=dict[str, object])
        except FileNotFoundError:
            raise EtudeError(f"{path} does not exist; {fix}.") from None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise EtudeError(f"{path} is not a calibration file in UTF-8 JSON ({error}).") from error
        if "calib_mode" in entries or "motor_names" in entries:
            raise EtudeError(f"{path} is in LeRobot's pre-2025 format, which has no joint ranges; {fix}.")
        entries = {name.lower(): entry for name, entry in entries.items()}
        motors = []
        problems = []
        for joint, servo_id in zip(JOINT_NAMES, SERVO_IDS, strict=True):
            try:
                motors.append(msgspec.convert(entries[joint], MotorCalibration))
                problem = motors[-1].get_validation_error(servo_id)
            except KeyError:
                problem = "is missing"
            except msgspec.ValidationError as error:
                problem = f"is malformed ({error})"
            problems += [f"{joint} {problem}"] if problem else []
        if problems:
            raise EtudeError(f"{path}: {'; '.join(problems)}; {fix}.")
        return cls(tuple(motors))

    def save(self, path: Path) -> None:
        """Write the calibration to `path` atomically."""
        text = msgspec.json.encode(dict(zip(JOINT_NAMES, self.motors, strict=True)))
        write_atomically(path, msgspec.json.format(text, indent=4) + b"\n")

    @cached_property
    def min_positions(self) -> np.ndarray:
        """The lower end of each joint's range [6], in encoder counts."""
        return np.array([motor.range_min for motor in self.motors])

    @cached_property
    def max_positions(self) -> np.ndarray:
        """The upper end of each joint's range [6], in encoder counts."""
        return np.array([motor.range_max for motor in self.motors])

    @cached_property
    def counts_per_unit(self) -> np.ndarray:
        """The encoder counts in one normalized unit of each joint [6]."""
        return (self.max_positions - self.min_positions) / (NORMALIZED_HIGH - NORMALIZED_LOW)

    @property
    def homing_offsets(self) -> tuple[int, ...]:
        """Each servo's homing offset, in encoder counts."""
        return tuple(motor.homing_offset for motor in self.motors)

    def normalize_positions(self, positions: np.ndarray) -> np.ndarray:
        """Convert encoder counts [6] to LeRobot's normalized values.

        They are not clamped, since that would hide the joint's true position and make the next goal jump.
        """
        return NORMALIZED_LOW + (positions - self.min_positions) / self.counts_per_unit

    def denormalize_values(self, values: np.ndarray) -> np.ndarray:
        """Convert normalized values [6] to whole encoder counts."""
        return np.rint(self.min_positions + (values - NORMALIZED_LOW) * self.counts_per_unit).astype(int)

    def compute_revolution_offset(self, reported_positions: np.ndarray) -> np.ndarray:
        """Return the whole revolutions [6], in counts, that bring each position nearest to its range's center.

        A servo wraps its position into one revolution at power-up, so a joint can read one revolution off.
        """
        return COUNTS_PER_REVOLUTION * np.rint(
            ((self.min_positions + self.max_positions) / 2 - reported_positions) / COUNTS_PER_REVOLUTION
        ).astype(int)

    def find_out_of_range_joints(self, positions: np.ndarray) -> list[str]:
        """Return the joints whose `positions` [6], in counts, exceed their range by more than the tolerance."""
        out_of_range = (positions < self.min_positions - RANGE_TOLERANCE_COUNTS) | (
            positions > self.max_positions + RANGE_TOLERANCE_COUNTS
        )
        return [joint for joint, is_out_of_range in zip(JOINT_NAMES, out_of_range, strict=True) if is_out_of_range]

    def compute_nominal_geometry(self) -> JointGeometry:
        """Return the geometry of a standard build whose ranges were swept evenly to both end stops."""
        zero_positions = (self.min_positions + self.max_positions) / 2 - np.mean(
            JOINT_RANGES_RAD, axis=1
        ) / RADIANS_PER_COUNT
        zero_positions[-1] = self.min_positions[-1]
        return JointGeometry(tuple(np.rint(zero_positions).astype(int).tolist()), (1,) * 6, self.homing_offsets)

    def compute_angle_transform(self, geometry: JointGeometry) -> tuple[np.ndarray, np.ndarray]:
        """Return `scale` [6] and `offset` [6], such that `scale * value + offset` is the angle in radians."""
        radians_per_count = RADIANS_PER_COUNT * np.array(geometry.direction)
        offset_counts = self.min_positions - NORMALIZED_LOW * self.counts_per_unit - geometry.zero
        return radians_per_count * self.counts_per_unit, radians_per_count * offset_counts
