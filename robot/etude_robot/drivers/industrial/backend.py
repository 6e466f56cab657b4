"""The interface of a vendor's motion backend, and the messages between the robot and driver processes."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from msgspec import Struct

from etude_core.config.rig_config import RigConfig
from etude_core.schema.robot_spec import Vector, WorkcellSpec

MAX_PACKET_BYTES = 4096  # of a message in this module
POSITION_TOLERANCE_MM = 10.0  # between the nominal kinematics and the controller's, which is calibrated for each arm


@dataclass(frozen=True)
class BackendSample:
    """One cycle's measurements: `joints` in degrees, `grip` from 0 to 100, and the world-frame `wrench` in N and Nm."""

    time: float  # s, monotonic
    joints: np.ndarray
    grip: float | None  # None with no gripper
    fault: str | None  # why the arm must not move now
    wrench: Vector = ()


class MotionBackend(Protocol):
    """A vendor's motion interface. Its methods raise `EtudeError` or `OSError` when the arm is unreachable."""

    workcell: WorkcellSpec

    @property
    def is_moving(self) -> bool:
        """Whether a commanded motion is still in progress."""

    def connect(self) -> None:
        """Connect to the controller, without moving the arm or resetting a fault."""

    def enable_motion(self, clear_faults: bool) -> None:
        """Take control of the arm at its current pose.

        `clear_faults`, which requires the operator's confirmation, resets its faults first.
        """

    def run_cycle(self) -> BackendSample:
        """Block until the controller's next cycle, send its command, and return its measurements."""

    def set_target(self, joints: np.ndarray, grip: float) -> None:
        """Move toward `joints` [joints] in degrees, and `grip` from 0 (open) to 100."""

    def stop_motion(self) -> None:
        """Begin braking. `run_cycle` must be called until `is_moving` is False."""

    def close(self) -> None:
        """Release the arm and disconnect."""


def get_joint_rate_limits(rig_config: RigConfig, joint_count: int) -> np.ndarray:
    """Return each joint's speed, acceleration and jerk limits [3, joints], in degrees and seconds."""
    settings = rig_config.cell
    return np.outer(
        [settings.joint_speed_deg_s, settings.joint_acceleration_deg_s2, settings.joint_jerk_deg_s3],
        np.ones(joint_count),
    )


class DriverSetup(Struct, frozen=True):
    """The first message to the driver process."""

    rig_config: RigConfig
    workspace_root: str
    enable_motion: bool  # False only reads the arm


class JointCommand(Struct, frozen=True, array_like=True):
    """The command of one control tick. It is also the driver's heartbeat."""

    time: float  # s, monotonic
    joints: Vector = ()  # in degrees; empty commands the arm to brake
    grip: float = 0.0
    clear_fault: bool = False


class DriverReport(Struct, frozen=True, array_like=True):
    """A `BackendSample` with the driver's latched fault, sent in each controller cycle."""

    time: float
    joints: Vector
    grip: float | None
    wrench: Vector
    fault: str | None
