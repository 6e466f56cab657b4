"""Maps a dataset's joints, units, cameras and rate to a robot's.

The message of each `EtudeError` is a clause about the dataset, which the importer puts in a sentence.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from etude.datasets.dataset_profile import DatasetProfile, parse_camera_name
from etude.datasets.lerobot_reader import ACTION_COLUMN, STATE_COLUMN, EpisodeRows
from etude_core.config.rigs.plugin import PluginSettings
from etude_core.errors import EtudeError
from etude_core.schema.robot_spec import KochClearance, PositionActionSpace, RobotSpec

RANGE_TOLERANCE_FRACTION = 0.1  # of a joint's range
INFERRED_RANGE_TOLERANCE_FACTOR = 2.0  # of the widest range, if the ranges are only those of an earlier dataset


@dataclass(frozen=True)
class SchemaMapping:
    """How a dataset's rows and frames become those of the robot `spec`."""

    spec: RobotSpec
    camera_keys: dict[str, str]  # the dataset's key, by the robot's camera name
    state_columns: list[int]  # the dataset's column for each of the robot's values
    action_columns: list[int]
    unit_scale: np.ndarray | float = 1.0  # the factor into the robot's units
    frames_per_tick: float = 1.0  # the dataset's rate divided by the robot's

    def compute_frame_indices(self, frame_count: int) -> np.ndarray:
        """Return each tick's fractional index among an episode's `frame_count` frames, [ticks]."""
        return np.arange(int((frame_count - 1) / self.frames_per_tick + 1e-6) + 1) * self.frames_per_tick

    def convert_rows(self, rows: EpisodeRows) -> EpisodeRows:
        """Return `rows` in the robot's column order and units, interpolated linearly to its rate."""
        indices = self.compute_frame_indices(len(rows.states))
        lower = indices.astype(int)
        upper = np.minimum(lower + 1, len(rows.states) - 1)
        fraction = (indices - lower)[:, None]

        def resample_values(values: np.ndarray) -> np.ndarray:
            return self.unit_scale * (values[lower] + fraction * (values[upper] - values[lower]))

        return replace(
            rows,
            states=resample_values(rows.states[:, self.state_columns]),
            actions=resample_values(rows.actions[:, self.action_columns]),
            is_intervention=None if rows.is_intervention is None else rows.is_intervention[lower],
        )


def _normalize_name(name: str) -> str:
    """Return `name` in snake case, without a suffix that only says that it is a joint's position."""
    words = re.sub(r"[\s./:_-]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.strip()).lower())
    return re.sub(r"(_joint)?(_pos|_position)?$", "", words)


def _map_columns(feature: str, dataset_names: Sequence[str], robot_names: Sequence[str], same_order: bool) -> list[int]:
    """Return the dataset's column for each of `robot_names`.

    A rig's only arm has a prefix that LeRobot's single arms lack, so `gripper` matches `left_gripper`.
    """
    allows_extra_columns = feature != ACTION_COLUMN and not same_order
    if len(dataset_names) < len(robot_names) or (len(dataset_names) > len(robot_names) and not allows_extra_columns):
        raise EtudeError(f"its {feature} has {len(dataset_names)} values and the robot's has {len(robot_names)}")
    if same_order or tuple(dataset_names) == tuple(robot_names):
        return list(range(len(robot_names)))
    available = list(map(_normalize_name, dataset_names))
    expected = list(map(_normalize_name, robot_names))
    if not set(expected) <= set(available) and len({name.partition("_")[0] for name in expected}) == 1:
        expected = [name.partition("_")[2] for name in expected]
    elif not set(expected) <= set(available) and len(prefixes := {name.partition("_")[0] for name in available}) == 1:
        available = [name.partition("_")[2] for name in available] if prefixes <= {"left", "right"} else available
    if repeated := [name for name in expected if available.count(name) > 1]:
        raise EtudeError(f"its {feature} names {repeated[0]} twice (if the order is the same, pass --same-order)")
    if missing := [full_name for full_name, name in zip(robot_names, expected, strict=True) if name not in available]:
        if all(name.startswith("main_") for name in available):
            raise EtudeError(f"its {feature} is in LeRobot's pre-2025 degrees, whose zero no present calibration gives")
        raise EtudeError(
            f"its {feature} has no {missing[0]}, only {', '.join(dataset_names)} "
            "(if the order is the same, pass --same-order)"
        )
    return [available.index(name) for name in expected]


def _map_cameras(profile: DatasetProfile, robot: RobotSpec, overrides: Mapping[str, str]) -> dict[str, str]:
    keys_by_name = {name.lower(): key for key in profile.cameras for name in (key, parse_camera_name(key))}
    if unknown := set(overrides) - {camera.name.lower() for camera in robot.cameras}:
        raise EtudeError(f"--camera names {min(unknown)}, which the robot lacks")
    camera_keys = {}
    for camera in robot.cameras:
        name = overrides.get(camera.name.lower(), camera.name).lower()
        if not overrides and len(profile.cameras) == len(robot.cameras) == 1:
            name = next(iter(keys_by_name))
        if name not in keys_by_name:
            available = ", ".join(map(parse_camera_name, profile.cameras))
            raise EtudeError(f"it has no camera {name}, only {available} (pass --camera {camera.name}=NAME)")
        source = profile.cameras[keys_by_name[name]]
        if not camera.matches_aspect_ratio(source.width, source.height):
            raise EtudeError(
                f"its camera {source.name} is {source.width}x{source.height}, "
                f"another aspect ratio than {camera.name}'s {camera.width}x{camera.height}"
            )
        camera_keys[camera.name] = keys_by_name[name]
    return camera_keys


def _infer_unit_scale(
    profile: DatasetProfile,
    robot: RobotSpec,
    state_columns: list[int],
    action_columns: list[int],
    has_joint_limits: bool,
) -> np.ndarray | float:
    """Return the factor from the dataset's units to the robot's, for each axis or for all."""
    space = robot.action_space
    low = profile.action_min[action_columns]
    high = profile.action_max[action_columns]
    has_absolute_actions = profile.has_absolute_actions(state_columns, action_columns)
    if not isinstance(space, PositionActionSpace):
        if has_absolute_actions:
            raise EtudeError("its actions are positions, and the robot takes movements")
        if (largest := np.abs([low, high]).max()) > 1 + RANGE_TOLERANCE_FRACTION:
            raise EtudeError(f"its movements reach {largest:.4g} and the robot's go from -1 to 1, so the units differ")
        return 1.0
    scale: np.ndarray | float = 1.0
    is_revolute = np.isin(np.arange(len(action_columns)), space.gripper_axes, invert=True)
    if isinstance(robot.clearance, KochClearance) and profile.servo_degrees_mask[state_columns][is_revolute].all():
        radians_per_unit = np.abs(np.concatenate([mount.scale for mount in robot.clearance.mounts]))
        scale = np.where(is_revolute, 1 / np.degrees(radians_per_unit), 1)
    low = low * scale
    high = high * scale
    ranges = np.subtract(space.high, space.low)
    tolerance = (
        RANGE_TOLERANCE_FRACTION * ranges if has_joint_limits else INFERRED_RANGE_TOLERANCE_FACTOR * ranges.max()
    )
    for axis in np.flatnonzero((low < space.low - tolerance) | (high > space.high + tolerance)):
        raise EtudeError(
            f"its {space.names[axis]} goes from {low[axis]:.4g} to {high[axis]:.4g} and the robot's from "
            f"{space.low[axis]:.4g} to {space.high[axis]:.4g}, so the units differ"
        )
    if not has_absolute_actions:
        raise EtudeError("its actions are not positions of its joints, which the robot takes")
    if np.abs([low, high]).max() <= 2 * math.pi and np.median(np.abs([space.low, space.high])) > 10 * math.pi:
        raise EtudeError("its joints seem to be in radians, and the robot's are not")
    return scale


def make_schema_mapping(
    profile: DatasetProfile,
    robot_spec: RobotSpec,
    camera_mapping: Mapping[str, str],
    same_joint_order: bool,
    has_joint_limits: bool = True,
) -> SchemaMapping:
    """Map the dataset to `robot_spec`, or raise `EtudeError` with the first mismatch.

    `camera_mapping` has the dataset's camera by the robot's lowercase name. `has_joint_limits` is False if the
    robot's ranges were inferred from an earlier dataset.
    """
    action_columns = _map_columns(ACTION_COLUMN, profile.action_names, robot_spec.action_space.names, same_joint_order)
    state_columns = _map_columns(STATE_COLUMN, profile.state_names, robot_spec.state_names, same_joint_order)
    frames_per_tick = profile.rate_hz / robot_spec.rate_hz
    if frames_per_tick != 1 and not isinstance(robot_spec.action_space, PositionActionSpace):
        raise EtudeError(f"its movements are at {profile.rate_hz:g} Hz and the robot's at {robot_spec.rate_hz:g} Hz")
    return SchemaMapping(
        spec=robot_spec,
        state_columns=state_columns,
        action_columns=action_columns,
        unit_scale=_infer_unit_scale(profile, robot_spec, state_columns, action_columns, has_joint_limits),
        camera_keys=_map_cameras(profile, robot_spec, camera_mapping),
        frames_per_tick=frames_per_tick,
    )


def validate_joint_units(profile: DatasetProfile, mapping: SchemaMapping, arm_settings: PluginSettings) -> None:
    """Raise `EtudeError` if an SO arm's `use_degrees` disagrees with the dataset.

    LeRobot's SO arms once gave -100 to 100 and now give degrees, and the two ranges overlap.
    """
    if arm_settings.source.lower() in ("so100_follower", "so101_follower") and not profile.declared_spec:
        revolute_count = len(mapping.state_columns) - 1  # all but the gripper
        is_in_degrees = bool(profile.servo_degrees_mask[mapping.state_columns].sum() >= revolute_count)
        if is_in_degrees != arm_settings.options.get("use_degrees", True):
            units = "in degrees" if is_in_degrees else "from -100 to 100"
            raise EtudeError(
                f"its joints are {units}, which needs use_degrees = {str(is_in_degrees).lower()} in rig.toml"
            )


def make_identity_mapping(profile: DatasetProfile) -> SchemaMapping:
    """Return the mapping to the robot that the dataset itself implies."""
    return SchemaMapping(
        spec=profile.infer_robot_spec(),
        camera_keys={camera.name: key for key, camera in profile.cameras.items()},
        state_columns=list(range(len(profile.state_names))),
        action_columns=list(range(len(profile.action_names))),
    )
