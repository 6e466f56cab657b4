"""Validates what a Gymnasium environment returns, and derives a `RobotSpec` from it."""

import math
import numbers
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from etude_core.errors import EtudeError
from etude_core.schema.action_box import GYMNASIUM_ROBOT_KIND, ActionBox
from etude_core.schema.robot_spec import (
    NAME_PATTERN,
    CameraSpec,
    DeltaActionSpace,
    PositionActionSpace,
    RobotSpec,
    compute_chunk_ticks,
)

MIN_RATE_HZ = 5  # at a lower rate, the controller would treat each tick as a stall
MAX_RATE_HZ = 1000
MOVEMENT_DECISION_PERIOD_S = 0.1
MAX_RANGES_PER_S = 4  # the speed limit of a position axis; the learner narrows it to that of the demonstrations
NOMINAL_BOX_TOLERANCE = 0.05  # how far outside [-1, 1] a start position can be before the box counts as nominal


class ContractError(EtudeError):
    def __init__(self, name: str, value: str, expected: str) -> None:
        super().__init__(f"--env: {name} is {' '.join(value.split())}; expected {expected}.")


def _describe_value(value: object) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype} {list(value.shape)}"
    if isinstance(value, Mapping):
        return f"a dict with the keys {list(value)}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return "missing" if value is None else f"of type {type(value).__name__}"


def validate_result(result: Any, method: str, field_names: tuple[str, ...]) -> None:
    """Check that `method` returned a tuple of `field_names`, from an observation to an info dict."""
    if not isinstance(result, tuple) or len(result) != len(field_names) or not isinstance(result[-1], Mapping):
        raise ContractError(f"the result of {method}", _describe_value(result), f"({', '.join(field_names)})")
    observation = result[0]
    if not isinstance(observation, Mapping) or not {"pixels", "agent_pos"} <= observation.keys():
        raise ContractError("the observation", _describe_value(observation), 'a dict with "pixels" and "agent_pos"')
    if not isinstance(pixels := observation["pixels"], Mapping) or not pixels:
        raise ContractError('observation["pixels"]', _describe_value(pixels), "a dict of images by camera name")


def parse_vector(value: Any, name: str, size: int | None = None) -> np.ndarray:
    """Return `value` as a new finite float64 array [size]. A `size` of None allows any length."""
    expected = f"{size or 'n'} finite numbers in one dimension"
    try:
        vector = np.array(value, dtype=float)
    except (TypeError, ValueError) as error:
        raise ContractError(name, _describe_value(value), expected) from error
    if vector.ndim != 1 or size not in (None, len(vector)):
        raise ContractError(name, _describe_value(value), expected)
    if not np.isfinite(vector).all():
        raise ContractError(name, str(vector.tolist()), expected)
    return vector


def read_image(pixels: Mapping[str, Any], camera: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """Return `pixels[camera]`, which must be uint8 [height, width, 3], and have `shape` if that is given."""
    image = pixels.get(camera)
    if not (
        isinstance(image, np.ndarray)
        and image.dtype == np.uint8
        and image.shape[2:] == (3,)
        and image.size
        and shape in (None, image.shape)
    ):
        expected = f"uint8 {list(shape) if shape else '[height, width, 3]'}"
        raise ContractError(f'observation["pixels"][{camera!r}]', _describe_value(image), expected)
    return image


def parse_action_box(action_space: object) -> ActionBox:
    """Return the bounds of `action_space`, which must be a bounded `Box` with one dimension."""
    if not (
        isinstance(action_space, Box)
        and len(action_space.shape) == 1
        and action_space.low.size
        and np.issubdtype(action_space.dtype, np.floating)
        and action_space.is_bounded()
        and (action_space.low < action_space.high).all()
    ):
        expected = "a Box of floats with one dimension, finite bounds and low < high"
        raise ContractError("action_space", str(action_space), expected)
    return ActionBox(tuple(action_space.low.tolist()), tuple(action_space.high.tolist()))


def _parse_rate(metadata: Mapping[str, Any]) -> float:
    rate_hz = metadata.get("render_fps")
    if not isinstance(rate_hz, numbers.Real) or not MIN_RATE_HZ <= float(rate_hz) <= MAX_RATE_HZ:
        expected = f"the steps per second, from {MIN_RATE_HZ} to {MAX_RATE_HZ}"
        raise ContractError('metadata["render_fps"]', "missing" if rate_hz is None else repr(rate_hz), expected)
    return float(rate_hz)


def _parse_axis_names(metadata: Mapping[str, Any], axis_count: int) -> tuple[str, ...]:
    names = metadata.get("axis_names", [f"axis_{index}" for index in range(axis_count)])
    are_strings = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    if not are_strings or not len(names) == len(set(names)) == axis_count:
        raise ContractError('metadata["axis_names"]', repr(names), f"{axis_count} different strings")
    return tuple(names)


def _parse_gripper_axes(metadata: Mapping[str, Any], axis_count: int) -> tuple[int, ...]:
    axes = metadata.get("gripper_axes", ())
    if not isinstance(axes, list | tuple) or not all(axis in range(axis_count) for axis in axes):
        raise ContractError('metadata["gripper_axes"]', repr(axes), f"a list of indices from 0 to {axis_count - 1}")
    return tuple(map(int, axes))


def _make_camera_spec(name: object, shape: tuple[int, ...]) -> CameraSpec:
    if not isinstance(name, str) or not re.match(NAME_PATTERN, name):
        raise ContractError("a camera's name", repr(name), "letters, digits, '_', '.' and '-'")
    height, width, _ = shape
    return CameraSpec(name, width + width % 2, height + height % 2)  # H.264 needs even sizes


def _make_position_space(
    box: ActionBox, names: tuple[str, ...], agent_pos: np.ndarray, rate_hz: float, gripper_axes: tuple[int, ...]
) -> PositionActionSpace:
    if len(agent_pos) < len(names):
        expected = f"at least {len(names)} numbers, because its leading entries measure the position actions"
        raise ContractError('observation["agent_pos"]', _describe_value(agent_pos), expected)
    low = np.array(box.low)
    high = np.array(box.high)
    # gym-aloha declares [-1, 1] for joint angles in radians that exceed it, so such a box is no limit.
    if np.abs([low, high]).max() <= 1 < np.abs(agent_pos[: len(names)]).max() - NOMINAL_BOX_TOLERANCE:
        high = np.maximum(math.pi, 2 * np.abs(agent_pos[: len(names)]))
        low = -high
    max_step = (high - low) * min(1, MAX_RANGES_PER_S / rate_hz)
    return PositionActionSpace(names, tuple(low.tolist()), tuple(high.tolist()), tuple(max_step.tolist()), gripper_axes)


def make_robot_spec(
    box: ActionBox,
    metadata: Mapping[str, Any],
    agent_pos: np.ndarray,
    image_shapes: Mapping[str, tuple[int, ...]],
    has_position_actions: bool,
    decision_period_s: float,
) -> RobotSpec:
    """Return the spec of an environment whose first observation has `agent_pos` [n] and `image_shapes`.

    A `box` within [-1, 1] holds movements, unless `has_position_actions`. A `decision_period_s` of 0 selects the
    default for the kind of action.
    """
    rate_hz = _parse_rate(metadata)
    names = _parse_axis_names(metadata, len(box.low))
    action_space: PositionActionSpace | DeltaActionSpace
    if has_position_actions or np.abs([box.low, box.high]).max() > 1:
        action_space = _make_position_space(box, names, agent_pos, rate_hz, _parse_gripper_axes(metadata, len(names)))
        lead_ticks = 1
    else:
        # The distance that a movement covers is unknown, so no pose can be predicted across a latency.
        action_space = DeltaActionSpace(names, action_scale=(0.0,) * len(names))
        lead_ticks = 0
        decision_period_s = decision_period_s or MOVEMENT_DECISION_PERIOD_S
    return RobotSpec(
        kind=GYMNASIUM_ROBOT_KIND,
        rate_hz=rate_hz,
        cameras=tuple(_make_camera_spec(name, shape) for name, shape in image_shapes.items()),
        state_names=names + tuple(f"state_{index}" for index in range(len(names), len(agent_pos))),
        action_space=action_space,
        chunk_ticks=compute_chunk_ticks(rate_hz, decision_period_s),
        lead_ticks=lead_ticks,
    )
