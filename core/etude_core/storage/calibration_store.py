"""A rig's calibration results and taught poses, stored as one JSON file each under `calibration/`."""

from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct

from etude_core.schema.robot_spec import Vector
from etude_core.storage.atomic_io import read_json, write_json

FORMAT_VERSION = 1


class JointPose(Struct, frozen=True):
    """A taught pose: each joint's position by name, in state units."""

    joints: dict[str, float]


class JointGeometry(Struct, frozen=True):
    """Maps an arm's servo positions to its joint angles."""

    zero: tuple[int, ...]  # each joint's position in the square pose
    direction: tuple[int, ...]  # 1 or -1
    homing_offsets: tuple[int, ...]  # of the servo calibration in effect when it was measured


class Latency(Struct, frozen=True):
    """A rig's measured latencies, in seconds."""

    actuation: float = 0.1  # from a command until the joint reaches its target
    cameras: dict[str, float] = {}  # by camera, from exposure to the frame's timestamp


class CameraModel(Struct, frozen=True):
    """A camera's intrinsics and extrinsics, in OpenCV's conventions."""

    size: tuple[int, int]  # width and height in px
    matrix: tuple[Vector, ...]
    distortion: Vector
    error_px: float
    camera_in_rig: tuple[Vector, ...]  # a 4 x 4 homogeneous transform, in m


@dataclass(frozen=True)
class CalibrationStore:
    """Reads and writes named calibration records in `directory`."""

    directory: Path

    def read[T](self, name: str, value_type: type[T]) -> T | None:
        """Return the record `name`, or None if it does not exist."""
        path = self.directory / f"{name}.json"
        remedy = "delete it, and measure or teach it again"
        return read_json(path, value_type, FORMAT_VERSION, remedy) if path.exists() else None

    def write(self, name: str, value: Struct) -> None:
        """Replace the record `name` atomically."""
        write_json(self.directory / f"{name}.json", value, FORMAT_VERSION)

    def delete(self, name: str) -> None:
        """Delete the record `name` if it exists."""
        (self.directory / f"{name}.json").unlink(missing_ok=True)

    def read_pose(self, name: str, joint_names: tuple[str, ...]) -> Vector | None:
        """Return the pose `name` in the order of `joint_names`, or None if it is missing or lacks one of them."""
        stored = self.read(name, JointPose)
        return (
            tuple(stored.joints[joint] for joint in joint_names)
            if stored and set(joint_names) <= set(stored.joints)
            else None
        )
