"""The interfaces between the control loop and the devices. No method may block on a device unless it says so."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from etude_core.schema.episode_records import SceneEnding, SceneSeed
from etude_core.schema.robot_spec import RobotSpec
from etude_robot.control.clocks import Clock

Setpoint = tuple[np.ndarray, np.ndarray]  # an action, and the joint angles in degrees that realize it in a workcell


@dataclass(frozen=True)
class ArmReading:
    """The latest measurement of an arm. `state` [state_dim] is in the order of `RobotSpec.state_names`."""

    state: np.ndarray
    time: float  # of the measurement, in seconds on the rig's clock
    fault: str | None = None
    clearable: bool = False  # whether the fault is latched until `Rig.clear_fault` is called


@dataclass(frozen=True)
class Frame:
    """A camera image with its timestamp."""

    image: np.ndarray  # uint8 RGB [height, width, 3]; never modified
    time: float  # of the capture, in seconds on the rig's clock


class Arm(Protocol):
    """A robot that reports its state and executes one action in each tick."""

    def read(self) -> ArmReading:
        """Return the latest state and any fault."""

    def send(self, action: np.ndarray) -> None:
        """Execute one tick's `action` [action_dim]. Without a further action, the arm holds the resulting pose.

        In a workcell, the joint angles in degrees that realize the action are appended to it.
        """

    def get_state_at(self, time: float) -> np.ndarray:
        """Return the state [state_dim] at a recent `time`, in seconds on the rig's clock."""

    def disable_torque(self, interrupted: bool) -> bool:
        """Disable torque if the arm is at its park pose, and return whether it was. This method may block.

        The tolerance is smaller if the motion to the park pose was `interrupted`.
        """


class Cameras(Protocol):
    """All cameras of a rig."""

    @property
    def fault(self) -> str | None:
        """The reason why a camera delivers no current frame, or None."""

    def capture_frames(self, required: bool) -> dict[str, Frame]:
        """Return each camera's latest frame, by name. A simulator may skip frames that are not `required`."""


class Teleoperator(Protocol):
    """A source of the operator's actions, such as a leader arm or a SpaceMouse."""

    def get_action(self) -> np.ndarray | None:
        """Return the operator's action, or None while the device is unavailable.

        In a workcell it is the velocity [7] of the TCP and the gripper, as fractions of their speed limits.
        """

    def mirror_action(self, action: np.ndarray | None) -> None:
        """Track the `action` sent to the arm, for a smooth takeover. None releases the device."""


class Scene(Protocol):
    """The operations that only a simulator can perform without an operator."""

    def reset_scene(self, scene_seed: SceneSeed) -> None:
        """Arrange the objects as `scene_seed` determines."""

    def check_success(self) -> bool | None:
        """Return whether the task is complete, or None if the operator must label the episode."""


@dataclass(frozen=True)
class Rig:
    """The connected devices of one robot."""

    name: str
    spec: RobotSpec
    clock: Clock
    arm: Arm
    cameras: Cameras
    teleoperator: Teleoperator | None = None
    scene: Scene | None = None
    jog_axis: Callable[[str, int], None] | None = None  # takes an axis and a direction
    clear_fault: Callable[[], None] | None = None  # resets a fault that the arm has latched
    get_scene_ending: Callable[[], SceneEnding | None] | None = None  # of a simulator that ends episodes itself
