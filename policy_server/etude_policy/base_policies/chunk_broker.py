"""Executes a base policy's long chunks one decision at a time, while a thread runs the next inference."""

import bisect
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from etude_core.errors import EtudeError
from etude_core.schema.robot_spec import DeltaActionSpace, PositionActionSpace
from etude_core.transport.messages import Observation

logger = logging.getLogger(__name__)

# Maps images by camera, a state [state_dim] and an instruction to actions [ticks, axes].
PolicyFunction = Callable[[dict[str, np.ndarray], np.ndarray, str], np.ndarray]


@dataclass(frozen=True)
class _InferenceResult:
    observation: Observation
    actions: np.ndarray
    error_message: str | None = None


@dataclass(frozen=True)
class BaseActionWindow:
    """The base policy's actions for the ticks of one decision."""

    actions: np.ndarray  # [ticks, axes]
    start_pose: np.ndarray  # [axes], the pose before the first action
    has_actions: bool  # if False, no base action is available yet and `actions` hold the arm still

    def _limit_actions(self, actions: np.ndarray, action_space: PositionActionSpace | DeltaActionSpace) -> np.ndarray:
        limited = [self.start_pose]
        for action in actions:
            limited.append(action_space.limit_action(action, limited[-1]))
        return np.array(limited[1:])

    def compute_base_action(self, action_space: PositionActionSpace | DeltaActionSpace) -> np.ndarray:
        """Return the window's mean velocity [axes] in [-1, 1], after the limits of `action_space`."""
        return action_space.compute_mean_velocity(
            self.apply_residual(np.zeros_like(self.start_pose), action_space), self.start_pose
        )

    def apply_residual(self, residual: np.ndarray, action_space: PositionActionSpace | DeltaActionSpace) -> np.ndarray:
        """Add the velocity `residual` [axes], and return actions [ticks, axes] within the limits of `action_space`."""
        if not self.has_actions:
            return self.actions
        tick_numbers = np.arange(1, len(self.actions) + 1)
        offsets = (
            residual * np.outer(tick_numbers, action_space.max_step)
            if isinstance(action_space, PositionActionSpace)
            else residual
        )
        return self._limit_actions(self._limit_actions(self.actions, action_space) + offsets, action_space)


class ChunkBroker:
    """Runs a base policy asynchronously for one robot, and slices its chunks into windows.

    The position in a chunk advances only while the arm executes base actions, so no motion is skipped after the arm has
    waited, as at the start of an episode.
    """

    def __init__(self, policy_function: PolicyFunction) -> None:
        self._policy_function = policy_function
        self._condition = threading.Condition()
        self._pending_observation: Observation | None = None
        self._latest_result: _InferenceResult | None = None
        self._closed = False
        self._episode_name = ""
        self._executed_steps = list[int]()
        self._last_action = np.zeros(0)
        threading.Thread(target=self._run_inference_loop, name="base", daemon=True).start()

    def _run_inference_loop(self) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._pending_observation or self._closed)
                observation = self._pending_observation
                self._pending_observation = None
            if observation is None:
                return
            try:
                result = _InferenceResult(
                    observation,
                    self._policy_function(
                        observation.images, np.array(observation.state), observation.instruction.model_text
                    ),
                )
            except Exception as error:
                logger.exception("Base policy inference failed")
                reason = str(error) if isinstance(error, EtudeError) else f"The base failed with {error!r}."
                result = _InferenceResult(observation, np.zeros((0, len(observation.pose))), reason)
            with self._condition:
                self._latest_result = result
                self._condition.notify_all()

    def submit_observation(self, observation: Observation) -> None:
        """Queue `observation` for inference, replacing any that is still pending."""
        with self._condition:
            self._pending_observation = observation
            self._condition.notify_all()

    def get_action_window(self, observation: Observation, timeout_s: float | None) -> BaseActionWindow:
        """Return the next window of the newest chunk.

        Wait up to `timeout_s`, or indefinitely if it is None, for the chunk that answers `observation`.
        """
        with self._condition:
            self._condition.wait_for(
                lambda: self._latest_result and self._latest_result.observation is observation, timeout_s
            )
            result = self._latest_result
        space = observation.spec.action_space
        chunk_ticks = observation.spec.chunk_ticks
        pose = np.array(observation.pose)
        if observation.episode != self._episode_name:
            self._episode_name = observation.episode
            self._executed_steps = []
            self._last_action = np.zeros(len(pose))
        needs_actions = observation.first_step is not None
        first_step = observation.step + observation.spec.lead_ticks
        # A chunk from before a takeover or a hold is never executed after it.
        is_stale = result and (
            result.observation.episode != observation.episode
            or (needs_actions and result.observation.generation != observation.generation)
        )
        if result is None or is_stale:
            result = _InferenceResult(observation, np.zeros((0, len(pose))))
        if result.error_message and (needs_actions or timeout_s is None):
            raise EtudeError(result.error_message)

        executed_steps = self._executed_steps
        del executed_steps[bisect.bisect_left(executed_steps, first_step) :]
        start = len(executed_steps) - bisect.bisect_left(executed_steps, result.observation.step)
        window_actions = result.actions[start : start + chunk_ticks]
        executed_steps.extend(range(first_step, first_step + len(window_actions)))
        if isinstance(space, PositionActionSpace):
            self._last_action = pose
            if start and len(window_actions):
                # After a new chunk or a residual, the arm is offset from the base's path. Remove the offset linearly.
                blend_weights = np.arange(chunk_ticks - 1, -1, -1)[: len(window_actions)] / chunk_ticks
                window_actions = window_actions + np.outer(blend_weights, pose - result.actions[start - 1])
        self._last_action = window_actions[-1] if len(window_actions) else self._last_action
        return BaseActionWindow(
            np.vstack(
                [window_actions, *[space.get_hold_action(self._last_action)] * (chunk_ticks - len(window_actions))]
            ),
            pose,
            bool(len(window_actions)),
        )

    def close(self) -> None:
        """Stop the inference thread after its current request."""
        with self._condition:
            self._closed = True
            self._pending_observation = None
            self._condition.notify_all()
