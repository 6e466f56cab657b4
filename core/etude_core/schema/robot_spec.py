"""A robot's specification: cameras, state, action space and timing."""

from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

# Names are used as file names, so they contain no path separator and no leading dot.
NAME_PATTERN = r"\A[A-Za-z0-9][A-Za-z0-9_.-]{0,119}\Z"
Name = Annotated[str, Meta(pattern=NAME_PATTERN)]
PositiveInt = Annotated[int, Meta(ge=1)]
Vector = tuple[float, ...]

DEFAULT_DECISION_PERIOD_S = 0.2
ASPECT_RATIO_TOLERANCE = 0.02  # relative, of an image's width divided by its height


def compute_chunk_ticks(rate_hz: float, decision_period_s: float = 0.0) -> int:
    """Return the ticks between two decisions of the policy, at least 1. A period of 0 selects the default."""
    return max(1, round((decision_period_s or DEFAULT_DECISION_PERIOD_S) * rate_hz))


class PositionActionSpace(Struct, frozen=True, tag="targets"):
    """Actions are absolute position targets for the axes that the leading entries of the state measure.

    Actions and poses are [axes] in the state's units. Velocities are fractions of `max_step`, in [-1, 1].
    """

    names: tuple[str, ...]
    low: Vector
    high: Vector
    max_step: Vector  # the speed limit, in state units per tick
    # Axes that apply force by commanding a position beyond the measured one.
    gripper_axes: tuple[int, ...] = msgspec.field(default=(), name="grips")

    def get_initial_action(self, state: np.ndarray, previous_action: np.ndarray | None) -> np.ndarray:
        """Return the action [axes] that motion restarts from after a stop.

        It is the measured pose, since the arm may have sagged or been moved. Within an episode `previous_action` is
        given, and its gripper targets are kept so that a grasp does not loosen.
        """
        pose = state[: len(self.names)].copy()
        if previous_action is not None:
            pose[list(self.gripper_axes)] = previous_action[list(self.gripper_axes)]
        return pose

    def get_hold_action(self, previous_action: np.ndarray) -> np.ndarray:
        """Return the action [axes] that keeps the arm stationary."""
        return previous_action

    def limit_action(
        self, action: np.ndarray, previous_action: np.ndarray, speed_scale: np.ndarray | float = 1.0
    ) -> np.ndarray:
        """Clip `action` [axes] to the position limits, then to `speed_scale * max_step` from `previous_action`."""
        step = np.multiply(speed_scale, self.max_step)
        # Speed is limited last, so that an arm outside its range returns to it without a jump.
        return np.clip(np.clip(action, self.low, self.high), previous_action - step, previous_action + step)

    def predict_pose(self, state: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Return the pose [axes] after executing `actions` [ticks, axes] from `state` [state_dim]."""
        return actions[-1] if len(actions) else state[: len(self.names)]

    def make_action_chunk(self, velocity: np.ndarray, pose: np.ndarray, tick_count: int) -> np.ndarray:
        """Return the actions [tick_count, axes] that move from `pose` at a constant `velocity` [axes]."""
        return self._clip_to_limits(pose + np.outer(np.arange(1, tick_count + 1), velocity * self.max_step), pose)

    def velocities_to_actions(self, velocities: np.ndarray, pose: np.ndarray) -> np.ndarray:
        """Integrate `velocities` [ticks, axes] from `pose` into actions [ticks, axes]."""
        return self._clip_to_limits(pose + np.cumsum(velocities * self.max_step, 0), pose)

    def _clip_to_limits(self, path: np.ndarray, pose: np.ndarray) -> np.ndarray:
        return np.clip(path, np.minimum(self.low, pose), np.maximum(self.high, pose))

    def compute_mean_velocity(self, actions: np.ndarray, pose: np.ndarray) -> np.ndarray:
        """Return the mean velocity [axes] of `actions` [ticks, axes] from `pose`. Inverts `make_action_chunk`."""
        return np.clip((actions[-1] - pose) / len(actions) / self.max_step, -1, 1)


class DeltaActionSpace(Struct, frozen=True, tag="deltas"):
    """Actions are displacements in [-1, 1] along the axes that the leading entries of the state measure.

    An action equals its velocity. The methods take the same shapes as those of `PositionActionSpace`.
    """

    names: tuple[str, ...]
    # Displacement per tick at an action of 1, in state units; 0 for an effort axis, such as a gripper.
    action_scale: Vector = msgspec.field(name="reach")

    def get_initial_action(self, state: np.ndarray, previous_action: np.ndarray | None) -> np.ndarray:
        """Return the action [axes] that motion restarts from: `previous_action`, or zeros."""
        return np.zeros(len(self.names)) if previous_action is None else previous_action

    def get_hold_action(self, previous_action: np.ndarray) -> np.ndarray:
        """Return the action [axes] that keeps the arm stationary."""
        # Effort axes keep their value: zero would release a grasped object.
        return np.where(np.equal(self.action_scale, 0), previous_action, 0.0)

    def limit_action(
        self, action: np.ndarray, previous_action: np.ndarray, speed_scale: np.ndarray | float = 1.0
    ) -> np.ndarray:
        """Clip `action` [axes] to [-1, 1]."""
        return np.clip(action, -1, 1)

    def predict_pose(self, state: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Return the pose [axes] after executing `actions` [ticks, axes] from `state` [state_dim]."""
        return state[: len(self.names)] + actions.sum(0) * self.action_scale

    def make_action_chunk(self, velocity: np.ndarray, pose: np.ndarray, tick_count: int) -> np.ndarray:
        """Repeat `velocity` [axes] as actions [tick_count, axes]."""
        return np.tile(velocity, (tick_count, 1))

    def velocities_to_actions(self, velocities: np.ndarray, pose: np.ndarray) -> np.ndarray:
        """Return `velocities` [ticks, axes], which are already actions."""
        return velocities

    def compute_mean_velocity(self, actions: np.ndarray, pose: np.ndarray) -> np.ndarray:
        """Return the mean [axes] of `actions` [ticks, axes]."""
        return actions.mean(0)


class CameraSpec(Struct, frozen=True):
    """A camera's name and its resolution in pixels."""

    name: Name
    width: PositiveInt
    height: PositiveInt

    def matches_aspect_ratio(self, width: int, height: int) -> bool:
        """Return whether an image of `width` by `height` px has this camera's aspect ratio, within the tolerance."""
        return abs(width / height * self.height / self.width - 1) <= ASPECT_RATIO_TOLERANCE


class ArmMount(Struct, frozen=True):
    """An arm's base pose and the conversion from its joint values to angles."""

    base: tuple[float, float, float]  # x and y in m, and yaw in rad, in the rig frame
    scale: Vector  # joint angle in rad = scale * value + offset
    offset: Vector


class KochClearance(Struct, frozen=True, tag="koch"):
    """The geometry that keeps Koch arms clear of the table and of each other."""

    mounts: tuple[ArmMount, ...]
    table_clearance_m: float = msgspec.field(name="table")
    arm_gap_m: float = msgspec.field(name="gap")  # between the arms


class WorkcellSpec(Struct, frozen=True):
    """An industrial arm and its limits, in mm, degrees, newtons and seconds, in the arm's world frame.

    Its action space is a `PositionActionSpace` over the tool pose or the joints, followed by the gripper.
    """

    model: Literal["fanuc", "flexiv"]
    tcp_offset: Vector = msgspec.field(name="tool")  # the tool center point (TCP), in the flange frame
    low: Vector  # `low` and `high` are the corners of the box that bounds the TCP
    high: Vector
    joint_low: Vector
    joint_high: Vector
    joint_speed: float
    tool_speed: float
    angular_speed: float = msgspec.field(name="turn_speed")  # of the tool
    force: float | None  # the force limit; None for an arm without force sensing


class RobotSpec(Struct, frozen=True):
    """Everything that the services need to know about a robot. It is stored with each episode and policy."""

    kind: Name
    rate_hz: float
    cameras: tuple[CameraSpec, ...]
    state_names: tuple[str, ...] = msgspec.field(name="state")
    action_space: PositionActionSpace | DeltaActionSpace = msgspec.field(name="actions")
    chunk_ticks: PositiveInt  # ticks between two decisions of the policy
    lead_ticks: Annotated[int, Meta(ge=0)]  # the latency budget: ticks from an observation to its first action
    clearance: KochClearance | None = None
    workcell: WorkcellSpec | None = msgspec.field(default=None, name="cell")
    # Whether a reset or an episode may start without an operator command.
    allows_auto_start: bool = msgspec.field(default=True, name="unattended")

    @property
    def max_chunk_displacement(self) -> np.ndarray:
        """The displacement [axes] during one chunk at maximum speed, in state units."""
        space = self.action_space
        return self.chunk_ticks * np.array(
            space.max_step if isinstance(space, PositionActionSpace) else space.action_scale
        )

    @property
    def embodiment_key(self) -> object:
        """Robots with equal keys can share episodes and policies, whatever their limits and latency."""
        return self.kind, self.rate_hz, self.cameras, self.state_names, self.action_space.names, self.chunk_ticks

    @property
    def gripper_axes(self) -> tuple[int, ...]:
        """The indices of the action axes that open and close a gripper."""
        space = self.action_space
        if isinstance(space, PositionActionSpace):
            return space.gripper_axes
        is_effort = np.equal(space.action_scale, 0)
        return () if is_effort.all() else tuple(np.flatnonzero(is_effort).tolist())

    def describe_differences(self, other: RobotSpec) -> str:
        """Name each field of `embodiment_key`, except `chunk_ticks`, in which `other` differs, with both values."""
        pairs = {
            "kind": (self.kind, other.kind),
            "rate_hz": (self.rate_hz, other.rate_hz),
            "cameras": tuple([f"{c.name} {c.width}x{c.height}" for c in spec.cameras] for spec in (self, other)),
            "state": (self.state_names, other.state_names),
            "actions": (self.action_space.names, other.action_space.names),
        }
        return "; ".join(
            f"{name}={own}, expected {expected}" for name, (own, expected) in pairs.items() if own != expected
        )
