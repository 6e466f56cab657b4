"""Translates openpi's requests to observations, and action chunks to its replies. It opens no socket."""

from collections.abc import Mapping
from typing import Any

import cv2
import msgspec
import numpy as np

from etude_core.errors import EtudeError
from etude_core.schema.instruction import Instruction
from etude_core.schema.robot_spec import CameraSpec, RobotSpec, Vector
from etude_core.schema.task_names import normalize_task_name
from etude_core.transport import openpi_protocol
from etude_core.transport.messages import ActionChunk, EndOfEpisode, Observation

POSE_KEY = "observation/pose"
RESET_KEY = "reset"
# An arm that moves farther between two requests than in this many chunks at maximum speed has been reset.
RESET_DISPLACEMENT_CHUNKS = 1.5
# Of a state or pose value. The policy's normalization squares its inputs, which overflows float32 near 1e19.
MAX_VALUE_MAGNITUDE = 1e12


def make_metadata(robot: RobotSpec) -> dict[str, Any]:
    """Return the rate in Hz, each image's key and shape, the state's names and the action space of `robot`."""
    return {
        "rate_hz": robot.rate_hz,
        "cameras": {
            openpi_protocol.get_camera_key(camera.name): (camera.height, camera.width, 3) for camera in robot.cameras
        },
        "state": robot.state_names,
        "actions": msgspec.to_builtins(robot.action_space),
    }


def make_reply(chunk: ActionChunk, inference_time_s: float) -> dict[str, Any]:
    """Return the reply with `actions`, float32 [ticks, axes], and the timings in ms.

    Raise `EtudeError` if an action is not finite.
    """
    actions = chunk.actions.astype(np.float32)
    if not np.isfinite(actions).all():
        raise EtudeError(f"the policy's actions are not finite; check the units of {openpi_protocol.STATE_KEY}")
    return {
        "actions": actions,
        "policy_timing": {"infer_ms": 1000 * inference_time_s},
        "server_timing": {"infer_ms": 1000 * inference_time_s},
    }


def _extract_image(request: dict[Any, Any], camera: CameraSpec) -> np.ndarray:
    key = openpi_protocol.get_camera_key(camera.name)
    image = openpi_protocol.extract_array(request, key)
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
        raise EtudeError(f"{key} must be RGB bytes [height, width, 3], and is {image.dtype} {list(image.shape)}")
    height, width, _ = image.shape
    if not camera.matches_aspect_ratio(width, height):
        raise EtudeError(
            f"{key} must have the aspect ratio of {camera.width}x{camera.height}, and is {width}x{height}; "
            "send it unpadded"
        )
    return cv2.resize(image, (camera.width, camera.height), interpolation=cv2.INTER_AREA)


def _extract_vector(request: dict[Any, Any], key: str, size: int) -> Vector:
    if (values := openpi_protocol.extract_array(request, key)).shape != (size,):
        raise EtudeError(f"{key} must have {size} values, and has shape {list(values.shape)}")
    vector = tuple(values.astype(float).tolist())
    for index, value in enumerate(vector):
        if abs(value) > MAX_VALUE_MAGNITUDE:
            raise EtudeError(
                f"{key}[{index}] must have a magnitude of at most {MAX_VALUE_MAGNITUDE:g}, and is {value:g}"
            )
    return vector


class RequestTranslator:
    """Translates one client's requests, and infers where its episodes begin.

    The policy registers the scene from an episode's first frames, and openpi's protocol has no episodes.
    """

    def __init__(self, client_name: str, robot: RobotSpec, default_instruction: Instruction) -> None:
        self._client_name = client_name
        self._robot = robot
        self._default_instruction = default_instruction
        self._previous: Observation | None = None
        self._request_count = 0

    def _starts_episode(self, request: dict[Any, Any], instruction: Instruction, state: Vector) -> bool:
        if self._previous is None or self._previous.instruction != instruction:
            return True
        if RESET_KEY in request:
            if not isinstance(request[RESET_KEY], bool | np.bool_):
                raise EtudeError(f"{RESET_KEY} must be true or false, and is {type(request[RESET_KEY]).__name__}")
            return bool(request[RESET_KEY])
        max_displacement = RESET_DISPLACEMENT_CHUNKS * self._robot.max_chunk_displacement
        displacement = np.abs(np.subtract(state, self._previous.state))[: len(max_displacement)]
        return bool((displacement > max_displacement)[max_displacement > 0].any())

    def parse_request(self, request: Mapping[Any, Any]) -> Observation:
        """Return the observation that asks for the chunk that begins now. An invalid `request` raises `EtudeError`."""
        fields = dict(request)
        robot = self._robot
        prompt = fields.get(openpi_protocol.PROMPT_KEY)
        if not isinstance(prompt, str | None):
            raise EtudeError(f"prompt must be text, and is {type(prompt).__name__}")
        instruction = Instruction.parse(prompt) if prompt else self._default_instruction
        if normalize_task_name(instruction) == normalize_task_name(self._default_instruction):
            instruction = self._default_instruction  # whose stored or original wording the policy was trained with
        axis_count = len(robot.action_space.names)
        state = _extract_vector(fields, openpi_protocol.STATE_KEY, len(robot.state_names))
        episode = f"{self._client_name}-{self._request_count}"
        if not self._starts_episode(fields, instruction, state) and self._previous:
            episode = self._previous.episode
        self._previous = Observation(
            robot=self._client_name,
            episode=episode,
            spec=robot,
            instruction=instruction,
            purpose="evaluation",
            seed=0,
            step=0,
            images={camera.name: _extract_image(fields, camera) for camera in robot.cameras},
            state=state,
            pose=_extract_vector(fields, POSE_KEY, axis_count) if POSE_KEY in fields else state[:axis_count],
            generation=self._request_count,  # new for each request, so that no earlier chunk of a base is played
            first_step=0,
            is_blocking=True,
            is_recorded=False,
        )
        self._request_count += 1
        return self._previous

    def end_episode(self) -> EndOfEpisode:
        """Make the next request start an episode, and return the message that frees the present one's state."""
        self._previous = None
        return EndOfEpisode(self._client_name, "none")  # it names no episode, so nothing is cached
