"""Infers a dataset's robot from its values, in one pass over the tables."""

import math
import re
from dataclasses import dataclass
from typing import Self

import numpy as np

from etude.datasets.lerobot_reader import EpisodeEntry, EpisodeRows, LeRobotReader
from etude.datasets.outcome_inference import find_success_reward
from etude.datasets.robot_types import get_lerobot_names
from etude_core.schema.robot_spec import (
    CameraSpec,
    DeltaActionSpace,
    PositionActionSpace,
    RobotSpec,
    compute_chunk_ticks,
)
from etude_core.storage.atomic_io import read_json

ROBOT_SPEC_FILE = "meta/etude.json"  # only Etude's own exports have it
ROBOT_SPEC_FORMAT_VERSION = 1
DEFAULT_LATENCY_S = 0.16  # for a robot that no rig file describes
SAMPLE_ROW_COUNT = 5000
MAX_SPARSE_REWARD_VALUES = 3
DEGREES_PER_SERVO_STEP = 360 / 4095  # as LeRobot converts them


def parse_camera_name(key: str) -> str:
    """Return the feature `key` without LeRobot's prefix, as a name that is valid for a file."""
    name = re.sub(r"^(observations?[./])?(images[./])?", "", key)
    return re.sub(r"\W", "_", name, flags=re.ASCII).strip("_")[:100] or "camera"


def _read_cameras(dataset: LeRobotReader, entry: EpisodeEntry, rows: EpisodeRows) -> dict[str, CameraSpec]:
    cameras: dict[str, CameraSpec] = {}
    for key in dataset.camera_keys:
        height, width, _ = next(dataset.open_frame_source(entry, rows, key).iter_frames()).shape
        name = parse_camera_name(key)
        is_duplicate = name in (camera.name for camera in cameras.values())
        cameras[key] = CameraSpec(f"{name}_{len(cameras)}" if is_duplicate else name, width, height)
    return cameras


def _get_axis_names(dataset: LeRobotReader, key: str | None, axis_count: int) -> tuple[str, ...]:
    feature = dataset.info.features.get(key or "")
    return (feature and feature.axis_names) or tuple(f"value_{index}" for index in range(axis_count))


def _compute_deltas(values: np.ndarray) -> np.ndarray:
    """Return each row's change by the next row, and zeros for the last."""
    return np.diff(values, axis=0, append=values[-1:])


@dataclass(frozen=True)
class DatasetProfile:
    """A dataset's schema and value ranges, with a sample of about `SAMPLE_ROW_COUNT` of its first rows."""

    robot_type: str
    rate_hz: float
    cameras: dict[str, CameraSpec]  # by the dataset's key
    state_names: tuple[str, ...]
    action_names: tuple[str, ...]
    action_min: np.ndarray  # [axes], over the whole dataset
    action_max: np.ndarray
    sample_states: np.ndarray  # [rows, state values]
    sample_actions: np.ndarray  # [rows, axes]
    sample_state_deltas: np.ndarray  # the change of each by the next row
    sample_action_deltas: np.ndarray
    declared_spec: RobotSpec | None  # from `ROBOT_SPEC_FILE`
    success_reward: float | None  # the reward that marks a success, if the reward is sparse
    has_outcomes: bool  # whether any episode has a success flag, or the reward is sparse

    @classmethod
    def from_dataset(cls, dataset: LeRobotReader) -> Self:
        """Read every table, which also finds any invalid one before a video is copied."""
        action_min = np.array(np.inf)
        action_max = np.array(-np.inf)
        states: list[np.ndarray] = []
        actions: list[np.ndarray] = []
        cameras: dict[str, CameraSpec] = {}
        reward_values: set[float] = set()
        has_success_flags = False
        for entry in dataset.entries:
            rows = dataset.read_rows(entry)
            has_success_flags |= bool(rows.success_flags)
            if rows.rewards is not None and len(reward_values) <= MAX_SPARSE_REWARD_VALUES:
                reward_values.update(rows.rewards[np.isfinite(rows.rewards)].tolist())
            action_min = np.minimum(action_min, rows.actions.min(0))
            action_max = np.maximum(action_max, rows.actions.max(0))
            if sum(map(len, states)) < SAMPLE_ROW_COUNT:
                states.append(rows.states)
                actions.append(rows.actions)
            cameras = cameras or _read_cameras(dataset, entry, rows)
        spec_path = dataset.root / ROBOT_SPEC_FILE
        success_reward = find_success_reward(reward_values)
        return cls(
            robot_type=parse_camera_name(dataset.info.robot_type or "unknown"),
            rate_hz=dataset.info.fps,
            cameras=cameras,
            state_names=_get_axis_names(dataset, dataset.state_column, states[0].shape[1]),
            action_names=_get_axis_names(dataset, dataset.action_column, actions[0].shape[1]),
            action_min=action_min,
            action_max=action_max,
            sample_states=np.concatenate(states),
            sample_actions=np.concatenate(actions),
            sample_state_deltas=np.concatenate(list(map(_compute_deltas, states))),
            sample_action_deltas=np.concatenate(list(map(_compute_deltas, actions))),
            declared_spec=read_json(spec_path, RobotSpec, ROBOT_SPEC_FORMAT_VERSION) if spec_path.exists() else None,
            success_reward=success_reward,
            has_outcomes=has_success_flags or success_reward is not None,
        )

    def has_absolute_actions(self, state_columns: list[int], action_columns: list[int]) -> bool:
        """Return whether `action_columns` are position targets, which the leading `state_columns` track."""
        if self.declared_spec:
            return isinstance(self.declared_spec.action_space, PositionActionSpace)
        states = self.sample_states[:, state_columns[: len(action_columns)]]
        actions = self.sample_actions[:, action_columns]
        if not action_columns or states.shape != actions.shape:
            return False
        is_moving = actions.std(0) > 0.1 * np.median(actions.std(0))
        tracking_errors = np.abs(actions - states).mean(0)[is_moving] / actions.std(0)[is_moving]
        return bool(np.median(tracking_errors) < 0.5) if is_moving.any() else np.allclose(states, actions, atol=1)

    @property
    def servo_degrees_mask(self) -> np.ndarray:
        """Whether each state value is in a servo's degrees, bool [state values].

        Degrees can lie within a Koch's range of -100 to 100, so they are recognized by their quantization.
        """
        # They are measured from the middle of a range, which may lie at half a step.
        half_steps = 2 * self.sample_states / DEGREES_PER_SERVO_STEP
        return (np.abs(half_steps - np.rint(half_steps)) < 0.01).all(0)

    def _has_declared_names(self) -> bool:
        """Return whether the state and action names are those that the export of `declared_spec` wrote."""
        spec = self.declared_spec
        return spec is not None and all(
            actual == get_lerobot_names(spec, declared)
            or tuple(name.removesuffix(".pos") for name in actual) == declared
            for actual, declared in ((self.state_names, spec.state_names), (self.action_names, spec.action_space.names))
        )

    def _infer_action_space(self) -> PositionActionSpace | DeltaActionSpace:
        names = self.action_names
        axes = list(range(len(names)))
        declared = self.declared_spec
        if declared and self._has_declared_names():
            return declared.action_space
        if self.has_absolute_actions(list(range(len(self.state_names))), axes):
            return PositionActionSpace(
                names=names,
                low=tuple(self.action_min.tolist()),
                high=tuple(self.action_max.tolist()),
                max_step=tuple(np.maximum(np.abs(self.sample_action_deltas).max(0), 1e-6).tolist()),
            )
        if len(self.state_names) < len(axes):
            return DeltaActionSpace(names, (0.0,) * len(axes))
        # The least-squares slope of each state value's change over its action.
        actions = self.sample_actions
        scale = (self.sample_state_deltas[:, axes] * actions).sum(0) / np.maximum(np.square(actions).sum(0), 1e-9)
        return DeltaActionSpace(names, tuple(np.maximum(scale, 0).tolist()))

    def infer_robot_spec(self) -> RobotSpec:
        """Return the robot that the dataset implies. Its limits are the ranges of the data."""
        declared = self.declared_spec
        return RobotSpec(
            kind=declared.kind if declared and declared.kind == "koch" else self.robot_type,
            rate_hz=self.rate_hz,
            cameras=tuple(self.cameras.values()),
            state_names=declared.state_names if declared and self._has_declared_names() else self.state_names,
            action_space=self._infer_action_space(),
            chunk_ticks=declared.chunk_ticks if declared else compute_chunk_ticks(self.rate_hz),
            lead_ticks=declared.lead_ticks if declared else math.ceil(DEFAULT_LATENCY_S * self.rate_hz),
        )

    @property
    def has_supported_actions(self) -> bool:
        """Whether Etude's policy can output these actions: joint positions, or movements in [-1, 1]."""
        is_in_range = (
            isinstance(self._infer_action_space(), PositionActionSpace)
            or np.abs([self.action_min, self.action_max]).max(initial=0) <= 1 + 1e-6
        )
        return 0 < len(self.action_names) <= len(self.state_names) and bool(is_in_range)
