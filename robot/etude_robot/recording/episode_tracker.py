"""Forwards each episode's ticks to the recorder, and its observations to the policy server."""

import time
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import UTC, datetime

from etude_core.schema.episode_records import (
    ControllerInputs,
    ControlMode,
    EpisodeHeader,
    EpisodeSummary,
    LabelCommand,
    SceneSeed,
    StartCommand,
    Tick,
)
from etude_core.storage.episode_store import EpisodeStore
from etude_core.transport.messages import ErrorReply, Observation
from etude_core.transport.sockets import Request
from etude_robot.control.controller import ControllerOutputs
from etude_robot.control.policy_client import PolicyClient
from etude_robot.interfaces import Frame, Rig
from etude_robot.recording.recorder import Recorder

FEATURE_CACHE_TIMEOUT_S = 5.0  # for the policy server to cache an episode's features; after it, readers rebuild them


@dataclass
class _OpenEpisode:
    request: Request
    start: StartCommand
    header: EpisodeHeader
    operator_steps: int = 0


@dataclass(frozen=True)
class _FinalizingEpisode:
    request: Request
    summary: EpisodeSummary
    write_result: Future[str | None]
    cache_request_id: int  # of the `EndOfEpisode` request to the policy server
    deadline: float


class EpisodeTracker:
    """Tracks the open episode, and the ended episodes that are not yet on disk."""

    def __init__(self, rig: Rig, store: EpisodeStore, policy_client: PolicyClient) -> None:
        self.recorder = Recorder(store)
        self.finalizing_episodes: list[_FinalizingEpisode] = []
        self._rig = rig
        self._policy_client = policy_client
        self._open_episode: _OpenEpisode | None = None

    def begin_episode(
        self, request: Request, start: StartCommand, generation: int, scene_seed: SceneSeed | None
    ) -> None:
        """Open an episode for `start`. `request` gets its reply through `pop_finalized_episode`."""
        now = datetime.now(UTC)
        rig = self._rig
        header = EpisodeHeader(
            episode=f"{now:%Y%m%d-%H%M%S-%f}-{rig.name}",
            robot=rig.name,
            spec=rig.spec,
            generation=generation,
            scene_seed=scene_seed,
            start_time=now.timestamp(),
        )
        self._open_episode = _OpenEpisode(request, start, header)
        self.recorder.begin_episode(header)

    def add_tick(
        self,
        inputs: ControllerInputs,
        mode: ControlMode,
        outputs: ControllerOutputs,
        frames: dict[str, Frame],
        lateness_s: float,
    ) -> None:
        """Record one tick of the open episode, send any observation, and finalize the episode if it has ended.

        An observation's state is interpolated to the mean capture time of `frames`. `lateness_s` is the delay between
        the tick's scheduled time and its start.
        """
        episode = self._open_episode
        rig = self._rig
        observation_request = outputs.observation_request
        if episode is None or not outputs.state_changed:
            return
        start = episode.start
        episode_id = episode.header.episode
        images = {camera: frame.image for camera, frame in frames.items()}
        frame_times = {camera: frame.time for camera, frame in frames.items()}
        state = inputs.state
        if observation_request:
            state = tuple(rig.arm.get_state_at(sum(frame_times.values()) / len(frame_times)).tolist())
            self._policy_client.send_observation(
                Observation(
                    robot=rig.name,
                    episode=episode_id,
                    spec=rig.spec,
                    instruction=start.instruction,
                    purpose=start.purpose,
                    seed=start.seed,
                    step=outputs.step,
                    images=images,
                    state=state,
                    pose=observation_request.pose,
                    generation=observation_request.generation,
                    first_step=observation_request.first_step,
                    is_blocking=rig.clock.is_lock_step,
                )
            )
        aligned_state = None if state == inputs.state else state
        self.recorder.add_tick(
            Tick(
                inputs=inputs,
                mode=mode,
                step=outputs.step,
                motion=outputs.motion,
                observed=bool(observation_request),
                frame_times=frame_times,
                aligned_state=aligned_state,
                lateness_s=lateness_s,
            ),
            images,
        )
        episode.operator_steps += bool(outputs.motion and outputs.motion.source == "operator")

        if outputs.termination:
            outcome, termination_reason = outputs.termination
            step_count = outputs.step
            duration_s = outputs.step / rig.spec.rate_hz
            is_auto_labeled = isinstance(inputs.command, LabelCommand) and inputs.command.is_auto_labeled
            summary = EpisodeSummary(
                episode=episode_id,
                start=start,
                scene_seed=episode.header.scene_seed,
                outcome=outcome,
                termination_reason=termination_reason,
                step_count=step_count,
                duration_s=duration_s,
                operator_steps=episode.operator_steps,
                is_auto_labeled=is_auto_labeled,
            )
            write_result = self.recorder.finalize_episode(summary)
            cache_request_id = self._policy_client.end_episode(rig.name, episode_id)
            self.finalizing_episodes.append(
                _FinalizingEpisode(
                    request=episode.request,
                    summary=summary,
                    write_result=write_result,
                    cache_request_id=cache_request_id,
                    deadline=time.monotonic() + FEATURE_CACHE_TIMEOUT_S,
                )
            )
            self._open_episode = None

    def pop_finalized_episode(self) -> tuple[Request, EpisodeSummary | ErrorReply] | None:
        """Return the start request and the reply of the oldest ended episode, once it is on disk."""
        if not self.finalizing_episodes or not (oldest := self.finalizing_episodes[0]).write_result.done():
            return None
        if not self._policy_client.has_replied(oldest.cache_request_id) and time.monotonic() < oldest.deadline:
            return None
        write_error = self.finalizing_episodes.pop(0).write_result.result()
        return oldest.request, ErrorReply(write_error) if write_error else oldest.summary
