"""Which axes a policy may move, how far and how fast: little beyond what the demonstrations did."""

import fnmatch
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from etude_core.config.training_config import PolicyConfig
from etude_core.errors import EtudeError
from etude_core.schema.robot_spec import PositionActionSpace, RobotSpec
from etude_core.storage.episode_store import Episode

SPEED_MARGIN_FACTOR = 1.3
SPEED_QUANTILE = 0.995
MIN_SPEED_FRACTION = 0.05  # of the speed limit, for an axis that no demonstration moved
RANGE_MARGIN_FRACTION = 0.05  # of an axis's range, on each side
NEW_TASK_RANGE_MARGIN_FRACTION = 0.15  # for a task with no demonstration, whose objects can be anywhere
MAX_IDLE_MOTION_FRACTION = 0.01  # of an axis's range


def compute_action_bounds(
    demonstrations: Sequence[Episode], margin_fraction: float = RANGE_MARGIN_FRACTION, decision_period_s: float = 0.0
) -> RobotSpec:
    """Return the last demonstration's robot, with a position space narrowed to what the demonstrations used.

    A `decision_period_s` other than 0 replaces the robot's.
    """
    if not demonstrations:
        raise EtudeError("The policy needs at least one demonstration.")
    robot = demonstrations[-1].header.spec
    if decision_period_s:
        robot = replace(robot, chunk_ticks=max(1, round(decision_period_s * robot.rate_hz)))
    space = robot.action_space
    ticks = robot.chunk_ticks
    paths = [one.sent_actions for one in demonstrations if not one.header.spec.describe_differences(robot)]
    paths = [path for path in paths if len(path) > ticks]
    if not isinstance(space, PositionActionSpace) or not paths:
        return robot
    speeds = abs(np.concatenate([path[ticks:] - path[:-ticks] for path in paths])) / ticks
    max_step = SPEED_MARGIN_FACTOR * np.quantile(speeds, SPEED_QUANTILE, 0)
    poses = np.concatenate(paths)
    margin = margin_fraction * np.subtract(space.high, space.low)
    narrowed_space = replace(
        space,
        low=tuple(np.maximum(poses.min(0) - margin, space.low).tolist()),
        high=tuple(np.minimum(poses.max(0) + margin, space.high).tolist()),
        max_step=tuple(max_step.clip(MIN_SPEED_FRACTION * np.array(space.max_step), space.max_step).tolist()),
    )
    return replace(robot, action_space=narrowed_space)


def find_frozen_axes(robot: RobotSpec, demonstrations: Sequence[Episode], config: PolicyConfig) -> tuple[int, ...]:
    """Return the indices of the axes that `config` names, and of those that none of `demonstrations` moves."""
    names = [name.lower() for name in robot.action_space.names]
    frozen_axes = set[int]()
    for pattern in config.frozen_axes:
        if not (matches := fnmatch.filter(names, pattern.lower())):
            raise EtudeError(f"policy.frozen_axes has {pattern!r}, which matches none of {', '.join(names)}.")
        frozen_axes.update(map(names.index, matches))
    if config.freeze_idle_axes and demonstrations:
        is_idle = np.all([_measure_motion(one) < MAX_IDLE_MOTION_FRACTION for one in demonstrations], 0)
        frozen_axes.update(np.flatnonzero(is_idle).tolist())
    if len(frozen_axes) == len(names):
        raise EtudeError("No axis is left to move: each is in policy.frozen_axes, or still in every demonstration.")
    return tuple(sorted(frozen_axes))


def _measure_motion(episode: Episode) -> np.ndarray:
    """Return the extent [action_dim] of the episode's actions, as a fraction of each axis's range."""
    space = episode.header.spec.action_space
    if isinstance(space, PositionActionSpace):
        return np.ptp(episode.sent_actions, 0) / np.maximum(np.subtract(space.high, space.low), 1e-9)
    return abs(episode.sent_actions).max(0) / 2
